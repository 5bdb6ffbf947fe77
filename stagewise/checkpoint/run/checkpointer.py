"""What a training loop needs: ``step-N`` folders, background saves, snapshots, retention and resume."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Self, SupportsFloat

import torch.distributed as dist

from stagewise.checkpoint.load.loader import LoadReport
from stagewise.checkpoint.run.divergence import DivergenceGuard
from stagewise.checkpoint.run.gloo_groups import gloo_group
from stagewise.checkpoint.run.live_state import Captured, LiveState
from stagewise.checkpoint.run.local_tier.disk import LocalDisk
from stagewise.checkpoint.run.local_tier.tier import LocalTier
from stagewise.checkpoint.run.locked_folder import LockedFolder
from stagewise.checkpoint.run.resume import Resumption, start_without_resume
from stagewise.checkpoint.run.retention import KeepBest, Retention
from stagewise.checkpoint.run.step_folders import RunFolder, address_of
from stagewise.checkpoint.run.step_order import StepOrder
from stagewise.checkpoint.run.tiers import SaveOptions, Tiers
from stagewise.checkpoint.save.saver import SaveReport
from stagewise.checkpoint.state.items import Item, Models, as_parts, layout_of
from stagewise.checkpoint.state.optimizers import Optimizers
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import ConfigError
from stagewise.pipeline.layout import Layout


class Checkpointer:
    """Owns one run's folder. Every rank makes the same calls in the same order, and an error is raised on all.

    Args:
        folder: A folder or an fsspec URL that all ranks share. No other job may save to it meanwhile.
        model: This rank's module, its list of stages, or a ``Pipeline``, which brings its own layout.
        optimizer: One optimizer or a list.
        layout: From ``plan_stages``. With it, each save is also checked against the unsplit model.
        local_folder: A folder on each node's own disk, or in ``/dev/shm``, for ``snapshot``. ``save`` writes there too.
        keep: How many of the newest steps to keep; 0 keeps all.
        keep_every: Besides those, keep each step that is a multiple of this. Later launches keep them too.
        keep_best: Besides those, keep the best steps by one of the ``metrics`` of ``save``. So do later launches.
        background: Return from ``save`` once the state is audited and copied to host memory, and write it on a thread.
            The loop may then change anything, in any way. The save's error is raised by the next call.
        read_only: Only resume, from either tier: lock nothing, and move or delete nothing.
        degrees: Parallel degrees to record, such as ``{"pp": 2, "tp": 4}``.
        link_frozen: Hard-link frozen weights from the step or the snapshot before, if they have not changed.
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
        self._on_saved, self._writable, self._background = on_saved, not read_only, background
        self._process = os.getpid()
        self._callback_thread: int | None = None
        with contextlib.ExitStack() as resources:
            # Not training's group: a background save must never interleave with its collectives.
            group = resources.enter_context(gloo_group(timeout, own_collectives=True))
            self._collectives = auditing = group.collectives
            self._channel = group.new_channel()
            with self._collectives.all_or_none("checking the arguments"):
                layout, parts = layout_of(model, layout), as_parts(model)
                self.folder = RunFolder(open_store(folder))
                lock = LockedFolder(self.folder, Retention(keep, keep_every, keep_best))
                disk = None if local_folder is None else LocalDisk(local_folder, address_of(self.folder.store))
            if self._collectives.max(disk is None) and self._collectives.max(disk is not None):
                raise ConfigError("only some ranks were given a local_folder. Give one on every rank, or on none.")
            if self._writable:
                resources.callback(lock.close)
                lock.open(self._collectives)
            if self._writable and disk:
                # A second group, so that snapshots go on while a slow shared store takes its save.
                auditing = resources.enter_context(gloo_group(timeout, own_collectives=True)).collectives
            self._live = LiveState(auditing, model, optimizer, layout, degrees)
            self._divergence = DivergenceGuard(auditing, self._live.items)
            self._order = StepOrder(self.folder, parts)
            local = LocalTier(disk, auditing, link_frozen) if disk else None
            options = SaveOptions(layout, background, link_frozen, self._announce)
            self._tiers = Tiers(auditing, self._collectives, lock, local, self._order, options)
            resources.callback(self._tiers.close)
            self._resources = resources.pop_all()

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The gloo group that it saves over, or ``None`` in one process. After ``wait``, others may use it too."""
        return self._collectives.group

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows that a background save has failed. It is not collective, and does not wait."""
        return any(pending.failed for pending in self._tiers.in_background)

    @property
    def newest_snapshot(self) -> int | None:
        """After ``wait``, the step of the last snapshot that this launch took or resumed."""
        snapshots = self._tiers.snapshots
        return snapshots.newest.name.step if snapshots and snapshots.newest else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.suppress(*([Exception] if error else [])):  # A failed save is logged; the first error wins.
            self.close()

    def audit(self) -> None:
        """Check ownership and completeness now, so that a wrong split costs seconds and not the first interval."""
        self._begin("audit")
        self._tiers.saver.audit(self._live.items, self._live.layout)

    def require_finite(self) -> None:
        """Raise ``NonFiniteError`` on all ranks if the weights have diverged, as ``save`` and ``snapshot`` would.

        It reads each weight once, on its device. Call it between saves, such as at each log, to stop sooner.
        After the first call, it waits for no background save unless it raises.
        """
        self._refuse_to_wait("require_finite")
        if self._channel.max(not self._divergence.looks_sound()):
            self._tiers.finish()
            self._divergence.check_live()

    def steps(self) -> list[int]:
        """The steps that hold a checkpoint, oldest first. In ``on_saved`` or a forked child, it is not collective."""
        if self._in_callback() or self._in_child():
            return self.folder.steps()
        self.wait()
        return self._collectives.on_coordinator("listing the steps", self.folder.steps)

    def resume(
        self,
        step: int | None = None,
        *,
        exclude: Collection[str] = (),
        once: bool = False,
        require_optimizer: bool = True,
    ) -> LoadReport | None:
        """Load the newest step that verifies, from either tier, or exactly ``step``. ``None`` if there is none.

        Later steps, damaged, diverged or abandoned, are set aside and never deleted. ``exclude`` is as for ``load``.
        ``once`` is for a ``step`` that stands in a config: if the newest step was saved after such a rollback to
        it, that one is resumed, so a restart does not abandon the progress since.

        A step of weights alone, other than step 0, is refused if there is an optimizer to restore. With
        ``require_optimizer=False`` it is resumed, and the optimizer starts afresh.
        """
        self._begin("resume")
        return Resumption(self._tiers, partial(self._load, exclude, require_optimizer), self._writable).resume(
            step, once
        )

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

        Weights that have diverged raise ``NonFiniteError``. A step before the run's newest, and any step in a folder
        whose run was not resumed, raise ``ConfigError``. Both come at once, in the background too, and write nothing.
        """
        self._begin_save()
        captured = self._live.capture(step, partial(self._live.items, extra, per_rank), details, metrics)
        return self._tiers.save(self._admitted(captured), with_snapshot=True)

    def save_items(
        self,
        step: int,
        items: Callable[[], list[Item]],
        details: Mapping[str, Any] | None = None,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> SaveReport | None:
        """As ``save``, for callers that choose or convert the named state themselves. It takes no snapshot."""
        self._begin_save()
        return self._tiers.save(self._admitted(self._live.capture(step, items, details, metrics)), with_snapshot=False)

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
        if not (snapshots := self._tiers.snapshots):
            raise ConfigError("snapshot() needs a folder on each node's own disk. Pass local_folder to Checkpointer.")
        self._refuse_to_wait("snapshot")
        self.raise_if_failed()
        snapshots.wait()
        captured = self._live.capture(step, partial(self._live.items, extra, per_rank), details, None)
        self._tiers.snapshot(snapshots, self._admitted(captured))

    def wait(self) -> SaveReport | None:
        """Block until what is saved in the background is committed, and raise its error if it failed."""
        if self._in_callback() or self._in_child():  # The save is committed, or is the parent's.
            return None
        return self._tiers.wait()

    def raise_if_failed(self) -> None:
        """Raise a background save's error at the same step on all ranks, without waiting for one that still runs."""
        if self._in_callback() or self._in_child():
            return
        if self._tiers.in_background and self._channel.max(self.has_failed):
            self.wait()

    def close(self) -> None:
        """Wait for the last save and unlock the folder. In a forked child it does nothing."""
        if self._in_child():
            return
        self._refuse_to_wait("close")
        self._writable = False
        self._tiers.finish()
        with self._resources:
            self.wait()

    def _load(
        self, exclude: Collection[str], require_optimizer: bool, source: Store
    ) -> tuple[LoadReport, frozenset[str]]:
        report = self._live.load(source, exclude, require_optimizer)
        return report, self._divergence.after_load(report.provenance, exclude)

    def _admitted(self, captured: Captured) -> Captured:
        """Refuse state that must not join the run."""
        if self._order.newest is None and (recorded := start_without_resume(self._tiers, self._order)) is not None:
            self._divergence.accepted = recorded
        self._order.require_not_earlier(captured.step)
        non_finite = self._divergence.check(captured.held, f"at step {captured.step}")
        captured.contents.provenance = {**captured.contents.provenance, **non_finite.to_provenance()}
        return captured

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

    def _begin_save(self) -> None:
        self._require_writable()
        self._begin("save")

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
