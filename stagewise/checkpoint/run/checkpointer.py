"""What a training loop needs: ``step-N`` folders, background saves, retention and resume."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any, Self

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.load.loader import LoadReport, load_on
from stagewise.checkpoint.run.resume import resume_newest
from stagewise.checkpoint.run.retention import Retention
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.save.background import BackgroundSave, steps_waiting_for_snapshots
from stagewise.checkpoint.save.saver import Saver, SaveReport, empty_contents
from stagewise.checkpoint.save.staging import Snapshot, StagingRequest
from stagewise.checkpoint.state.items import Item, Models, changes_only_in_step, collect, detached
from stagewise.checkpoint.state.optimizers import Optimizers, as_optimizers
from stagewise.checkpoint.storage import PathLike, open_store
from stagewise.errors import ConfigError
from stagewise.pipeline.layout import Layout

logger = logging.getLogger("stagewise")


class Checkpointer:
    """Owns one run's folder. Every rank makes the same calls in the same order, and an error is raised on all.

    Args:
        folder: A folder or an fsspec URL that all ranks share. No other job may save to it meanwhile.
        model: This rank's module, or its list of stages.
        optimizer: One optimizer or a list.
        layout: From ``plan_stages``. With it, each save is also checked against the unsplit model.
        keep: How many steps to keep; 0 keeps all.
        background: Return from ``save`` at once. Weights and moments are copied during the next forward and
            backward, and ``optimizer.step()`` waits for that. Call ``wait_for_snapshot`` before any other change.
        read_only: Only resume: claim nothing, and move or delete nothing.
        degrees: Parallel degrees to record, such as ``{"pp": 2, "tp": 4}``.
        link_frozen: Hard-link frozen weights to the previous step's file if they have not changed.
        timeout: How long a rank waits for the others.
        on_saved: Called with the step and its report after each commit, on the thread that saved.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        model: Models,
        optimizer: Optimizers = None,
        layout: Layout | None = None,
        keep: int = 0,
        background: bool = False,
        read_only: bool = False,
        degrees: Mapping[str, int] | None = None,
        link_frozen: bool = True,
        timeout: timedelta = timedelta(minutes=30),
        on_saved: Callable[[int, SaveReport], None] | None = None,
    ) -> None:
        self._model, self._optimizer, self._layout, self._degrees = model, optimizer, layout, degrees
        self._background, self._link_frozen, self._on_saved = background, link_frozen, on_saved
        self._writable = not read_only
        self._pending: BackgroundSave | None = None
        self._snapshot = Snapshot()
        self._resources = contextlib.ExitStack()
        # Groups of its own: a background save must never interleave with training's collectives, or with ours.
        self._ranks = self._resources.enter_context(Collectives.on_new_group(timeout))
        self._saving_ranks = (
            self._resources.enter_context(Collectives.on_new_group(timeout)) if background else self._ranks
        )
        self._saver = Saver(self._saving_ranks)
        try:
            self._keeper = self._ranks.each(lambda: self._set_up(folder, keep))
            self.folder = self._keeper.folder
            if self._writable:
                self._resources.callback(self._keeper.close)
                self._keeper.open(self._ranks)
        except BaseException:
            self._resources.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.suppress(*([Exception] if error else [])):  # A failed save is logged; the first error wins.
            self.close()

    def audit(self) -> None:
        """Check ownership and completeness now, so that a wrong split costs seconds and not the first interval."""
        self.wait()
        self._saver.audit(lambda: self._collect(None, None), self._layout)

    def steps(self) -> list[int]:
        """The steps that hold a checkpoint, oldest first."""
        self.wait()
        return self._ranks.on_first(self.folder.steps)

    def resume(self, step: int | None = None, *, exclude: Collection[str] = ()) -> LoadReport | None:
        """Load the newest step that verifies, or exactly ``step``. ``None`` means that the folder has no checkpoint.

        Later steps, damaged or abandoned, are set aside and never deleted. ``exclude`` is as for ``load``.
        """

        def load_step(number: int) -> LoadReport:
            state = self._model, self._optimizer, self._layout, exclude
            report = load_on(self._ranks, self.folder.step(number), *state, strict=True, need_optimizer=False)
            return dataclasses.replace(report, step=number)

        report = resume_newest(self._ranks, self.folder, self.steps(), step, load_step, self._writable)
        if report and self._optimizer is not None and not report.has_optimizer:
            logger.warning("%s holds weights only, so the optimizer starts afresh.", report.path)
        return report

    def save(
        self,
        step: int,
        *,
        extra: Mapping[str, Any] | None = None,
        per_rank: Mapping[str, Any] | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> SaveReport | None:
        """Save ``step-<step>``, then delete what ``keep`` no longer covers. In the background it returns ``None``."""
        return self.save_items(step, lambda: self._collect(extra, per_rank), details)

    def save_items(
        self, step: int, items: Callable[[], list[Item]], details: Mapping[str, Any] | None = None
    ) -> SaveReport | None:
        """As ``save``, for callers that choose or convert the named state themselves."""
        if not self._writable:
            raise ConfigError("this Checkpointer is closed or read-only, so it cannot save.")
        self.wait()
        started = time.monotonic()
        if not self._background:
            return self._save(step, items, details, started, None, lambda: None)
        try:
            kept = [item if changes_only_in_step(item) else detached(item) for item in items()]
            details = empty_contents(None, None, details, 0).details
            moment, items = StagingRequest(kept), lambda: kept
        except Exception as error:  # The other ranks learn of it in the audit, and all raise together.
            moment, items = None, _raising(error)
        self._pending = BackgroundSave(lambda copied: self._save(step, items, details, started, moment, copied))
        if not as_optimizers(self._optimizer):  # Without an optimizer, nothing says when the weights change.
            self.wait_for_snapshot()
        return None

    def wait_for_snapshot(self) -> None:
        """Block until a background save no longer reads the live tensors. It is not collective."""
        if self._pending:
            self._pending.wait_for_snapshot()

    def wait(self) -> SaveReport | None:
        """Block until a background save is committed, and raise its error if it failed."""
        if self._pending:
            self._pending.finish()  # If this is interrupted, the save still runs and must not be forgotten.
        pending, self._pending = self._pending, None
        return pending.result() if pending else None

    def raise_if_failed(self) -> None:
        """Raise a background save's error at the same step on all ranks, without waiting for one that still runs."""
        if self._pending and self._ranks.highest(self._pending.failed):
            self.wait()

    def close(self) -> None:
        """Wait for the last save and give up the folder."""
        self._writable = False
        if self._pending:
            self._pending.finish()
        self._snapshot = Snapshot()
        with self._resources:
            self.wait()

    def _set_up(self, folder: PathLike, keep: int) -> Retention:
        if self._background:
            self._resources.enter_context(steps_waiting_for_snapshots())
        return Retention(RunFolder(open_store(folder)), keep)

    def _collect(self, extra: Mapping[str, Any] | None, per_rank: Mapping[str, Any] | None) -> list[Item]:
        return collect(self._model, self._optimizer, extra, per_rank, self._ranks.rank)

    def _save(
        self,
        step: int,
        items: Callable[[], list[Item]],
        details: Mapping[str, Any] | None,
        started: float,
        moment: StagingRequest | None,
        copied: Callable[[], None],
    ) -> SaveReport:
        ranks = self._saving_ranks
        ranks.agree(lambda: step, self._keeper.before_save)
        store = self.folder.step(step)
        with moment.side_stream() if moment else contextlib.nullcontext():
            pieces = self._saver.stage(store, items, self._layout)
            if moment:
                pieces = ranks.each(lambda: self._snapshot.take(pieces, moment))
        copied()
        contents = ranks.each(
            lambda: empty_contents(self._layout, self._degrees, {"step": step, **(details or {})}, ranks.size)
        )
        report = self._saver.write(store, pieces, contents, started, self._link_frozen)
        logger.info("%s", report)
        # As one collective, or a rank whose callback fails would leave the others waiting.
        ranks.agree(lambda: self._announce(step, report), lambda _: self._keeper.after_commit(step))
        return report

    def _announce(self, step: int, report: SaveReport) -> None:
        if self._on_saved:
            self._on_saved(step, report)


def _raising(error: Exception) -> Callable[[], list[Item]]:
    def fail() -> list[Item]:
        raise error

    return fail
