"""A load, from a committed folder to live state: match names both ways, read and verify, apply."""

import contextlib
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from stagewise.checkpoint.collectives import Collectives, calling_dcp
from stagewise.checkpoint.format.box_read import BoxRead
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.keys import CheckpointKeys
from stagewise.checkpoint.format.state_dict import nest
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.load.exclusion import Exclusion
from stagewise.checkpoint.load.matching import Match, Verdict, judge
from stagewise.checkpoint.load.planner import MatchedTensorsPlanner
from stagewise.checkpoint.load.reader import SelectedTensorsReader
from stagewise.checkpoint.load.renaming import Rename, renamed
from stagewise.checkpoint.load.shared_reads import read_together
from stagewise.checkpoint.state.items import Models, as_parts, layout_of, model_keys
from stagewise.checkpoint.state.optimizers import Optimizers, as_optimizers
from stagewise.checkpoint.state.provenance import note_source
from stagewise.checkpoint.state.restore_model import ModelRestore
from stagewise.checkpoint.state.restore_optimizer import OptimizerRestore
from stagewise.checkpoint.storage import PathLike, Store
from stagewise.names import summarize_names
from stagewise.pipeline.layout import Layout

logger = logging.getLogger("stagewise")


@dataclass(frozen=True)
class LoadReport:
    """What a load found. The lists of names cover all ranks."""

    path: str
    extra: dict[str, Any]
    layout: Layout | None
    """The layout at the time of the save."""
    missing: list[str]
    """Names that were not loaded: the checkpoint lacks them, or has them in another shape."""
    unexpected: list[str]
    """Model keys of the checkpoint that no rank has, and optimizer state that belongs to no parameter."""
    fresh: list[str] = field(default_factory=list)
    """Parameters that no optimizer trained at the time of the save. Their state starts empty."""
    has_optimizer: bool = False
    per_rank: dict[str, Any] = field(default_factory=dict)
    """This rank's own state, if there are as many ranks as at the save."""
    degrees: Mapping[str, int] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    format_version: int | None = None
    """``None`` for a checkpoint that Stagewise did not write."""
    step: int | None = None
    """The step that ``Checkpointer.resume`` chose."""
    bytes_read: int = 0
    seconds: float = 0.0
    cast: list[str] = field(default_factory=list)
    """Model keys that were saved in another floating-point dtype. Their optimizer state is cast with them."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What ``Checkpointer.save`` was given."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """When and by what the checkpoint was written."""
    tier: str = "shared"
    """``"local"`` if ``Checkpointer.resume`` took a snapshot from the nodes."""


def load(
    path: PathLike | Store,
    *,
    model: Models,
    optimizer: Optimizers = None,
    strict: bool = True,
    layout: Layout | None = None,
    exclude: Collection[str] = (),
    rename: Rename | None = None,
    require_optimizer: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> LoadReport:
    """Load a checkpoint of any layout, in place. Every rank calls it, and an error is raised on all of them.

    Names are matched before anything changes. After ``CorruptCheckpointError`` or ``StorageError``, though,
    the model and optimizer may be half loaded: load another checkpoint before using them.

    Args:
        path: A folder or an fsspec URL, written by Stagewise or by stock DCP.
        model: This rank's module, its list of stages, or a ``Pipeline``, which brings its own layout.
        optimizer: One optimizer or a list. Its state and hyperparameters are restored.
        strict: If false, load what matches and report the rest. It is still an error if no tensor matches.
        layout: The present layout. With it, a tied weight that was saved under one name fills all its names.
        exclude: What to leave unread: "model", "optimizer", "extra", "per_rank", top-level keys of the last two,
            or modules and keys of the model, with their optimizer state. A child called ``model`` is "model.".
            "optimizer.param_groups" loads the optimizer's state, and leaves its hyperparameters as they are.
        rename: Stored prefixes with the model's, such as ``{"backbone.": "encoder."}``, or a function from a stored
            key of the model to the new one. Optimizer state follows its parameter, and ``exclude`` takes the new names.
        require_optimizer: If false, a checkpoint of weights alone loads and leaves ``optimizer`` as it is.
        process_group: The ranks that take part; by default all, over gloo.
    """
    started = time.monotonic()
    collectives = Collectives(process_group)
    with contextlib.ExitStack() as stack:
        with collectives.all_or_none("matching names"):
            stored = stack.enter_context(StoredCheckpoint(path))
            restore = _Restore(stored, model, optimizer, layout, Exclusion(exclude), rename)
            match = restore.match(require_optimizer)
        verdict, shares_reads = _decide_together(collectives, restore.stored_keys, match, strict)
        deferred: list[BoxRead] | None = [] if shares_reads else None
        with collectives.all_or_none("reading"):
            extra, per_rank = restore.read(collectives, deferred)
        if deferred is not None:
            with torch.no_grad():
                read_together(collectives, stored.chunks, deferred)
    with collectives.all_or_none("applying the state"):
        restore.apply()
    if verdict.fresh and collectives.is_coordinator:
        logger.warning(
            "%s has no optimizer state for %s: it starts afresh.", stored.store, summarize_names(verdict.fresh)
        )
    return LoadReport(
        path=str(stored.store),
        extra=extra,
        layout=stored.contents.layout,
        has_optimizer=restore.stored_keys.has_optimizer,
        per_rank=per_rank,
        degrees=stored.contents.degrees,
        details=stored.contents.details,
        metrics=stored.contents.metrics,
        provenance=stored.contents.provenance,
        format_version=stored.contents.format_version,
        bytes_read=stored.chunks.bytes_read,
        seconds=time.monotonic() - started,
        **verdict._asdict(),
    )


def _decide_together(
    collectives: Collectives, stored_keys: CheckpointKeys, match: Match, strict: bool
) -> tuple[Verdict, bool]:
    """The coordinator's verdict on all ranks' matches, and whether the ranks share their reads out."""
    matches = collectives.gather(match)
    decision: Any = None
    with collectives.coordinator_decides("matching names"):
        if collectives.is_coordinator:
            shares_reads = collectives.size > 1 and any(each.is_remote for each in matches)
            decision = judge(stored_keys, matches, strict), shares_reads
    return collectives.broadcast(decision)


class _Restore:
    """One rank's side of a load."""

    def __init__(
        self,
        stored: StoredCheckpoint,
        model: Models,
        optimizer: Optimizers,
        layout: Layout | None,
        exclude: Exclusion,
        rename: Rename | None,
    ) -> None:
        layout = layout_of(model, layout)
        self._exclude = exclude
        parts = as_parts(model)
        keys = model_keys(parts)
        new_names = None
        if rename is not None:
            stored.contents, new_names = renamed(stored.contents, rename)
        self._parts, self._is_renamed = parts, rename is not None
        self._step: int | None = None
        self._values = {key.name: key.value for key in keys}
        self.stored_keys = CheckpointKeys(stored, self._values.keys(), new_names)
        excluded = {key.name for key in keys if exclude.covers(key.name)}
        self._model = ModelRestore(parts, [key for key in keys if key.name not in excluded], self.stored_keys, layout)
        self._optimizers = [] if Role.OPTIMIZER in exclude.roles else as_optimizers(optimizer)
        unloaded = {*excluded, *self._model.missing, *self._model.mismatched}
        restored = self._optimizers if self.stored_keys.has_optimizer else []
        self._optimizer = OptimizerRestore(
            restored, parts, self.stored_keys, self._model.tied, unloaded, exclude.param_groups
        )
        self._extra = self._wanted(self.stored_keys.extra, Role.EXTRA, 0)
        self._per_rank = self._wanted(stored.contents.names(Role.PER_RANK), Role.PER_RANK, 2)

    def match(self, require_optimizer: bool) -> Match:
        model, optimizer = self._model, self._optimizer
        lacks_optimizer = require_optimizer and self._optimizers and not self.stored_keys.has_optimizer
        stored_keys, exclude = self.stored_keys, self._exclude
        excluded = {name for name in stored_keys.model if exclude.covers(name.removeprefix(stored_keys.prefix))}
        return Match(
            save_id=self.stored_keys.stored.contents.save_id,
            is_remote=self.stored_keys.stored.store.is_remote,
            missing=model.missing + ([Role.OPTIMIZER.value] if lacks_optimizer else []),
            mismatched=model.mismatched | optimizer.mismatched,
            fresh=optimizer.fresh,
            groups=optimizer.match_groups(),
            cast=[] if Role.MODEL in exclude.roles else model.cast,
            known=model.known | optimizer.known | excluded,
            loads_optimizer=bool(self._optimizers),
            unused_exclusions=exclude.unused,
            matched=None if Role.MODEL in exclude.roles and not self._optimizers else model.matched,
            missing_shapes={} if self._is_renamed else {name: _shape(self._values[name]) for name in model.missing},
        )

    def read(self, collectives: Collectives, deferred: list[BoxRead] | None) -> tuple[dict[str, Any], dict[str, Any]]:
        stored = self.stored_keys.stored
        self._step = stored.step()
        per_rank = self._per_rank if stored.contents.world_size == collectives.size else []
        own = [name for name in per_rank if stored.contents.path_of(name)[1] == str(collectives.rank)]
        values = self.stored_keys.read_nested(self._extra, 0), self.stored_keys.read_nested(own, 2)
        tensors = ([] if Role.MODEL in self._exclude.roles else self._model.tensors()) + self._optimizer.read_values()
        by_name = dict(tensors)
        planner = MatchedTensorsPlanner([(name, tensor) for name, tensor in tensors if by_name[name] is not tensor])
        with calling_dcp(None):  # Each rank reads by itself, so no plan is sent.
            dcp.load(
                nest(by_name),
                storage_reader=SelectedTensorsReader(stored, by_name, deferred),
                planner=planner,
                no_dist=True,
            )
        return self._exclude.uncovered(values[0]), self._exclude.uncovered(values[1])

    @torch.no_grad()
    def apply(self) -> None:
        if Role.MODEL not in self._exclude.roles:
            self._model.apply()
            note_source(self._parts, str(self.stored_keys.stored.store), self._step)
        self._optimizer.apply()

    def _wanted(self, names: list[str], role: Role, depth: int) -> list[str]:
        path_of = self.stored_keys.stored.contents.path_of
        wanted = [name for name in names if not self._exclude.covers(str(path_of(name)[depth]))]
        return [] if role in self._exclude.roles else wanted


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else ()
