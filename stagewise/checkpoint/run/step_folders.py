"""A run's folder of ``step-N`` checkpoints: which steps count, which to delete, and which to set aside."""

import logging
import re
from collections.abc import Callable

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.folder_names import name_aside, step_name, step_number
from stagewise.checkpoint.run.retention import Retention
from stagewise.checkpoint.storage import Store
from stagewise.errors import OutageError, StagewiseError, StorageError
from stagewise.names import printable

logger = logging.getLogger("stagewise")


class RunFolder:
    """One process works on the folder for the whole job."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def step(self, step: int) -> Store:
        return self.store.child(step_name(step))

    def step_folders(self) -> list[int]:
        """The steps that have a folder, finished or not, oldest first."""
        return sorted(step for step in map(step_number, self.store.names()) if step is not None)

    def steps(self, after: int = -1) -> list[int]:
        """The steps that hold a checkpoint, sound or damaged, oldest first."""
        listed = self.step_folders()
        steps = [step for step in listed if step > after and _may_hold_checkpoint(self.step(step))]
        # Beside a running job, all that were listed may have given way to a newer step since.
        if not steps and listed and set(self.step_folders()) - set(listed):
            return self.steps(after)
        return steps

    def clear_leftovers(self) -> None:
        """Undo the saves and finish the deletions that a crash cut short."""
        self._for_each(self.step_folders(), lambda step: commit.discard(self.step(step)))

    def require_no_trace_of_steps(self) -> None:
        """Before a run starts afresh: any entry that is named like a step must be a save that never finished."""
        for name in sorted(self.store.names()):
            if re.fullmatch(r"step-[0-9]+", name):
                entry = self.store.child(name)
                if entry.is_link or self.store.size(name) is not None or not commit.is_unfinished(entry):
                    raise StorageError(
                        f"{printable(str(entry))} is named like a step, but is none that can be resumed, and there is "
                        "no other. Restore it or, to start from scratch, move it away or choose another folder."
                    )

    def delete_expired(self, retention: Retention, newest: int) -> None:
        """Apply ``retention`` to the checkpoints that Stagewise committed up to step ``newest``."""
        earlier = [step for step in self.step_folders() if step <= newest]
        if not retention.expired(earlier):
            return
        save_ids: dict[int, str] = {}

        def identify(step: int) -> None:
            if save_id := commit.own_save_id(self.step(step)):
                save_ids[step] = save_id
            else:
                commit.discard(self.step(step))

        self._for_each(earlier, identify)
        self._for_each(retention.expired(list(save_ids)), lambda step: commit.retire(self.step(step), save_ids[step]))

    def set_aside(self, step: int, reason: str) -> Store:
        """Take a step out of the run without deleting it, and return where it went."""
        store = self.step(step)
        name = name_aside(store, reason)
        store.rename(name)
        return store.sibling(name)

    def _for_each(self, steps: list[int], clear: Callable[[int], None]) -> None:
        """Trouble with one old folder must neither stop the job nor keep the others from being cleared."""
        for step in steps:
            store = self.step(step)
            try:
                if not store.is_link:
                    clear(step)
            except OutageError:
                raise
            except StagewiseError as error:
                logger.warning("%s was not cleared up: %s", store, error)


def _may_hold_checkpoint(store: Store) -> bool:
    """A folder that cannot be read counts: if a resume comes to it, it stops with the reason."""
    try:
        return commit.holds_checkpoint(store) or (store.is_link and not store.names())
    except OutageError:
        raise
    except StagewiseError:
        return True
