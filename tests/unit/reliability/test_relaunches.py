"""Nothing is deleted or overwritten until something at least as good is committed, whatever a relaunch gets wrong."""

import contextlib
import json
import math
import os
import shutil
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

import stagewise
from stagewise import Checkpointer, ConfigError, CorruptCheckpointError, KeepBest
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.run.local_tier.folder import SnapshotFolder
from stagewise.tools.verify import verify_checkpoint
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, trained
from tests.unit.reliability.runs import Run, assert_tidy, damage, tree, visible
from tests.unit.reliability.test_crash_points import crash_states

BOTH_WAYS = pytest.mark.parametrize("background", [False, True], ids=["sync", "background"])
LINEAGE = "stagewise-snapshots.json"


@contextlib.contextmanager
def dying_before_a_shared_commit(may_die=None):
    begin = commit.begin

    def local_only(store):
        if not isinstance(store, SnapshotFolder):
            assert may_die is None or may_die.wait(60)
            raise ConfigError("killed")
        return begin(store)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match="killed"):
        patch.setattr(commit, "begin", local_only)
        yield


def assert_whole(folder, step):
    run = Run()
    assert stagewise.load(folder / f"step-{step}", model=run.model, optimizer=run.optimizer).extra == {"state": step}
    run.assert_at(step)


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("scheme", ["", "local://"], ids=["disk", "fsspec"])
def test_a_completed_save_keeps_its_ties_and_stock_dcp_reads_it(job, scheme):
    model, optimizer = trained(tied=True)
    options = {"folder": f"{scheme}{job.shared}", "local_folder": job.local}
    with dying_before_a_shared_commit(), Checkpointer(model=model, optimizer=optimizer, **options) as checkpointer:
        checkpointer.save(1)
    with Checkpointer(model=Net(seed=1, tied=True), **options) as script:
        script.resume()
    expected = tensors_of(model, optimizer)
    stock = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(stock, checkpoint_id=job.shared / "step-1", no_dist=True)
    assert_same(stock, expected)
    assert verify_checkpoint(job.shared / "step-1").ok


def test_a_script_with_no_optimizer_completes_a_save_with_all_its_state(job):
    job.launch(("save", 1))
    with dying_before_a_shared_commit():
        job.launch(("save", 2), resume={})
    with Checkpointer(job.shared, model=Run().model, local_folder=job.local, keep=1) as script:
        assert script.resume().step == 2
    assert_whole(job.shared, 1)
    assert_whole(job.shared, 2)
    assert_tidy(job.shared / "step-2")


@pytest.mark.parametrize("whole", ["save", "snapshot"])
@pytest.mark.parametrize("lesser", ["save", "snapshot"])
def test_steps_of_weights_alone_do_not_displace_the_last_whole_one(job, whole, lesser):
    job.launch(("save", 1), (whole, 2))
    with Checkpointer(job.shared, model=Run().model, local_folder=job.local, keep=1) as script:
        script.resume()
        for step in (3, 4, 5):
            getattr(script, lesser)(step)
        script.save(6)
    assert_whole(job.shared, 2)
    assert steps_in(job.shared) == [2, 6]
    with (run := Run()).checkpointer(job.shared, keep=1) as trainer:
        with pytest.raises(ConfigError, match=r"step-6 holds weights only.*resume\(step="):
            trainer.resume()
        trainer.resume(require_optimizer=False)
        run.save(trainer, 7)
    assert steps_in(job.shared) == [7]


@pytest.mark.parametrize("whole", ["save", "snapshot"])
def test_nor_do_they_overwrite_it(job, whole):
    job.launch((whole, 2))
    with Checkpointer(job.shared, model=Run().model, local_folder=job.local) as script:
        script.resume()
        with pytest.raises(ConfigError, match="would drop its extra and optimizer state"):
            script.save(2)
    assert_whole(job.shared, 2)


def test_a_diverged_step_that_an_older_release_saved_is_not_resumed(tmp_path):
    Run().save_steps(tmp_path, 1)
    run = Run()
    run.model["0"].weight.data[0, 0] = math.nan
    stagewise.save(tmp_path / "step-2", model=run.model, optimizer=run.optimizer, extra={"state": 2})
    assert Run().resume(tmp_path) == (1, 1)
    assert visible(tmp_path) == ["step-1", "step_2.diverged"]


def launch(folder, losses, **rules):
    with Run().checkpointer(folder, keep=1, **rules) as checkpointer:
        checkpointer.resume()
        for step, loss in losses.items():
            checkpointer.save(step, metrics={"val_loss": loss})
        return checkpointer.steps()


