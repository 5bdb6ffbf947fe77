"""Choosing the step to resume: the newest that verifies on every rank, and never a silent fresh start."""

import dataclasses
import logging
import time
from collections.abc import Callable

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.set_aside import set_aside
from stagewise.checkpoint.load.loader import LoadReport
from stagewise.checkpoint.run.local_tier.lineage import LINEAGE_FILE, write_lineage
from stagewise.checkpoint.run.local_tier.snapshots import Snapshots
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.storage import Store, store
from stagewise.errors import CheckpointNotFoundError, CorruptCheckpointError

logger = logging.getLogger("stagewise")

_MOST_REMOVED_STEPS = 3


@dataclasses.dataclass
class Resumption:
    """Only damage leads to an older step. A failure of shared storage or another model's checkpoint stops the job."""

    collectives: Collectives
    folder: RunFolder
    snapshots: Snapshots | None
    load: Callable[[Store], LoadReport]
    writable: bool

    def resume(self, wanted: int | None, once: bool) -> LoadReport | None:
        rolled_back_to = wanted if once else None
        lineage = self.snapshots.look_for_earlier_launch() if self.snapshots else None
        if rolled_back_to is not None and self.writable:
            newest = self.collectives.on_coordinator("listing the steps", self.folder.newest_provenance)
            if rolled_back_to in (newest.get("rolled_back_to"), lineage.rolled_back_to if lineage else None):
                self._say_rolled_back(rolled_back_to)
                wanted = None
        for _ in range(_MOST_REMOVED_STEPS if wanted is None else 0):
            try:
                return self._resume_listed(None, rolled_back_to)
            except CheckpointNotFoundError as error:  # Beside a running job, which deletes a step once it has a newer.
                logger.warning("Looking for the newest step again: %s", error)
        return self._resume_listed(wanted, rolled_back_to)

    def _resume_listed(self, wanted: int | None, rolled_back_to: int | None) -> LoadReport | None:
        steps = self.collectives.on_coordinator("listing the steps", self.folder.steps)
        damaged: dict[int, CorruptCheckpointError] = {}
        report = self._load_newest(steps, damaged) if wanted is None else self._load_exactly(wanted, steps)
        if report is None:
            self._require_nothing_to_resume(damaged)
            return None
        # Only now: had damaged steps been moved first and none loaded, the next launch would start from scratch.
        if self.writable:
            self._leave_later_steps(report, steps, damaged, rolled_back_to)
        return report

    def _load_exactly(self, step: int, steps: list[int]) -> LoadReport:
        if step not in steps:
            choices = f"It has steps {', '.join(map(str, steps[-10:]))}." if steps else "It has no checkpoint at all."
            raise CheckpointNotFoundError(f"{self.folder.store} has no committed step {step}. {choices}")
        try:
            return self._load_shared(step)
        except CorruptCheckpointError as error:
            raise CorruptCheckpointError(
                f"{error} Step {step} was asked for by number, so no other was tried."
            ) from None

    def _load_newest(self, steps: list[int], damaged: dict[int, CorruptCheckpointError]) -> LoadReport | None:
        for step in reversed(steps):
            if report := self._load_snapshot(step):
                return report
            try:
                report = self._load_shared(step)
            except CorruptCheckpointError as error:
                logger.error("Step %d is DAMAGED and cannot be resumed: %s", step, error)
                damaged[step] = error
                continue
            if self.snapshots and self.collectives.is_coordinator:
                logger.info("Step %d comes from the shared folder: no whole snapshot is as new.", step)
            return report
        return self._load_snapshot(0)

    def _load_snapshot(self, oldest: int) -> LoadReport | None:
        report = self.snapshots.tier.resume(oldest, self.load) if self.snapshots else None
        if report and self.collectives.is_coordinator:
            logger.info("Step %d comes from the nodes' snapshots: the shared folder has no newer one.", report.step)
        return report

    def _load_shared(self, step: int) -> LoadReport:
        """A network file system may once answer with a short read or a missing file. Damage shows both times."""
        try:
            report = self.load(self.folder.step(step))
        except CorruptCheckpointError as error:
            logger.warning("Reading step %d once more: %s", step, error)
            time.sleep(store.RETRY_DELAYS[0])
            report = self.load(self.folder.step(step))
        return dataclasses.replace(report, step=step)

    def _require_nothing_to_resume(self, damaged: dict[int, CorruptCheckpointError]) -> None:
        reasons = [f"step {step}: {error}" for step, error in damaged.items()]
        if self.snapshots and self.snapshots.tier.half_loaded:  # The model is no longer as it was initialized.
            reasons.append(f"a snapshot: {self.snapshots.tier.half_loaded}")
        if reasons:
            listing = "".join(f"\n  {reason}" for reason in reasons)
            raise CorruptCheckpointError(
                f"no checkpoint in {self.folder.store} can be loaded:{listing}\n"
                "Nothing was changed. Restore one from a copy or, to start again from scratch, choose another folder."
            )
        self.collectives.on_coordinator("listing the steps", self.folder.require_no_trace_of_steps)

    def _leave_later_steps(
        self,
        report: LoadReport,
        steps: list[int],
        damaged: dict[int, CorruptCheckpointError],
        rolled_back_to: int | None,
    ) -> None:
        """Snapshots first: none may outlast the steps that it followed."""
        resumed, folder = report.step or 0, self.folder
        reasons = {step: "damaged" if step in damaged else "abandoned" for step in steps if step > resumed}
        if self.snapshots:
            # A rollback is done only once the later steps are aside. Cut short before that, it must be done again.
            self.snapshots.go_on_from(resumed, None if reasons else rolled_back_to)
        elif reasons or rolled_back_to is not None:
            self.collectives.on_coordinator("ending the snapshots", lambda: write_lineage(folder.store, None))
        if not reasons:
            return
        outcomes = self.collectives.on_coordinator(
            "setting steps aside", lambda: {step: set_aside(folder.step(step), why) for step, why in reasons.items()}
        )
        for step, outcome in outcomes.items():
            logger.warning("Step %d is %s, and %s. Delete it when you no longer need it.", step, reasons[step], outcome)
        if self.snapshots and rolled_back_to is not None:
            self.snapshots.go_on_from(resumed, rolled_back_to)

    def _say_rolled_back(self, step: int) -> None:
        if self.collectives.is_coordinator:
            logger.warning(
                "The run was already rolled back to step %d, so it goes on from its newest step. "
                "To roll back to it again, move the later steps%s out of %s.",
                *(step, f" and {LINEAGE_FILE}" if self.snapshots else "", self.folder.store),
            )
