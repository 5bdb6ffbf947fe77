"""Reading a run from outside the job: one step, or each step as it is committed."""

import logging
import time
from collections.abc import Iterator

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.load.mapping import Checkpoint
from stagewise.checkpoint.run.step_folders import RunFolder, find_run
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import CheckpointNotFoundError, ConfigError, CorruptCheckpointError

logger = logging.getLogger("stagewise")


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Open a checkpoint as a read-only mapping, in one process, with no model and no process group.

    Args:
        path: A folder or an fsspec URL, written by Stagewise or by stock DCP. For a run's folder, its newest step.
    """
    run = find_run(path)
    if run is None:
        return Checkpoint(StoredCheckpoint(path))
    steps = run.steps()
    while steps:
        try:
            return Checkpoint(StoredCheckpoint(run.step(steps[-1])))
        except CheckpointNotFoundError:  # Retention deletes a step only once there is a newer one.
            steps = run.steps(after=steps[-1])
            if not steps:
                raise
    raise CheckpointNotFoundError(f"{run.store} has no committed step yet. To wait for one, use follow().")


def follow(
    folder: PathLike, timeout: float | None = None, *, after: int = -1, poll_seconds: float = 1.0
) -> Iterator[Checkpoint]:
    """Yield each committed step of a run once, in order, and wait for more. It takes no lock and changes nothing.

    A step that retention deletes before its turn is passed over, and so is one whose index is damaged, with a warning.
    If it is deleted while you read it, the lookup raises ``CheckpointRemovedError``; catch that and go on.

    Args:
        folder: The run's folder or URL. It need not exist yet.
        timeout: End after waiting this many seconds with no new step. By default, never end.
        after: Begin with the first step after this one.
        poll_seconds: How often to look.
    """
    if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
        raise ConfigError(f"timeout is {timeout!r}. Give a number of seconds, or None to wait for ever.")
    if not (isinstance(poll_seconds, int | float) and poll_seconds > 0):
        raise ConfigError(f"poll_seconds is {poll_seconds!r}. Give a number of seconds above 0.")
    store = open_store(folder)
    if commit.holds_checkpoint(store):
        raise ConfigError(f"{store} is one checkpoint. Give follow() the run's folder, or use open_checkpoint().")
    return _follow(store, float("inf") if timeout is None else timeout, after, poll_seconds)


def _follow(store: Store, timeout: float, last: int, poll_seconds: float) -> Iterator[Checkpoint]:
    deadline = time.monotonic() + timeout
    while True:
        run = find_run(store) or RunFolder(store)
        steps, timed_out = run.steps(after=last), time.monotonic() >= deadline
        before = last
        for step in steps:
            try:
                checkpoint = Checkpoint(StoredCheckpoint(run.step(step)))
            except (CheckpointNotFoundError, CorruptCheckpointError) as error:
                if step == steps[-1] and not timed_out:  # A save of stock DCP looks like this until it ends.
                    break
                logger.warning("Step %d is passed over: %s", step, error)
            else:
                with checkpoint:
                    yield checkpoint
                deadline = time.monotonic() + timeout
            last = step
        if last == before:
            if timed_out:
                return
            time.sleep(max(0.0, min(poll_seconds, deadline - time.monotonic())))
