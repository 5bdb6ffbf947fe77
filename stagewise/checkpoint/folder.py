"""A run's folder of ``step-N`` checkpoints: which steps count, which to delete, and which to set aside."""

import itertools
import re

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.storage import Store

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

    def steps(self) -> list[int]:
        """The steps that hold a checkpoint, sound or damaged, oldest first."""
        return [step for step in self.step_folders() if commit.holds_checkpoint(self.step(step))]

    def clear_leftovers(self) -> None:
        """Undo the saves and finish the deletions that a crash cut short."""
        for step in self.step_folders():
            commit.discard(self.step(step))

    def retire(self, keep: int, newest: int) -> None:
        """Of the checkpoints that Stagewise committed up to step ``newest``, delete all but the last ``keep``."""
        earlier = [step for step in self.step_folders() if step <= newest]
        if not 0 < keep < len(earlier):
            return
        ours = [(step, save_id) for step in earlier if (save_id := commit.own_save_id(self.step(step)))]
        for step, save_id in ours[:-keep]:
            commit.retire(self.step(step), save_id)

    def set_aside(self, step: int, reason: str) -> Store:
        """Take a step out of the run without deleting it, and return where it went."""
        store = self.step(step)
        name = name_aside(store, reason)
        store.rename(name)
        return store.sibling(name)


def name_aside(store: Store, reason: str) -> str:
    """An unused name beside ``store``. Upstream takes any name with ``step-<digits>`` in it for a step, so not that."""
    stem = re.sub(r"step-(?=[0-9])", "step_", store.name)
    names = (f"{stem}.{reason}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not store.sibling(name).names())
