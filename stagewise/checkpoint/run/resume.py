"""Choosing the step to go on from: the newest that verifies on every rank, and never a silent fresh start."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from stagewise.checkpoint.format.folder_names import set_aside
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.load.loader import LoadReport
from stagewise.checkpoint.run.divergence import accepted_in
from stagewise.checkpoint.run.local_tier.lineage import LINEAGE_FILE, SnapshotName
from stagewise.checkpoint.run.local_tier.snapshots import Snapshot, Snapshots
from stagewise.checkpoint.run.local_tier.survey import Survey, survey
from stagewise.checkpoint.run.step_folders import state_held_by
from stagewise.checkpoint.run.step_order import SavedStep, StepOrder
from stagewise.checkpoint.run.tiers import Tiers
from stagewise.checkpoint.storage import Store, store
from stagewise.errors import CheckpointNotFoundError, CorruptCheckpointError, NonFiniteError, StorageError
from stagewise.names import summarize_names

logger = logging.getLogger("stagewise")

_MOST_REMOVED_STEPS = 3


class _Loaded(NamedTuple):
    report: LoadReport
    origin: Snapshot | SavedStep


class Resumption:
    """Only damage or divergence leads to an older step. A failure of shared storage or another model stops the job.

    ``load`` returns its report, and the names of the weights that had diverged when they were saved.
    """

    def __init__(
        self, tiers: Tiers, load: Callable[[Store], tuple[LoadReport, frozenset[str]]], writable: bool
    ) -> None:
        self._tiers, self._load, self._writable = tiers, load, writable
        self._collectives, self._folder = tiers.collectives, tiers.folder
        self._survey = _survey(tiers)
        self._untried = list(self._survey.counting)
        self._unusable: dict[int, CorruptCheckpointError | NonFiniteError] = {}
        self._half_loaded: Exception | None = None

    def resume(self, wanted: int | None, once: bool) -> LoadReport | None:
        rolled_back_to = wanted if once else None
        if rolled_back_to is not None and self._writable and self._was_rolled_back_to(rolled_back_to):
            wanted = None
        for _ in range(_MOST_REMOVED_STEPS if wanted is None else 0):
            try:
                return self._resume_listed(None, rolled_back_to)
            except CheckpointNotFoundError as error:  # Beside a running job, which deletes a step once it has a newer.
                logger.warning("Looking for the newest step again: %s", error)
        return self._resume_listed(wanted, rolled_back_to)

    def _resume_listed(self, wanted: int | None, rolled_back_to: int | None) -> LoadReport | None:
        steps = self._collectives.on_coordinator("listing the steps", self._folder.steps)
        loaded = self._load_newest(steps) if wanted is None else self._load_exactly(wanted, steps)
        if loaded is None:
            self._require_nothing_to_resume()
        # Only now: had damaged steps been moved first and none loaded, the next launch would start from scratch.
        if self._writable:
            self._tiers.start(loaded.origin if loaded else None, self._survey.seen, rolled_back_to)
            if loaded:
                self._leave_later_steps(loaded.report.step or 0, steps)
                self._complete_shared_steps(loaded, steps)
        return loaded.report if loaded else None

    def _load_exactly(self, step: int, steps: list[int]) -> _Loaded:
        if step not in steps:
            choices = f"It has steps {', '.join(map(str, steps[-10:]))}." if steps else "It has no checkpoint at all."
            raise CheckpointNotFoundError(f"{self._folder.store} has no committed step {step}. {choices}")
        try:
            return self._load_shared(step)
        except (CorruptCheckpointError, NonFiniteError) as error:
            raise type(error)(f"{error} Step {step} was asked for by number, so no other was tried.") from None

    def _load_newest(self, steps: list[int]) -> _Loaded | None:
        """Of two copies of a step the shared one is read, which shows whether the snapshot is still needed."""
        self._survey.require_a_record(max(steps, default=-1))
        sees_none = self._survey.lineage and not self._survey.counting
        if sees_none and self._writable and self._collectives.is_coordinator:
            logger.warning(
                "The last launch took snapshots, but this one finds none in its local_folder. If a disk is not "
                "mounted, stop the job and mount it: the snapshots count until this launch saves a step."
            )
        for step in reversed(steps):
            if loaded := self._load_snapshot(step + 1):
                return loaded
            try:
                loaded = self._load_shared(step)
            except (CorruptCheckpointError, NonFiniteError) as error:
                logger.error("Step %d is %s and cannot be resumed: %s", step, _flaw(error).upper(), error)
                self._unusable[step] = error
                continue
            if self._tiers.snapshots and self._collectives.is_coordinator:
                logger.info("Step %d comes from the shared folder: no whole snapshot is newer.", step)
            return loaded
        return self._load_snapshot(0)

    def _load_snapshot(self, oldest: int) -> _Loaded | None:
        """The newest untried snapshot that is whole, from step ``oldest`` on."""
        while self._tiers.snapshots and self._untried and self._untried[-1].step >= oldest:
            if loaded := self._load_if_whole(self._tiers.snapshots, self._untried.pop()):
                return loaded
        return None

    def _load_if_whole(self, snapshots: Snapshots, name: SnapshotName) -> _Loaded | None:
        """All files are checked before the model is touched, so that a run with nothing else can still start afresh."""
        has_begun = False
        try:
            with snapshots.tier.open(name) as files:
                has_begun = True
                report, holds = self._load_finite(files)
        except (CheckpointNotFoundError, CorruptCheckpointError, NonFiniteError, StorageError) as error:
            self._half_loaded = error if has_begun else self._half_loaded
            if self._collectives.is_coordinator:
                logger.warning("The snapshot of step %d is not used: %s", name.step, error)
            return None
        if self._writable:
            snapshots.tier.restore_second_copies(name, files)
        if self._collectives.is_coordinator:
            logger.info("Step %d comes from the nodes' snapshots: the shared folder has none as good.", name.step)
        return _Loaded(dataclasses.replace(report, step=name.step, tier="local"), Snapshot(name, holds))

    def _load_shared(self, step: int) -> _Loaded:
        """A network file system may once answer with a short read or a missing file. Damage shows both times."""
        try:
            report, holds = self._load_finite(self._folder.step(step))
        except CorruptCheckpointError as error:
            logger.warning("Reading step %d once more: %s", step, error)
            time.sleep(store.RETRY_DELAYS[0])
            report, holds = self._load_finite(self._folder.step(step))
        return _Loaded(dataclasses.replace(report, step=step), SavedStep(step, holds))

    def _load_finite(self, source: Store) -> tuple[LoadReport, frozenset[str]]:
        """Also returns the kinds of state in the checkpoint, whether they were loaded or not, if saves may follow."""
        report, diverged = self._load(source)
        if diverged:
            raise NonFiniteError(
                f"{source} has NaN or infinity in {summarize_names(diverged)}. To study it, use stagewise.load()."
            )
        if not self._writable:
            return report, frozenset()
        holds = self._collectives.on_coordinator("reading", lambda: state_held_by(StoredCheckpoint(source).contents))
        return report, holds

    def _require_nothing_to_resume(self) -> None:
        reasons = [f"step {step}: {error}" for step, error in self._unusable.items()]
        if self._half_loaded:  # The model is no longer as it was initialized.
            reasons.append(f"a snapshot: {self._half_loaded}")
        if reasons:
            listing = "".join(f"\n  {reason}" for reason in reasons)
            raise CorruptCheckpointError(
                f"no checkpoint in {self._folder.store} can be loaded:{listing}\n"
                "Nothing was changed. Restore one from a copy or, to start again from scratch, choose another folder."
            )
        self._collectives.on_coordinator("listing the steps", self._folder.require_no_trace_of_steps)

    def _leave_later_steps(self, resumed: int, steps: list[int]) -> None:
        reasons = {step: _flaw(self._unusable.get(step)) for step in steps if step > resumed}
        if not reasons:
            return

        def move() -> dict[int, str]:
            # The record goes first. Snapshots end with a rollback's steps, but outlast a damaged one.
            if "abandoned" in reasons.values():
                self._tiers.lineage.delete()
            else:
                self._tiers.lineage.move_to(max((step for step in steps if step <= resumed), default=-1))
            return {step: set_aside(self._folder.step(step), why) for step, why in reasons.items()}

        for step, outcome in self._collectives.on_coordinator("setting steps aside", move).items():
            logger.warning("Step %d is %s, and %s. Delete it when you no longer need it.", step, reasons[step], outcome)

    def _complete_shared_steps(self, loaded: _Loaded, steps: list[int]) -> None:
        """Finish the saves that reached only the nodes, and mend a damaged step from its snapshot."""
        if not self._tiers.snapshots or not isinstance(loaded.origin, Snapshot):
            return
        resumed = loaded.origin.name
        newest_sound = max((step for step in steps if step not in self._unusable), default=-1)
        wanted = {}
        for name in [*self._untried, resumed]:
            if name.step > newest_sound and (name in self._survey.for_shared or name.step in self._unusable):
                wanted[name.step] = name
        for name in wanted.values():
            self._tiers.promote(self._tiers.snapshots, name)

    def _was_rolled_back_to(self, step: int) -> bool:
        newest = self._collectives.on_coordinator("listing the steps", self._folder.newest_provenance)
        lineage = self._survey.lineage
        if step not in (newest.get("rolled_back_to"), lineage.rolled_back_to if lineage else None):
            return False
        if self._collectives.is_coordinator:
            logger.warning(
                "The run was already rolled back to step %d, so it goes on from its newest step. "
                "To roll back to it again, move the later steps%s out of %s.",
                *(step, f" and {LINEAGE_FILE}" if lineage else "", self._folder.store),
            )
        return True


def start_without_resume(tiers: Tiers, order: StepOrder) -> frozenset[str] | None:
    """Before a first save: refuse a folder that holds another run. Returns ``accepted_in`` its last step."""
    found = _survey(tiers)

    def look() -> tuple[SavedStep | None, frozenset[str] | None]:
        shared = max(tiers.folder.steps(), default=-1)
        found.require_a_record(shared)
        newest = max([shared, *(name.step for name in found.counting)])
        if newest < 0:
            return None, None
        order.require_model_is_at(newest)
        with contextlib.suppress(CheckpointNotFoundError, CorruptCheckpointError):
            contents = StoredCheckpoint(tiers.folder.step(newest)).contents
            return SavedStep(newest, state_held_by(contents)), accepted_in(contents.provenance)
        return SavedStep(newest, frozenset()), None

    newest, non_finite = tiers.collectives.on_coordinator("listing the steps", look)
    tiers.start(newest, found.seen)
    return non_finite


def _survey(tiers: Tiers) -> Survey:
    return survey(tiers.collectives, tiers.lineage, tiers.snapshots.tier if tiers.snapshots else None)


def _flaw(error: Exception | None) -> str:
    return "abandoned" if error is None else "diverged" if isinstance(error, NonFiniteError) else "damaged"
