"""The local tier in one process: which snapshots count, and that it never does harm."""

import errno
import os
import shutil
import threading

import pytest

from stagewise import ConfigError, CorruptCheckpointError, SaveSchedule
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.run.local_tier.folder import SnapshotFolder
from tests.unit.reliability.runs import Run, damage, tree

BOTH_WAYS = pytest.mark.parametrize("background", [False, True], ids=["sync", "background"])


@BOTH_WAYS
def test_the_newest_step_of_either_tier_is_resumed_and_the_log_says_why(job, background, caplog):
    caplog.set_level("INFO")
    job.launch(("save", 2), ("snapshot", 3), ("snapshot", 4), ("snapshot", 5), background=background)
    assert [path.name[:7] for path in job.snapshots()] == ["step-4.", "step-5."]
    assert job.resumed() == job.resumed() == (5, 5, "local")
    assert "Step 5 comes from the nodes' snapshots: the shared folder has none as good" in caplog.text
    shutil.rmtree(job.local)
    assert job.resumed() == (2, 2, "shared")
    assert "Step 2 comes from the shared folder: no whole snapshot is newer" in caplog.text


def test_a_run_with_only_snapshots_resumes(job):
    job.launch(("snapshot", 0), resume={})
    assert job.resumed() == (0, 0, "local")


