"""A rank gets SIGKILL at each phase of a save. The others raise, and the next launch resumes a whole step."""

import itertools
import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

from stagewise import StagewiseError
from stagewise.checkpoint.audit import auditor
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.data_file import DataFile
from stagewise.checkpoint.save.staging import Stager
from stagewise.checkpoint.save.writer import AtomicStorageWriter
from stagewise.checkpoint.storage import LocalStore
from tests.cases import case
from tests.integration.faults.jobs import assert_all_raised, before, die, own_stage, resume, save_steps
from tests.ranks import RankDied
from tests.unit.reliability.runs import Run, assert_tidy, damage, visible

NEW = 9

# Each phase is the call that the victim dies before, and whether the save is committed by then.
PHASES = {
    "audit": ((auditor, "take_fingerprints"), False),
    "staging": ((Stager, "stage"), False),
    "marker": ((LocalStore, "put", lambda _, name, __: name == commit.MARKER), False),
    "before data": ((AtomicStorageWriter, "write_data"), False),
    "amid data": ((DataFile, "add_tensor", lambda file, *_: file.length > 0), False),
    "index": ((LocalStore, "create", lambda _, name, *__: name.startswith("__index.")), False),
    "metadata": ((LocalStore, "put", lambda _, name, __: name == commit.METADATA), False),
    "manifest": ((os, "replace", lambda _, target: target.name == commit.MANIFEST), False),
    "clearing up": ((LocalStore, "delete"), True),
    "report": (None, True),
    "retention": ((LocalStore, "delete", lambda _, name: name.endswith(".distcp")), True),
}
ON_EVERY_RANK = ("audit", "staging", "before data", "amid data", "report")


def matrix():
    """CI has each phase's first and last case, which differ in all that the phase allows."""
    for phase in PHASES:
        victims = (0, 2) if phase in ON_EVERY_RANK else (0,)
        modes = ["background"] if phase == "staging" else ["background", "sync"]
        targets = ["new step"] if phase == "retention" else ["new step", "overwrite"]
        cases = list(itertools.product(victims, modes, targets))
        for victim, mode, target in cases:
            values = phase, victim, mode == "background", 2 if target == "new step" else 1
            in_ci = (victim, mode, target) in (cases[0], cases[-1])
            yield case(*values, in_ci=in_ci, id=f"{phase}-rank {victim}-{mode}-{target}")


def save_and_die(folder, phase, victim, background, step):
    run, doomed, call = own_stage(), dist.get_rank() == victim, PHASES[phase][0]
    on_saved = (lambda *_: die()) if doomed and call is None else None
    with run.checkpointer(folder, keep=1, background=background, on_saved=on_saved) as checkpointer:
        checkpointer.resume()
        if doomed and call:
            before(*call[:2], die, *call[2:])
        run.save(checkpointer, step, NEW)


def assert_survivors_raised(outcomes, victim):
    assert isinstance(outcomes.pop(victim), RankDied)
    assert_all_raised(outcomes, StagewiseError, "lost contact with another rank")


@pytest.mark.parametrize(("phase", "victim", "background", "step"), list(matrix()))
def test_a_rank_killed_in_a_save_costs_no_committed_step(job, ranks, tmp_path, phase, victim, background, step):
    ranks(3).run(save_steps, tmp_path, [1])
    outcomes = job(3).outcomes(save_and_die, tmp_path, phase, victim, background, step, timeout=40)
    assert_survivors_raised(outcomes, victim)
    assert ranks(3).run(resume, tmp_path) == [(step, NEW) if PHASES[phase][1] else (1, 1)] * 3
    for folder in tmp_path.glob("step-*"):
        assert_tidy(folder)


def die_while_another_is_slow(folder):
    run = own_stage()
    if dist.get_rank() == 1:
        before(AtomicStorageWriter, "write_data", die)
    if dist.get_rank() == 2:
        before(os, "open", partial(os.makedirs, folder / "step-1", exist_ok=True))  # As an object store behaves.
        before(LocalStore, "create", partial(time.sleep, 1))
    run.save_steps(folder, 1)


def test_a_file_that_arrives_after_the_save_has_failed_does_not_pass_for_a_damaged_step(job, ranks, tmp_path):
    assert_survivors_raised(job(3).outcomes(die_while_another_is_slow, tmp_path, timeout=40), 1)
    assert ranks(3).run(resume, tmp_path) == [None] * 3
    assert visible(tmp_path) == []


def die_setting_aside(folder, step):
    before(os, "rename", die, lambda source, _: source.name == "step-3")
    return resume(folder, step)


@pytest.mark.parametrize(("step", "reason"), [(None, "damaged"), (1, "abandoned")])
def test_a_kill_between_two_steps_being_set_aside_loses_neither(job, ranks, tmp_path, step, reason):
    Run([0, 1]).save_steps(tmp_path, 1, 2, 3)
    for later in (2, 3) if reason == "damaged" else ():
        damage(tmp_path / f"step-{later}", "data", "flip")
    assert_survivors_raised(job(2).outcomes(die_setting_aside, tmp_path, step, timeout=40), 0)
    assert ranks(2).run(resume, tmp_path, step) == [(1, 1)] * 2
    assert visible(tmp_path) == ["step-1", f"step_2.{reason}", f"step_3.{reason}"]


def freeze_in_a_save(folder):
    run, pids = own_stage(), [None, None]
    dist.all_gather_object(pids, os.getpid())
    with run.checkpointer(folder, timeout=timedelta(seconds=3)) as checkpointer:
        checkpointer.resume()
        if dist.get_rank() == 1:
            before(AtomicStorageWriter, "write_data", partial(signal.raise_signal, signal.SIGSTOP))
        try:
            run.save(checkpointer, 2)
        finally:
            os.kill(pids[1], signal.SIGKILL)


def test_a_rank_that_freezes_in_a_save_ends_the_wait_at_the_timeout(job, ranks, tmp_path):
    ranks(2).run(save_steps, tmp_path, [1])
    assert_survivors_raised(job(2).outcomes(freeze_in_a_save, tmp_path, timeout=40), 1)
    assert ranks(2).run(resume, tmp_path) == [(1, 1)] * 2
