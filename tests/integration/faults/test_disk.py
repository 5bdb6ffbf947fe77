"""Full disks, forbidden folders, damaged files and folders that the ranks do not share."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import stagewise
from stagewise import CorruptCheckpointError, StagewiseError, StorageError
from stagewise.checkpoint.run.locked_folder import LockedFolder
from stagewise.checkpoint.storage import visibility
from tests.cases import case
from tests.integration.faults.jobs import assert_all_raised, before, own_stage, resume, save_steps
from tests.unit.reliability.runs import DAMAGES, Run, damage, tree, visible

WIDTH = 128
NOBODY = 65534
both_modes = pytest.mark.parametrize("background", [False, True], ids=["sync", "background"])


@pytest.fixture
def small_disk(tmp_path):
    """Room for one step of two layers, and not for two."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=640k", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting is not allowed here; the test with a file size limit stands in")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@both_modes
@pytest.mark.parametrize("step", [1, 2], ids=["overwrite", "new step"])
def test_a_full_disk_is_an_error_on_every_rank_and_costs_nothing(ranks, small_disk, background, step):
    ranks(2).run(save_steps, small_disk, [1], {}, WIDTH)
    kept = tree(small_disk)
    outcomes = ranks(2).outcomes(save_steps, small_disk, [step], {"keep": 1, "background": background}, WIDTH)
    assert_all_raised(outcomes, StorageError, "No space left on device. Free some space")
    assert tree(small_disk) == kept
    assert ranks(2).run(resume, small_disk, None, WIDTH) == [(1, 1)] * 2


def save_under_a_size_limit(folder, victim, background):
    if dist.get_rank() == victim:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    save_steps(folder, [2], {"keep": 1, "background": background}, WIDTH)


@both_modes
@pytest.mark.parametrize("victim", [0, 1])
def test_one_rank_that_cannot_write_its_file_fails_the_save_on_all(job, ranks, tmp_path, victim, background):
    ranks(2).run(save_steps, tmp_path, [1], {}, WIDTH)
    kept = tree(tmp_path)
    outcomes = job(2).outcomes(save_under_a_size_limit, tmp_path, victim, background)
    assert_all_raised(outcomes, StorageError, f"step-2/__{victim}_0")
    assert tree(tmp_path) == kept


def save_to_forbidden_folder(folder, from_the_start):
    def forbid():
        folder.chmod(0o555)
        os.seteuid(user or NOBODY)  # Permissions do not bind root.

    run, user = own_stage(), os.geteuid()
    run.save_steps(folder, 1)
    before(LockedFolder, "open" if from_the_start else "before_write", forbid)
    try:
        run.save_steps(folder, 2)
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("from_the_start", [True, False], ids=["at start-up", "later"])
def test_a_folder_that_cannot_be_written_is_an_error_on_every_rank(job, ranks, from_the_start):
    with tempfile.TemporaryDirectory() as name:  # Not under tmp_path, which only its owner may enter.
        folder = Path(name)
        outcomes = job(2).outcomes(save_to_forbidden_folder, folder, from_the_start)
        folder.chmod(0o755)
        assert_all_raised(outcomes, StorageError, "Permission denied. Check the folder's permissions")
        assert ranks(2).run(resume, folder) == [(1, 1)] * 2


def resume_sharded(folder, step, dim):
    """Two ranks take half of each of the three layers that three ranks saved."""
    model, mesh = Run(range(3), WIDTH).model, init_device_mesh("cpu", (2,))
    for layer in model.values():
        layer.weight = torch.nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(dim)]))
    with stagewise.Checkpointer(folder, model=model, optimizer=torch.optim.Adam(model.parameters())) as checkpointer:
        report = checkpointer.resume(step)
    for name, layer in Run(range(3), WIDTH).go_to(report.step).model.items():
        assert torch.equal(model[name].weight.full_tensor(), layer.weight)
    return report.step, report.extra["state"]


def damages_in_each_layout():
    """CI has each damage in one layout, and so each kind of file in all."""
    layouts = {"same layout": None, "resharded by rows": 0, "resharded by columns": 1}
    for turn, (name, dim) in enumerate(layouts.items()):
        for number, (file, harm) in enumerate(DAMAGES):
            in_ci = (number + number // 3) % len(layouts) == turn
            yield case(file, harm, dim, in_ci=in_ci, id=f"{name}-{file}-{harm}")


@pytest.mark.parametrize(("file", "harm", "dim"), list(damages_in_each_layout()))
def test_all_ranks_refuse_a_damaged_step_and_fall_back_together(ranks, tmp_path, file, harm, dim):
    ranks(3).run(save_steps, tmp_path, [1, 2], {}, WIDTH)
    path = damage(tmp_path / "step-2", file, harm)
    pool, function, last = (ranks(3), resume, WIDTH) if dim is None else (ranks(2), resume_sharded, dim)
    assert_all_raised(pool.outcomes(function, tmp_path, 2, last), CorruptCheckpointError, str(path))
    assert set(pool.run(function, tmp_path, None, last)) == {(1, 1)}
    assert visible(tmp_path) == ["step-1", "step_2.damaged"]


def work_through_passing_errors(folder):
    def fail():
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    faults = {"fsync": [True], "preadv": [True]} if dist.get_rank() == 1 else {}
    for name, left in faults.items():
        before(os, name, fail, lambda *_, left=left: left and left.pop())
    save_steps(folder, [1])
    return resume(folder), any(faults.values())


def test_passing_errors_on_one_rank_go_unnoticed_by_the_job(job, tmp_path):
    assert job(2).run(work_through_passing_errors, tmp_path) == [((1, 1), False)] * 2


def on_own_disk(folder, call):
    """The same relative path leads to another folder on each rank, as ``/scratch`` does on each node."""
    os.chdir(folder / str(dist.get_rank()))
    visibility._VISIBILITY_SECONDS = 0.2
    run = own_stage()
    if call == "start-up":
        run.checkpointer("run")
    else:
        getattr(stagewise, call)("run/step-1", model=run.model)


@pytest.mark.parametrize("call", ["start-up", "save", "load"])
def test_ranks_that_do_not_share_the_folder_are_told_so(job, tmp_path, call):
    for rank in (0, 1):
        Run().save_steps(tmp_path / f"{rank}/run", 1)
    kept = tree(tmp_path)
    outcomes = job(2).outcomes(on_own_disk, tmp_path, call)
    assert_all_raised(outcomes, StagewiseError, "all ranks")
    assert tree(tmp_path) == kept