@pytest.mark.parametrize("rules", [{}, {"keep_best": KeepBest("val_los")}, {"keep_every": 1000}], ids=str)
def test_what_an_earlier_rule_kept_stays_until_a_better_step_comes(tmp_path, rules):
    earlier = {"keep_every": 300, "keep_best": KeepBest("val_loss")}
    assert launch(tmp_path, {100: 3, 200: 1, 300: 2, 400: 2}, **earlier) == [200, 300, 400]
    assert launch(tmp_path, {500: 2, 600: 2, 700: 2}, **rules) == [200, 300, 700]
    assert launch(tmp_path, {800: 0.5, 850: 2}, **rules) == [300, 800, 850]
    assert launch(tmp_path, {900: 2}) == [300, 800, 900]


def test_so_does_a_step_that_is_older_than_the_rule_that_kept_it(tmp_path):
    with Run().checkpointer(tmp_path) as checkpointer:
        for step, loss in {1: 1, 2: 2, 3: 2}.items():
            checkpointer.save(step, metrics={"val_loss": loss})
    assert launch(tmp_path, {5: 2}, keep_every=2, keep_best=KeepBest("val_loss")) == [1, 2, 5]
    assert launch(tmp_path, {7: 2}) == [1, 2, 7]
    assert launch(tmp_path, {8: 2, 9: 2}) == [1, 2, 9]
    assert launch(tmp_path, {11: 0}) == [2, 11]
    assert visible(tmp_path) == ["step-11", "step-2"]
    os.truncate(tmp_path / "step-2/.kept-by", 1)
    assert launch(tmp_path, {13: 0}) == [2, 11, 13]


def test_a_rule_ends_when_the_user_removes_what_it_kept(tmp_path):
    launch(tmp_path, {1: 1, 2: 2}, keep_best=KeepBest("val_loss"))
    launch(tmp_path, {3: 3})
    shutil.rmtree(tmp_path / "step-1")
    assert launch(tmp_path, {4: 4}) == [4]


def test_a_metric_that_was_misspelt_from_the_start_does_not_cost_the_best_step(tmp_path):
    assert launch(tmp_path, {1: 2, 2: 1, 3: 2, 4: 2}, keep_best=KeepBest("val_los")) == [2, 4]


@BOTH_WAYS
@pytest.mark.parametrize("call", ["save", "snapshot"])
@pytest.mark.parametrize("step", [100, 200, 400, 500])
def test_a_loop_that_did_not_resume_is_refused_before_anything_is_written(job, background, call, step):
    job.launch(("save", 100), ("save", 300), ("save", 400))
    before, run = tree(job.shared.parent), Run()
    with (
        run.checkpointer(job.shared, local_folder=job.local, keep=1, background=background) as checkpointer,
        pytest.raises(ConfigError, match=r"reached step 400.*resume\(step=.*another folder"),
    ):
        getattr(checkpointer, call)(step)
    assert tree(job.shared.parent) == before


def test_so_is_one_whose_folder_has_only_snapshots_and_one_that_counts_from_the_start_again(job):
    job.launch(("snapshot", 7))
    for resume in (None, {}):
        with pytest.raises(ConfigError, match="reached step 7"):
            job.launch(("save", 1), resume=resume)
    assert job.resumed() == (7, 7, "local")


def test_a_model_that_is_at_the_newest_step_goes_on_without_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Run().save_steps(tmp_path / "run", 1)
    run = Run()
    stagewise.load("run/step-1", model=run.model, optimizer=run.optimizer)
    for step in (2, 3):
        with run.checkpointer(tmp_path / "run", keep=1) as checkpointer:
            run.save(checkpointer, step)
    assert steps_in(tmp_path / "run") == [3]


def kill_during_a_slow_save(job, snapshots):
    run, may_die = Run(), threading.Event()
    options = {"local_folder": job.local, "background": True, "keep": 1, "keep_every": 1000}
    with dying_before_a_shared_commit(may_die), run.checkpointer(job.shared, **options) as checkpointer:
        run.go_to(1000)
        checkpointer.save(1000, extra={"state": 1000}, metrics={"loss": 2.5})
        for step in snapshots:
            run.go_to(step)
            checkpointer.snapshot(step, extra={"state": step})
        may_die.set()


@pytest.mark.parametrize("snapshots", [[1010], [1010, 1020, 1030]])
def test_the_next_launch_completes_a_save_that_later_snapshots_overtook(job, snapshots):
    kill_during_a_slow_save(job, snapshots)
    assert job.launch(("save", 1100), resume={}, keep=1) == (snapshots[-1], snapshots[-1], "local")
    assert_whole(job.shared, 1000)
    assert stagewise.open_checkpoint(job.shared / "step-1000").metrics == {"loss": 2.5}


