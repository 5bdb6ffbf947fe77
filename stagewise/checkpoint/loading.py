"""A load, from a committed folder to live state: match names both ways, read and verify, apply."""

import contextlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from stagewise.checkpoint.format.contents import GROUPS_PREFIX, STATE_PREFIX, Contents, Role
from stagewise.checkpoint.ranks import Ranks, calling_dcp
from stagewise.checkpoint.reader import VerifyingReader
from stagewise.checkpoint.restore_model import ModelRestore
from stagewise.checkpoint.restore_optimizer import OptimizerRestore
from stagewise.checkpoint.state import Models, Optimizers, as_optimizers, as_parts
from stagewise.checkpoint.storage import PathLike, Store
from stagewise.checkpoint.stored import StoredCheckpoint
from stagewise.errors import IncompleteCheckpointError
from stagewise.names import natural_key, printable, summarize_names
from stagewise.pipeline.layout import Layout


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
    """Model keys of the checkpoint that no rank has."""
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


class _Match(NamedTuple):
    missing: list[str]
    mismatched: dict[str, str]
    fresh: list[str]
    known: set[str]


def load(
    path: PathLike,
    *,
    model: Models,
    optimizer: Optimizers = None,
    strict: bool = True,
    layout: Layout | None = None,
    exclude: Collection[str] = (),
    process_group: dist.ProcessGroup | None = None,
) -> LoadReport:
    """Load a checkpoint of any layout, in place. Every rank calls it, and an error is raised on all of them.

    Names are matched before anything changes. After ``CorruptCheckpointError`` or ``StorageError``, though,
    the model and optimizer may be half loaded: load another checkpoint before using them.

    Args:
        path: A folder or an fsspec URL, written by Stagewise or by stock DCP.
        model: This rank's module, or its list of stages.
        optimizer: One optimizer or a list. Its state and hyperparameters are restored.
        strict: If false, load what matches and report the rest.
        layout: The present layout. With it, a tied weight that was saved under one name fills all its names.
        exclude: What to leave unread: "model", "optimizer", "extra", "per_rank", or top-level keys of ``extra``.
        process_group: The ranks that take part; by default, all.
    """
    return load_on(Ranks(process_group), path, model, optimizer, layout, exclude, strict=strict, need_optimizer=True)


def load_on(
    ranks: Ranks,
    path: PathLike | Store,
    model: Models,
    optimizer: Optimizers,
    layout: Layout | None,
    exclude: Collection[str],
    *,
    strict: bool,
    need_optimizer: bool,
) -> LoadReport:
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        opened: list[_Restore] = []

        def match() -> _Match:
            stored = stack.enter_context(StoredCheckpoint(path))
            opened.append(
                _Restore(stored, model, optimizer, layout, {exclude} if isinstance(exclude, str) else exclude)
            )
            return opened[0].match(need_optimizer)

        missing, unexpected, fresh = ranks.agree(match, lambda matches: _judge(opened[0].stored, matches, strict))
        restore = opened[0]
        extra, per_rank = ranks.each(lambda: restore.read(ranks))
    ranks.each(restore.apply)
    contents = restore.stored.contents
    return LoadReport(
        path=str(restore.stored.store),
        extra=extra,
        layout=contents.layout,
        missing=missing,
        unexpected=unexpected,
        fresh=fresh,
        has_optimizer=_has_optimizer(contents),
        per_rank=per_rank,
        degrees=contents.degrees,
        details=contents.details,
        format_version=contents.format_version,
        bytes_read=restore.stored.chunks.bytes_read,
        seconds=time.monotonic() - started,
    )


