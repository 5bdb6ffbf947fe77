"""What the ranks of a fault test run. Rank ``r`` holds layer ``r`` of the model."""

import os
import signal
import time

import torch.distributed as dist

from tests.unit.reliability.runs import Run

_open_checkpointers = []


def own_stage(width=8):
    return Run([dist.get_rank()], width)


def save_steps(folder, steps, options=None, width=8):
    own_stage(width).save_steps(folder, *steps, **(options or {}))


def resume(folder, step=None, width=8):
    return own_stage(width).resume(folder, step)


def hold_folder(folder, with_worker=False):
    run = own_stage()
    _open_checkpointers.append(run.checkpointer(folder))
    run.save(_open_checkpointers[-1], 1)
    if with_worker and not (worker := os.fork()):
        time.sleep(120)
        os._exit(0)
    return worker if with_worker else None


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def before(owner, name, action, when=lambda *_: True):
    """In this process, from now on, run ``action`` ahead of the calls of a function that ``when`` accepts."""
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        if when(*arguments):
            action()
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def assert_all_raised(outcomes, kind, text):
    for outcome in outcomes:
        assert isinstance(outcome, kind) and text in str(outcome), outcomes
