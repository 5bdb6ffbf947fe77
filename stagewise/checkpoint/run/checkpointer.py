"""What a training loop needs: ``step-N`` folders, background saves, retention and resume."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any, Self, SupportsFloat

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.load.loader import LoadReport, load
from stagewise.checkpoint.run.locked_folder import LockedFolder
from stagewise.checkpoint.run.resume import has_rolled_back, resume_newest
from stagewise.checkpoint.run.retention import KeepBest, Retention
from stagewise.checkpoint.run.step_arguments import checked, merged_metrics
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.save.background import BackgroundSave
from stagewise.checkpoint.save.saver import Saver, SaveReport, empty_contents
from stagewise.checkpoint.save.staging import Stager
from stagewise.checkpoint.save.transformers_record import transformers_details
from stagewise.checkpoint.state.items import Item, Models, as_parts, collect
from stagewise.checkpoint.state.optimizers import Optimizers
from stagewise.checkpoint.state.provenance import provenance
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
        keep: How many of the newest steps to keep; 0 keeps all.
        keep_every: Besides those, keep each step that is a multiple of this.
        keep_best: Besides those, keep the best steps by one of the ``metrics`` of ``save``.
        background: Return from ``save`` once the state is audited and copied to host memory, and write it on a thread.
            The loop may then change anything, in any way. The save's error is raised by the next call.
        read_only: Only resume: lock nothing, and move or delete nothing.
        degrees: Parallel degrees to record, such as ``{"pp": 2, "tp": 4}``.
        link_frozen: Hard-link frozen weights from the step before if they have not changed.
        timeout: How long a rank waits for the others.
        on_saved: Called with the step and its report after each commit, on the thread that saved.
            It may call ``steps``; in the background, it may not save, resume or close.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        model: Models,
        optimizer: Optimizers = None,
        layout: Layout | None = None,
        keep: int = 0,
        keep_every: int = 0,
        keep_best: KeepBest | None = None,
        background: bool = False,
        read_only: bool = False,
        degrees: Mapping[str, int] | None = None,
        link_frozen: bool = True,
        timeout: timedelta = timedelta(minutes=30),
        on_saved: Callable[[int, SaveReport], None] | None = None,
    ) -> None:
        self._model, self._optimizer, self._layout, self._degrees = model, optimizer, layout, degrees
        self._link_frozen, self._on_saved = link_frozen, on_saved
        self._writable = not read_only
        self._process = os.getpid()
        self._stager = Stager() if background else None
        self._pending: BackgroundSave | None = None
        self._callback_thread: int | None = None
        self._rolled_back_to: int | None = None
        self._resources = contextlib.ExitStack()
        # Groups of its own: a background save must never interleave with training's collectives, or with ours.
        self._collectives = self._resources.enter_context(Collectives.on_new_group(timeout))
        self._save_collectives = (
            self._resources.enter_context(Collectives.on_new_group(timeout)) if background else self._collectives
        )
        self._saver = Saver(self._save_collectives)
        try:
            with self._collectives.all_or_none("checking the arguments"):
                self.folder = RunFolder(open_store(folder))
                self._retention = Retention(keep, keep_every, keep_best)
                self._locked_folder = LockedFolder(self.folder, self._retention)
            if self._writable:
                self._resources.callback(self._locked_folder.close)
                self._locked_folder.open(self._collectives)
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
        self._begin("audit")
        self._saver.audit(lambda: self._collect(None, None), self._layout)

    def steps(self) -> list[int]:
        """The steps that hold a checkpoint, oldest first. In ``on_saved`` or a forked child, it is not collective."""
        if self._in_callback() or self._in_child():
            return self.folder.steps()
        self.wait()
        return self._collectives.on_coordinator("listing the steps", self.folder.steps)

    def resume(
        self, step: int | None = None, *, exclude: Collection[str] = (), once: bool = False
    ) -> LoadReport | None:
        """Load the newest step that verifies, or exactly ``step``. ``None`` means that the folder has no checkpoint.

        Later steps, damaged or abandoned, are set aside and never deleted. ``exclude`` is as for ``load``.
        ``once`` is for a ``step`` that stands in a config: if the newest step was saved after such a rollback to
        it, that one is resumed, so a restart does not abandon the progress since.
        """
        self._begin("resume")
        self._rolled_back_to = step if once else None
        if once and step is not None and self._writable and has_rolled_back(self._collectives, self.folder, step):
            step = None

        def load_step(number: int) -> LoadReport:
            report = load(
                self.folder.step(number),
                model=self._model,
                optimizer=self._optimizer,
                layout=self._layout,
                exclude=exclude,
                require_optimizer=False,
                process_group=self._collectives.group,
            )
            return dataclasses.replace(report, step=number)

        report = resume_newest(self._collectives, self.folder, step, load_step, self._writable)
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
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> SaveReport | None:
        """Save ``step-<step>``, then delete the steps that have expired. In the background it returns ``None``.

        ``metrics`` are numbers to record in the step, for ``keep_best`` and for readers. Any rank may give one, and
        the ranks that do must agree. The other arguments are as for ``stagewise.save``.
        """
        return self.save_items(step, lambda: self._collect(extra, per_rank), details, metrics=metrics)

    def save_items(
        self,
        step: int,
        items: Callable[[], list[Item]],
        details: Mapping[str, Any] | None = None,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> SaveReport | None:
        """As ``save``, for callers that choose or convert the named state themselves."""
        if not self._writable:
            raise ConfigError("this Checkpointer is closed or read-only, so it cannot save.")
        self._begin("save")
        if not self._stager:
            return self._prepare(step, items, details, metrics)()
        pending = BackgroundSave()
        try:
            pending.start(self._prepare(step, items, details, metrics))
        except Exception as error:
            pending.fail(error)
        self._pending = pending
        return None

    def wait_for_snapshot(self) -> None:
        """Return at once: when ``save`` has returned, it no longer reads the live tensors."""

    def wait(self) -> SaveReport | None:
        """Block until a background save is committed, and raise its error if it failed."""
        if self._in_callback() or self._in_child():  # The save is committed, or is the parent's.
            return None
        if self._pending:
            self._pending.finish()  # If this is interrupted, the save still runs and must not be forgotten.
        pending, self._pending = self._pending, None
        return pending.result() if pending else None

    def raise_if_failed(self) -> None:
        """Raise a background save's error at the same step on all ranks, without waiting for one that still runs."""
        if self._in_callback() or self._in_child():
            return
        if self._pending and self._collectives.max(self._pending.failed):
            self.wait()

    def close(self) -> None:
        """Wait for the last save and unlock the folder. In a forked child it does nothing."""
        if self._in_child():
            return
        self._refuse_on_saving_thread("close")
        self._writable = False
        if self._pending:
            self._pending.finish()
        if self._stager:
            self._stager.close()
        with self._resources:
            self.wait()

    def _collect(self, extra: Mapping[str, Any] | None, per_rank: Mapping[str, Any] | None) -> list[Item]:
        return collect(self._model, self._optimizer, extra, per_rank, self._collectives.rank)

    def _prepare(
        self,
        step: int,
        items: Callable[[], list[Item]],
        details: Mapping[str, Any] | None,
        metrics: Mapping[str, SupportsFloat] | None,
    ) -> Callable[[], SaveReport]:
        """Do all that reads live state, and return the rest of the save."""
        collectives, started = self._save_collectives, time.monotonic()
        with collectives.all_or_none("checking the arguments"):
            own = checked(step, metrics)
            contents = empty_contents(self._layout, self._degrees, {"step": step, **(details or {})})
        given = collectives.gather(own)
        with collectives.coordinator_decides("checking the arguments"):
            if collectives.is_coordinator:
                contents.metrics = merged_metrics(given)
                contents.details = {**transformers_details(self._model), **contents.details}
                run = {"retention": self._retention.to_json(), "rolled_back_to": self._rolled_back_to}
                contents.provenance = provenance(as_parts(self._model)) | run
                self._locked_folder.check_metrics(step, contents.metrics)
        store = self.folder.step(step)
        state = self._saver.prepare(store, items, self._layout, self._stager)

        def write() -> SaveReport:
            with collectives.coordinator_decides("confirming the lock"):
                self._locked_folder.before_write()
            report = self._saver.write(store, state, contents, started, self._link_frozen)
            logger.info("%s", report)
            with collectives.all_or_none("on_saved"):
                self._announce(step, report)
            with collectives.coordinator_decides("retention"):
                self._locked_folder.after_commit(step)
            return report

        return write

    def _announce(self, step: int, report: SaveReport) -> None:
        if self._on_saved:
            self._callback_thread = threading.get_ident()
            try:
                self._on_saved(step, report)
            finally:
                self._callback_thread = None

    def _begin(self, call: str) -> None:
        """Wait for the last save, unless that would never end."""
        if self._in_child():
            raise ConfigError(
                f"{call}() was called in a forked child of the process that made this Checkpointer. "
                "Call it in the parent, or give the child a Checkpointer and a folder of its own."
            )
        self._refuse_on_saving_thread(call)
        self.wait()

    def _refuse_on_saving_thread(self, call: str) -> None:
        if self._stager and self._in_callback():
            raise ConfigError(
                f"on_saved called {call}(), which would wait for the background save that runs on_saved. "
                "Set a flag there, and make the call from the training loop."
            )

    def _in_callback(self) -> bool:
        return self._callback_thread == threading.get_ident()

    def _in_child(self) -> bool:
        return os.getpid() != self._process