def damage_a_step_whose_snapshot_is_whole(job):
    job.launch(("save", 10), ("save", 20), ("snapshot", 21))
    shutil.rmtree(job.snapshots()[-1])
    damage(job.shared / "step-20", "data", "flip")


def test_a_damaged_shared_step_is_mended_from_its_snapshot(job):
    damage_a_step_whose_snapshot_is_whole(job)
    assert job.resumed() == (20, 20, "local")
    assert job.snapshots() == [] and job.resumed() == (20, 20, "shared")
    assert_tidy(job.shared / "step-20")


@pytest.mark.parametrize("case", ["mending", "completing"])
def test_a_kill_at_any_point_of_that_copy_loses_nothing(job, tmp_path, case):
    root = tmp_path / "job"
    job.shared, job.local = root / "run", root / "nvme"
    damage_a_step_whose_snapshot_is_whole(job) if case == "mending" else kill_during_a_slow_save(job, [1010])
    newest, copied = (20, 20) if case == "mending" else (1010, 1000)
    for state in crash_states(root, job.resumed):
        shutil.rmtree(root)
        state.rename(root)
        assert job.resumed()[:2] == (newest, newest)
        assert_whole(job.shared, copied)


@contextlib.contextmanager
def unmounted(job, in_its_place):
    disk = job.local.rename(job.local.with_name("disk"))
    in_its_place(job.local)
    yield
    job.local.unlink() if job.local.is_symlink() else shutil.rmtree(job.local)
    disk.rename(job.local)


@pytest.mark.parametrize("how", ["empty mount point", "dangling link", "no local_folder", "rollback in a script"])
def test_a_launch_that_commits_nothing_changes_nothing(job, how, caplog):
    job.launch(("save", 400), ("snapshot", 490))
    before = tree(job.shared.parent)
    if how == "empty mount point":
        with unmounted(job, os.mkdir):
            found = job.resumed()
    elif how == "dangling link":
        with unmounted(job, lambda path: path.symlink_to("nowhere")):
            found = job.launch(("snapshot", 410), resume={})
    else:
        found = job.launch(resume={}, local_folder=None) if how == "no local_folder" else job.resumed(step=400)
    assert found == (400, 400, "shared") and tree(job.shared.parent) == before
    assert job.resumed() == (490, 490, "local")
    assert "finds none in its local_folder" in caplog.text or how == "rollback in a script"


def test_a_run_that_was_moved_keeps_its_snapshots_and_a_copy_gets_none(job):
    job.launch(("save", 400), ("snapshot", 490))
    original = job.shared
    job.shared = shutil.copytree(original, original.with_name("copy"))
    assert job.launch(("save", 410), resume={}) == (400, 400, "shared")
    job.shared = original.rename(original.with_name("moved"))
    assert job.resumed() == (490, 490, "local")
    job.shared = job.shared.rename(original)
    assert job.resumed() == (490, 490, "local")
    job.shared = original.rename(original.with_name("moved"))
    job.launch(("save", 500), resume={})
    assert os.listdir(job.local) == []


@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_a_damaged_record_of_the_snapshots_does_not_cost_them(job, harm):
    job.launch(("save", 400), ("snapshot", 490))
    damage(job.shared, LINEAGE, harm)
    assert job.resumed() == (490, 490, "local")
    damage(job.shared, ".stagewise-snapshots.copy", harm)
    before = tree(job.shared.parent)
    with pytest.raises(CorruptCheckpointError, match=r"snapshot of step 490.*delete it to go on"):
        job.resumed()
    assert tree(job.shared.parent) == before


def test_the_record_that_the_last_release_wrote_still_counts(job):
    job.launch(("save", 400), ("snapshot", 490))
    launch = job.snapshots()[-1].name.split(".")[1]
    record = {"launch": launch, "resumed": None, "shared_step": 400, "rolled_back_to": None}
    (job.shared / LINEAGE).write_text(json.dumps(record))
    (job.shared / ".stagewise-snapshots.copy").unlink()
    assert job.resumed() == (490, 490, "local")


def test_a_launch_that_dies_between_its_commit_and_the_record_still_ends_earlier_snapshots(job):
    job.launch(("save", 400), ("snapshot", 490))
    record = (job.shared / LINEAGE).read_bytes()
    job.launch(("save", 410, 41), resume={}, local_folder=None)
    (job.shared / LINEAGE).write_bytes(record)
    assert job.resumed() == (410, 41, "shared")
