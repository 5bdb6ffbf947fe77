"""What a training loop needs: ``step-N`` folders, background saves, snapshots, retention and resume."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, Self, SupportsFloat

import torch.distributed as dist

from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.load.loader import LoadReport, load
from stagewise.checkpoint.run.divergence import DivergenceGuard
from stagewise.checkpoint.run.gloo_groups import gloo_group
from stagewise.checkpoint.run.local_tier.lineage import write_lineage
from stagewise.checkpoint.run.local_tier.snapshots import Snapshots
from stagewise.checkpoint.run.local_tier.tier import local_run_folder
from stagewise.checkpoint.run.locked_folder import LockedFolder
from stagewise.checkpoint.run.resume import Resumption
from stagewise.checkpoint.run.retention import KeepBest, Retention
from stagewise.checkpoint.run.step_arguments import checked, merged_metrics
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.save.background import BackgroundSave
from stagewise.checkpoint.save.saver import AuditedState, Saver, SaveReport, empty_contents
from stagewise.checkpoint.save.staging import Stager
from stagewise.checkpoint.save.transformers_record import transformers_details
from stagewise.checkpoint.state.items import Item, Models, as_parts, collect, layout_of
from stagewise.checkpoint.state.optimizers import Optimizers
from stagewise.checkpoint.state.provenance import provenance
from stagewise.checkpoint.state.shards import local_shards
from stagewise.checkpoint.storage import PathLike, open_store
from stagewise.errors import ConfigError, NonFiniteError
from stagewise.pipeline.layout import Layout

logger = logging.getLogger("stagewise")


class _Request(NamedTuple):
    step: int
    items: Callable[[], list[Item]]
    details: Mapping[str, Any] | None
    metrics: Mapping[str, SupportsFloat] | None


class Checkpointer:
    """Owns one run's folder. Every rank makes the same calls in the same order, and an error is raised on all.

    Args:
        folder: A folder or an fsspec URL that all ranks share. No other job may save to it meanwhile.
        model: This rank's module, its list of stages, or a ``Pipeline``, which brings its own layout.
        optimizer: One optimizer or a list.
        layout: From ``plan_stages``. With it, each save is also checked against the unsplit model.
        local_folder: A folder on each node's own disk, or in ``/dev/shm``, for ``snapshot``. ``save`` writes there too.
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
        local_folder: PathLike | None = None,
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
        self._model, self._optimizer, self._degrees = model, optimizer, degrees
        self._link_frozen, self._on_saved = link_frozen, on_saved
        self._writable, self._background = not read_only, background
        self._process = os.getpid()
        self._stager, self._spare_stager = Stager(), Stager()
        self._pending: BackgroundSave[SaveReport] | None = None
        self._snapshots: Snapshots | None = None
        self._callback_thread: int | None = None
        self._rolled_back_to: int | None = None
        self._has_saved = False
        with contextlib.ExitStack() as resources:
            # Not training's group: a background save must never interleave with its collectives.
            group = resources.enter_context(gloo_group(timeout, own_collectives=True))
            self._collectives = self._auditing = group.collectives
            self._channel = group.new_channel()
            with self._collectives.all_or_none("checking the arguments"):
                self._layout = layout_of(model, layout)
                self.folder = RunFolder(open_store(folder))
                self._retention = Retention(keep, keep_every, keep_best)
                self._locked_folder = LockedFolder(self.folder, self._retention)
                local = None if local_folder is None else local_run_folder(local_folder, self.folder.store)
            if self._collectives.max(local is None) and self._collectives.max(local is not None):
                raise ConfigError("only some ranks were given a local_folder. Give one on every rank, or on none.")
            if self._writable:
                resources.callback(self._locked_folder.close)
                self._locked_folder.open(self._collectives)
            if self._writable and local:
                # A second group, so that snapshots go on while a slow shared store takes its save.
                self._auditing = resources.enter_context(gloo_group(timeout, own_collectives=True)).collectives
                self._snapshots = Snapshots(local, self.folder, self._locked_folder, self._auditing)
                resources.callback(self._snapshots.close)
            self._saver = Saver(self._auditing, self._collectives)
            self._divergence = DivergenceGuard(self._auditing)
            self._resources = resources.pop_all()

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The gloo group that it saves over, or ``None`` in one process. After ``wait``, others may use it too."""
        return self._collectives.group

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows that a background save has failed. It is not collective, and does not wait."""
        return any(pending.failed for pending in self._in_background())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.suppress(*([Exception] if error else [])):  # A failed save is logged; the first error wins.
            self.close()

    def audit(self) -> None:
        """Check ownership and completeness now, so that a wrong split costs seconds and not the first interval."""
        self._begin("audit")
        self._saver.audit(self._saver.collect(lambda: self._collect(None, None)), self._layout)

    def require_finite(self) -> None:
        """Raise ``NonFiniteError`` on all ranks if the weights have diverged, as ``save`` and ``snapshot`` would.

        It reads each weight once, on its device. Call it between saves, such as at each log, to stop sooner.
        After the first call, it waits for no background save unless it raises.
        """
        self._refuse_to_wait("require_finite")
        weights = partial(collect, self._model, None, None, None, self._collectives.rank)
        needs_agreement = True
        with contextlib.suppress(Exception):  # It comes again below, where all ranks get it.
            needs_agreement = self._divergence.needs_agreement(local_shards(weights()))
        if self._channel.max(needs_agreement):
            self.wait()
            self._divergence.check(self._saver.collect(weights), "by now")

    def steps(self) -> list[int]:
        """The steps that hold a checkpoint, oldest first. In ``on_saved`` or a forked child, it is not collective."""
        if self._in_callback() or self._in_child():
            return self.folder.steps()
        self.wait()
        return self._collectives.on_coordinator("listing the steps", self.folder.steps)

    def resume(
        self, step: int | None = None, *, exclude: Collection[str] = (), once: bool = False
    ) -> LoadReport | None:
        """Load the newest step that verifies, from either tier, or exactly ``step``. ``None`` if there is none.

        Later steps, damaged or abandoned, are set aside and never deleted. ``exclude`` is as for ``load``.
        ``once`` is for a ``step`` that stands in a config: if the newest step was saved after such a rollback to
        it, that one is resumed, so a restart does not abandon the progress since.
        """
        self._begin("resume")
        self._rolled_back_to = step if once else None
        load_step = partial(
            load,
            model=self._model,
            optimizer=self._optimizer,
            layout=self._layout,
            exclude=exclude,
            require_optimizer=False,
            process_group=self._auditing.group,
        )
        report = Resumption(self._auditing, self.folder, self._snapshots, load_step, self._writable).resume(step, once)
        if report and self._optimizer is not None and not report.has_optimizer:
            logger.warning("%s holds weights only, so the optimizer starts afresh.", report.path)
        if report and report.tier == "local" and report.provenance.get("for_shared") and not exclude:
            self._finish_shared_save(report)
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

        Weights that have diverged raise ``NonFiniteError`` at once, in the background too, and nothing is written.
        """
        return self._save(_Request(step, lambda: self._collect(extra, per_rank), details, metrics), local=True)

    def save_items(
        self,
        step: int,
        items: Callable[[], list[Item]],
        details: Mapping[str, Any] | None = None,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> SaveReport | None:
        """As ``save``, for callers that choose or convert the named state themselves. It takes no snapshot."""
        return self._save(_Request(step, items, details, metrics), local=False)

    def snapshot(
        self,
        step: int,
        *,
        extra: Mapping[str, Any] | None = None,
        per_rank: Mapping[str, Any] | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        """Save to the nodes' ``local_folder`` only. It waits for the last snapshot, but not for a shared save.

        A local disk that is full or missing only warns. The arguments are as for ``save``.
        """
        self._require_writable()
        if not self._snapshots:
            raise ConfigError("snapshot() needs a folder on each node's own disk. Pass local_folder to Checkpointer.")
        self._refuse_to_wait("snapshot")
        self.raise_if_failed()
        self._snapshots.wait()
        started, request = time.monotonic(), _Request(step, lambda: self._collect(extra, per_rank), details, None)
        contents = self._describe(request, for_shared=False)
        held = self._saver.collect(request.items)
        self._divergence.check(held, f"at step {step}")
        state = self._saver.prepare(self.folder.step(step), held, self._layout)
        self._snapshots.before_step(step, self._rolled_back_to)
        is_read = self._pending and self._pending.is_running
        state = self._staged(self._snapshots.tier.with_replicas(state), self._spare_stager if is_read else self._stager)
        self._snapshots.take(step, state, contents, started, self._background)

    def wait_for_snapshot(self) -> None:
        """Return at once: when ``save`` or ``snapshot`` has returned, it no longer reads the live tensors."""

    def wait(self) -> SaveReport | None:
        """Block until what is saved in the background is committed, and raise its error if it failed."""
        if self._in_callback() or self._in_child():  # The save is committed, or is the parent's.
            return None
        for running in self._in_background():
            running.finish()  # If this is interrupted, the save still runs and must not be forgotten.
        pending, self._pending = self._pending, None
        if self._snapshots:
            self._snapshots.wait()
        return pending.result() if pending else None

    def raise_if_failed(self) -> None:
        """Raise a background save's error at the same step on all ranks, without waiting for one that still runs."""
        if self._in_callback() or self._in_child():
            return
        if self._in_background() and self._channel.max(self.has_failed):
            self.wait()

    def close(self) -> None:
        """Wait for the last save and unlock the folder. In a forked child it does nothing."""
        if self._in_child():
            return
        self._refuse_to_wait("close")
        self._writable = False
        for running in self._in_background():
            running.finish()
        self._stager.close()
        self._spare_stager.close()
        with self._resources:
            self.wait()

    def _collect(self, extra: Mapping[str, Any] | None, per_rank: Mapping[str, Any] | None) -> list[Item]:
        return collect(self._model, self._optimizer, extra, per_rank, self._collectives.rank)

    def _in_background(self) -> list[BackgroundSave[Any]]:
        return [pending for pending in (self._pending, self._snapshots and self._snapshots.pending) if pending]

    def _save(self, request: _Request, local: bool, is_snapshot: bool = False) -> SaveReport | None:
        self._require_writable()
        self._begin("save")
        if not self._background:
            return self._prepare(request, local, is_snapshot)()
        try:
            self._pending = BackgroundSave(self._prepare(request, local, is_snapshot))
        except NonFiniteError:
            raise
        except Exception as error:
            self._pending = BackgroundSave(error)
        return None

    def _finish_shared_save(self, report: LoadReport) -> None:
        """The snapshot came from ``save``, but the job may have died before the shared folder had that step."""
        step = report.step or 0
        if step not in self.steps():
            items = partial(self._collect, report.extra, report.per_rank)
            self._save(_Request(step, items, report.details, report.metrics), local=False, is_snapshot=True)

    def _describe(self, request: _Request, for_shared: bool) -> Contents:
        """Check the arguments, and return what the step records. Only the coordinator's is complete."""
        collectives = self._auditing
        with collectives.all_or_none("checking the arguments"):
            own = checked(request.step, request.metrics)
            contents = empty_contents(self._layout, self._degrees, {"step": request.step, **(request.details or {})})
        given = collectives.gather(own)
        with collectives.coordinator_decides("checking the arguments"):
            if collectives.is_coordinator:
                contents.metrics = merged_metrics(given)
                contents.details = {**transformers_details(as_parts(self._model)), **contents.details}
                run = {"retention": self._retention.to_json(), "rolled_back_to": self._rolled_back_to}
                contents.provenance = provenance(as_parts(self._model)) | run
                if for_shared:
                    self._locked_folder.check_metrics(request.step, contents.metrics)
        return contents

    def _staged(self, state: AuditedState, stager: Stager) -> AuditedState:
        return self._saver.stage(state, stager) if self._background else state

    def _prepare(self, request: _Request, local: bool, is_snapshot: bool) -> Callable[[], SaveReport]:
        """Do all that reads live state, and return the rest of the save. ``is_snapshot``: the nodes have this step."""
        collectives, snapshots, step, started = self._collectives, self._snapshots, request.step, time.monotonic()
        contents = self._describe(request, for_shared=True)
        store = self.folder.step(step)
        store.uncached = self._background
        held = self._saver.collect(request.items)
        self._divergence.check(held, f"at step {step}")
        state = self._saver.prepare(store, held, self._layout)
        if snapshots and not is_snapshot:
            snapshots.before_step(step, self._rolled_back_to)
        state = self._staged(snapshots.tier.with_replicas(state) if snapshots else state, self._stager)
        if snapshots and local:
            marked = dataclasses.replace(contents, provenance={**contents.provenance, "for_shared": True})
            snapshots.take(step, state, marked, started, self._background)

        def write() -> SaveReport:
            with collectives.coordinator_decides("confirming the lock"):
                self._locked_folder.before_write()
                if collectives.is_coordinator and not snapshots and not self._has_saved:
                    write_lineage(self.folder.store, None)  # An earlier launch's snapshots are now of another future.
            self._has_saved = True
            report = self._saver.write(store, state, contents, started, self._link_frozen)
            logger.info("%s", report)
            if snapshots:
                snapshots.shared_committed(step)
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
        self._refuse_to_wait(call)
        self.wait()

    def _require_writable(self) -> None:
        if not self._writable:
            raise ConfigError("this Checkpointer is closed or read-only, so it cannot save.")

    def _refuse_to_wait(self, call: str) -> None:
        """Where waiting for the last save would never end."""
        if self._in_child():
            raise ConfigError(
                f"{call}() was called in a forked child of the process that made this Checkpointer. "
                "Call it in the parent, or give the child a Checkpointer and a folder of its own."
            )
        if self._background and self._in_callback():
            raise ConfigError(
                f"on_saved called {call}(), which would wait for the background save that runs on_saved. "
                "Set a flag there, and make the call from the training loop."
            )

    def _in_callback(self) -> bool:
        return self._callback_thread == threading.get_ident()

    def _in_child(self) -> bool:
        return os.getpid() != self._process
