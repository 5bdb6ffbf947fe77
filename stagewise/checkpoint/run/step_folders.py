"""A run's folder of ``step-N`` checkpoints: which steps count, which to delete, and which to set aside."""

import itertools
import logging
import re
from collections.abc import Callable

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.storage import Store
from stagewise.errors import OutageError, StagewiseError

logger = logging.getLogger("stagewise")

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")


class RunFolder:
    """One process works on the folder for the whole job."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def step(self, step: int) -> Store:
        return self.store.child(f"step-{step}")

    def step_folders(self) -> list[int]:
        """The steps that have a folder, finished or not, oldest first."""
        return sorted(int(found[1]) for name in self.store.names() if (found := _STEP.fullmatch(name)))

    def steps(self, after: int = -1) -> list[int]:
        """The steps that hold a checkpoint, sound or damaged, oldest first."""
        return [step for step in self.step_folders() if step > after and _may_hold_checkpoint(self.step(step))]

    def clear_leftovers(self) -> None:
        """Undo the saves and finish the deletions that a crash cut short."""
        self._in_each(self.step_folders(), commit.discard)

    def retire(self, keep: int, newest: int) -> None:
        """Of the checkpoints that Stagewise committed up to step ``newest``, delete all but the last ``keep``."""
        earlier = [step for step in self.step_folders() if step <= newest]
        if not 0 < keep < len(earlier):
            return
        kept: list[str] = []

        def keep_or_delete(store: Store) -> None:
            if not (save_id := commit.own_save_id(store)):
                commit.discard(store)
            elif len(kept) < keep:
                kept.append(save_id)
            else:
                commit.retire(store, save_id)

        self._in_each(earlier[::-1], keep_or_delete)

    def set_aside(self, step: int, reason: str) -> Store:
        """Take a step out of the run without deleting it, and return where it went."""
        store = self.step(step)
        name = name_aside(store, reason)
        store.rename(name)
        return store.sibling(name)

    def _in_each(self, steps: list[int], clear: Callable[[Store], None]) -> None:
        """Trouble with one old folder must neither stop the job nor keep the others from being cleared."""
        for store in map(self.step, steps):
            try:
                if not store.is_link:
                    clear(store)
            except OutageError:
                raise
            except StagewiseError as error:
                logger.warning("%s was not cleared up: %s", store, error)


def _may_hold_checkpoint(store: Store) -> bool:
    """A folder that cannot be read counts: if a resume comes to it, it stops with the reason."""
    try:
        return commit.holds_checkpoint(store)
    except OutageError:
        raise
    except StagewiseError:
        return True


def name_aside(store: Store, reason: str) -> str:
    """An unused name beside ``store``. Upstream takes any name with ``step-<digits>`` in it for a step, so not that."""
    stem = re.sub(r"step-(?=[0-9])", "step_", store.name)
    names = (f"{stem}.{reason}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not store.sibling(name).names())