@pytest.mark.parametrize("file", ["data", "index", "manifest"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_snapshot_gives_way_to_the_one_before(job, file, harm, caplog):
    job.launch(("save", 1), ("snapshot", 2), ("snapshot", 3))
    for digest in job.snapshots()[-1].glob("__index*.xxh3"):  # So that the pattern for the index finds only that.
        digest.rename(digest.with_name("kept"))
    damage(job.snapshots()[-1], file, harm)
    for kept in job.snapshots()[-1].glob("kept"):
        kept.rename(digest)
    assert job.resumed() == (2, 2, "local")
    assert "The snapshot of step 3 is not used" in caplog.text


def test_a_snapshot_stands_in_for_a_damaged_shared_step(job):
    job.launch(("save", 1), ("save", 2), ("snapshot", 3))
    damage(job.snapshots()[-1], "data", "flip")
    damage(job.shared / "step-2", "data", "flip")
    assert job.resumed() == (2, 2, "local")


def test_a_clean_end_frees_the_nodes_and_an_unsaved_snapshot_is_kept(job, caplog):
    job.launch(("snapshot", 1), ("save", 2))
    assert os.listdir(job.local) == [] and "only in" not in caplog.text
    job.launch(("snapshot", 3), resume={})
    assert len(job.snapshots()) == 1 and "Step 3 is only in the nodes' local folders" in caplog.text


@pytest.mark.parametrize("how", ["folder deleted", "rm -r *", "steps deleted", "other folder"])
def test_another_runs_snapshot_is_never_loaded(job, how):
    job.launch(("save", 1), ("snapshot", 7))
    if how == "other folder":
        job.shared = job.shared.with_name("other")
    for path in {"folder deleted": [job.shared], "steps deleted": job.shared.glob("step-*")}.get(how, ()):
        shutil.rmtree(path)
    for path in job.shared.glob("[!.]*") if how == "rm -r *" else ():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert job.resumed() is None


@pytest.mark.parametrize("with_tier", [True, False], ids=["with the tier", "without it"])
def test_the_future_that_a_rollback_left_is_never_loaded(job, with_tier):
    job.launch(("save", 1), ("save", 2), ("snapshot", 3))
    job.launch(resume={"step": 1}, local_folder=job.local if with_tier else None)
    assert job.resumed() == (1, 1, "shared")


def test_nor_is_that_of_a_rollback_by_hand(job):
    job.launch(("save", 1), ("save", 2), ("snapshot", 3))
    shutil.rmtree(job.shared / "step-2")
    assert job.resumed() == (1, 1, "shared")


def test_nor_one_that_a_node_kept_while_the_run_went_on_without_it(job, tmp_path):
    job.launch(("save", 1), ("snapshot", 5))
    job.launch(("snapshot", 2, 20), resume={}, local_folder=tmp_path / "another node")
    assert job.resumed() == (1, 1, "shared")


def test_nor_one_from_before_a_launch_with_no_tier(job):
    job.launch(("save", 1), ("snapshot", 5))
    job.launch(("save", 2, 20), resume={}, local_folder=None)
    assert job.resumed() == (2, 20, "shared")


def test_a_launch_may_take_a_step_again_but_not_go_back(job):
    with pytest.raises(ConfigError, match="has reached step 5"):
        job.launch(("snapshot", 4), ("snapshot", 5), ("snapshot", 5, 50), ("snapshot", 3, 30))
    assert job.resumed() == (5, 50, "local")


def test_a_rollback_in_a_config_keeps_the_snapshots_taken_since(job):
    job.launch(("save", 1), ("save", 2))
    rollback = {"step": 1, "once": True}
    assert job.launch(("snapshot", 2, 20), resume=rollback) == (1, 1, "shared")
    assert job.resumed(**rollback) == job.resumed(**rollback) == (2, 20, "local")


@BOTH_WAYS
def test_a_shared_save_that_was_cut_short_is_made_up_from_its_snapshot(job, background, monkeypatch):
    real = commit.commit

    def local_only(store, *arguments):
        if not isinstance(store, SnapshotFolder):
            raise ConfigError("killed")
        real(store, *arguments)

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="killed"):
        patch.setattr(commit, "commit", local_only)
        job.launch(("save", 4), background=background)
    assert job.launch(resume={}, background=background) == (4, 4, "local")
    assert Run().resume(job.shared) == (4, 4)


@BOTH_WAYS
def test_a_full_local_disk_warns_once_and_the_run_goes_on(job, background, caplog, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SnapshotFolder, "create", full)
    job.launch(("snapshot", 1), ("save", 2), ("snapshot", 3), background=background)
    (warning,) = [record.message for record in caplog.records if record.name == "stagewise"]
    assert "No space left" in warning and "goes on with its shared folder" in warning
    assert job.snapshots() == [] and job.resumed() == (2, 2, "shared")


def test_so_does_a_missing_one(job, caplog):
    job.local.symlink_to(job.local.with_name("not mounted"))
    job.launch(("snapshot", 1), ("save", 2), resume={})
    assert "No snapshot of step 1" in caplog.text and job.resumed() == (2, 2, "shared")


def test_snapshots_go_on_beside_a_slow_shared_save_and_do_not_change_it(job, monkeypatch):
    begin, may_write = commit.begin, threading.Event()
    monkeypatch.setattr(commit, "begin", lambda s: (isinstance(s, SnapshotFolder) or may_write.wait(60), begin(s))[1])
    run = Run()
    with run.checkpointer(job.shared, local_folder=job.local, background=True) as checkpointer:
        run.save(checkpointer, 1)
        for step in (2, 3):
            run.go_to(step)
            checkpointer.snapshot(step, extra={"state": step})
        assert not (job.shared / "step-1").exists()
        may_write.set()
    assert Run().resume(job.shared, read_only=True) == (1, 1)
    assert job.resumed() == (3, 3, "local")


def test_a_model_that_a_snapshot_half_loaded_does_not_start_afresh(job, monkeypatch):
    job.launch(("snapshot", 1))
    intact = SnapshotFolder.intact_files
    monkeypatch.setattr(
        SnapshotFolder, "intact_files", lambda *a: (intact(*a), damage(job.snapshots()[0], "data", "flip"))[0]
    )
    with pytest.raises(CorruptCheckpointError, match="a snapshot: "):
        job.resumed()


def test_a_reader_gets_the_newest_snapshot_and_leaves_both_tiers_alone(job):
    job.launch(("save", 1), ("snapshot", 2))
    before = tree(job.shared.parent)
    assert job.launch(resume={}, read_only=True) == (2, 2, "local")
    assert tree(job.shared.parent) == before


def test_wrong_use_is_refused(job):
    with pytest.raises(ConfigError, match="Pass local_folder"):
        job.launch(("snapshot", 1), local_folder=None)
    with pytest.raises(ConfigError, match="node's own disk"):
        job.launch(local_folder="memory://job")
    with pytest.raises(ConfigError, match="snapshot_every_steps is -1"):
        SaveSchedule(snapshot_every_steps=-1)


def test_a_decision_names_snapshots():
    with SaveSchedule(4, 0.0, (), snapshot_every_steps=2) as schedule:
        decisions = [schedule.decide(step) for step in range(1, 7)]
        assert [(decision.save, decision.snapshot) for decision in decisions[:4]] == [(0, 0), (0, 1), (0, 0), (1, 0)]
        assert decisions[5] != decisions[4] and decisions[5]._replace(stop=True) == (False, True, True)
        schedule.request_stop()
        save, stop, snapshot = schedule.decide(10)
        assert save and stop and not snapshot