class _Restore:
    """One rank's side of a load."""

    def __init__(
        self,
        stored: StoredCheckpoint,
        model: Models,
        optimizer: Optimizers,
        layout: Layout | None,
        exclude: Collection[str],
    ) -> None:
        self.stored = stored
        self._exclude = exclude
        parts = as_parts(model)
        self._model = ModelRestore(parts, stored.contents, layout)
        optimizers = [] if Role.OPTIMIZER in exclude else as_optimizers(optimizer)
        self._lacks_optimizer = bool(optimizers) and not _has_optimizer(stored.contents)
        unloaded = {*self._model.missing, *self._model.mismatched}
        optimizers = [] if self._lacks_optimizer else optimizers
        self._optimizer = OptimizerRestore(optimizers, parts, stored.contents, self._model.tied, unloaded)
        self._values: dict[str, Any] = {}
        if Role.MODEL in exclude:
            self._model.matches = []

    def match(self, need_optimizer: bool) -> _Match:
        missing = self._model.missing + ([Role.OPTIMIZER.value] if self._lacks_optimizer and need_optimizer else [])
        return _Match(
            missing, self._model.mismatched | self._optimizer.mismatched, self._optimizer.fresh, self._model.known
        )

    def read(self, ranks: Ranks) -> tuple[dict[str, Any], dict[str, Any]]:
        contents = self.stored.contents
        extra = self._read_nested([n for n in contents.names(Role.EXTRA) if n not in self._model.known], Role.EXTRA, 0)
        same_ranks = contents.world_size == ranks.size
        own = [n for n in contents.names(Role.PER_RANK) if same_ranks and contents.path_of(n)[1] == str(ranks.rank)]
        per_rank = self._read_nested(own, Role.PER_RANK, 2)
        self._values = self._model.read_values(self.stored)
        tensors = self._model.tensors() + self._optimizer.read_values(self.stored)
        while tensors:  # Two stages of this rank may each have a tensor for one name.
            targets = dict(tensors)
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            with calling_dcp(1):
                dcp.load(
                    dict(targets), storage_reader=VerifyingReader(self.stored, targets), planner=planner, no_dist=True
                )
            tensors = [(name, tensor) for name, tensor in tensors if targets[name] is not tensor]
        return extra, per_rank

    @torch.no_grad()
    def apply(self) -> None:
        self._model.apply(self._values)
        self._optimizer.apply()

    def _read_nested(self, names: list[str], role: Role, depth: int) -> dict[str, Any]:
        nested: dict[Any, Any] = {}
        for name in names:
            path = self.stored.contents.path_of(name)[depth:]
            if role not in self._exclude and path[0] not in self._exclude:
                level = nested
                for key in path[:-1]:
                    level = level.setdefault(key, {})
                level[path[-1]] = self.stored.read(name)
        return nested


def _has_optimizer(contents: Contents) -> bool:
    return any(name.startswith((STATE_PREFIX, GROUPS_PREFIX)) for name in contents.entries)


def _judge(stored: StoredCheckpoint, matches: list[_Match], strict: bool) -> tuple[list[str], list[str], list[str]]:
    """The missing, unexpected and fresh names over all ranks."""
    missing = {name for match in matches for name in match.missing}
    mismatched = {name: why for match in matches for name, why in match.mismatched.items()}
    unexpected = set(stored.contents.names(Role.MODEL)).difference(*(match.known for match in matches))
    if strict and (missing or mismatched or unexpected):
        raise _misfit_error(stored, missing, mismatched, unexpected)
    fresh = {name for match in matches for name in match.fresh}
    return (
        sorted({*missing, *mismatched}, key=natural_key),
        sorted(unexpected, key=natural_key),
        sorted(fresh, key=natural_key),
    )


def _misfit_error(
    stored: StoredCheckpoint, missing: set[str], mismatched: dict[str, str], unexpected: set[str]
) -> IncompleteCheckpointError:
    if missing == {Role.OPTIMIZER} and not mismatched and not unexpected:
        return IncompleteCheckpointError(
            f"{stored.store} holds weights only, with no optimizer state. Leave out the optimizer, or pass strict=False."
        )
    lines = [f"{stored.store} does not fit this model. Nothing was loaded."]
    if missing:
        lines.append(f"  not in the checkpoint: {summarize_names(missing)}")
    if unexpected:
        lines.append(f"  not in the model: {summarize_names(unexpected)}")
    if mismatched:
        first = min(mismatched, key=natural_key)
        lines.append(f"  different: {summarize_names(mismatched)} ({printable(f'{first}: {mismatched[first]}')})")
    lines.append(
        "If it is another model's checkpoint, use another folder. In the library, strict=False loads what matches."
    )
    return IncompleteCheckpointError("\n".join(lines))
