"""A job's care of its folder: the claim, the proof that all ranks share it, and the clearing up around each save."""

import contextlib
import logging
import uuid
from typing import Any

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.run.lock import FolderClaim, claim_folder
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.save.writer import require_shared
from stagewise.errors import ConfigError, StorageError

logger = logging.getLogger("stagewise")

_PROBE_FILE = ".stagewise-probe"


class Retention:
    """Every rank has one, and the first rank's does the work."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        if not _is_count(keep):
            raise ConfigError(f"keep is {keep!r}. Give the number of steps to keep, or 0 to keep all.")
        self.folder = folder
        self._keep = keep
        self._claim: FolderClaim | None = None
        self._last_step: int | None = None

    def open(self, ranks: Collectives) -> None:
        """Claim the folder, clear what dead saves left, and show that all ranks see it. It is collective."""
        store = self.folder.store
        token = ranks.on_first(self._claim_and_mark)
        try:
            ranks.each(lambda: require_shared(store, _PROBE_FILE, token))
        finally:
            if self._claim:
                with contextlib.suppress(StorageError):  # Raised here, it would reach one rank only.
                    store.delete(_PROBE_FILE)

    def close(self) -> None:
        claim, self._claim = self._claim, None
        if claim:
            claim.release()

    def before_save(self, steps: list[Any]) -> None:
        """Check the step that each rank gave, and that the folder is still this job's."""
        if not all(_is_count(step) and step == steps[0] for step in steps):
            given = ", ".join(dict.fromkeys(map(repr, steps)))
            raise ConfigError(f"all ranks must save the same step, a whole number from 0 up; they gave {given}.")
        if self._claim:
            self._claim.confirm()

    def after_commit(self, step: int) -> None:
        """Delete what ``keep`` no longer covers. The new step is safe, so a failure is no reason to stop training."""
        try:
            if self._last_step is None or step < self._last_step:
                self._warn_of_later_steps(step)
            self._last_step = step
            if self._keep and self._claim:
                self._claim.confirm()
                self.folder.retire(self._keep, step)
        except StorageError as error:
            logger.warning("Old steps were not deleted: %s", error)

    def _claim_and_mark(self) -> bytes:
        self._claim = claim_folder(self.folder.store)
        self.folder.clear_leftovers()
        token = uuid.uuid4().hex.encode()
        self.folder.store.put(_PROBE_FILE, token)
        return token

    def _warn_of_later_steps(self, step: int) -> None:
        if later := self.folder.steps(after=step):
            logger.warning(
                "Step %d was saved, but %s also holds step %d, and the next launch would resume that. "
                "Roll back with resume(step=...), which sets later steps aside, or use another folder.",
                *(step, self.folder.store, later[-1]),
            )


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
