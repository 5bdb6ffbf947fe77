"""A save, from named state to a committed folder: collect, audit, stage, write, commit."""

import io
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.planner import WriteItem

from stagewise.checkpoint.audit.auditor import Auditor, check_agreement
from stagewise.checkpoint.audit.finiteness import NonFinite, find_on_all_ranks, recorded_non_finite
from stagewise.checkpoint.audit.rescue import refuse_with_rescue
from stagewise.checkpoint.audit.write_plan import Assignment, WritePlan
from stagewise.checkpoint.collectives import Collectives, calling_dcp
from stagewise.checkpoint.format import values
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.state_dict import nest
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.save.descriptions import AuditDescription, as_json_data
from stagewise.checkpoint.save.frozen_weights import FrozenApart, FrozenFile
from stagewise.checkpoint.save.planner import AssignedShardsPlanner, write_items
from stagewise.checkpoint.save.staging import Stager
from stagewise.checkpoint.save.transformers_record import trained_beside_adapter, transformers_details
from stagewise.checkpoint.save.writer import AtomicStorageWriter
from stagewise.checkpoint.state.items import Item, Models, as_parts, collect, layout_of
from stagewise.checkpoint.state.optimizers import Optimizers
from stagewise.checkpoint.state.provenance import provenance
from stagewise.checkpoint.state.shards import LocalShard, local_shards
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    IncompleteCheckpointError,
    KeyCollisionError,
    NonFiniteError,
    StagewiseError,
)
from stagewise.names import format_bytes, summarize_names
from stagewise.pipeline.layout import Layout


@dataclass(frozen=True)
class SaveReport:
    """A committed save."""

    path: str
    tensors: int
    bytes_per_rank: tuple[int, ...]
    seconds: float

    def __str__(self) -> str:
        sizes = self.bytes_per_rank
        spread = f"{format_bytes(min(sizes))} to {format_bytes(max(sizes))}"
        per_rank = ", ".join(map(format_bytes, sizes)) if len(sizes) <= 4 else spread
        what = f"{self.tensors} tensors, {format_bytes(sum(sizes))} (per rank: {per_rank})"
        return f"Saved {self.path}: {what} in {self.seconds:.2f} s"


class AuditedState(NamedTuple):
    """A rank's state, once it has passed the audit."""

    held: list[LocalShard]
    to_write: list[LocalShard]
    """Those that the audit assigned to this rank. Values that could change are serialized by now."""
    assignment: Assignment
    write_items: list[WriteItem]
    plan: WritePlan | None
    """On the coordinator."""
    also_staged: Sequence[LocalShard] = ()
    """Copies that the audit assigned to a replica, and that this rank writes to its node too."""

    @property
    def frozen_names(self) -> set[str]:
        return {info.name for info, _, item in self.to_write if item.frozen and info.dtype}


class Saver:
    """Saves for one group of ranks. It remembers the plan, the index and the frozen weights of its last save.

    Given ``writing``, it writes over that group, and so may audit the next state meanwhile.
    """

    def __init__(self, collectives: Collectives, writing: Collectives | None = None) -> None:
        self._collectives = collectives
        self._writing = writing or collectives
        self._auditor = Auditor(collectives)
        self._frozen: FrozenFile | None = None
        self._encoder = IndexEncoder()
        self._planned: Assignment | None = None
        self._write_items: list[WriteItem] = []

    def collect(self, items: Callable[[], list[Item]]) -> list[LocalShard]:
        """The shards that this rank holds. Nothing is copied."""
        with self._collectives.all_or_none("collecting the state"):
            return local_shards(items())

    def audit(self, items: Callable[[], list[Item]], layout: Layout | None) -> None:
        """Check ownership and completeness, and write nothing."""
        self._auditor.check_names(self.collect(items), layout)

    def prepare(self, store: Store, held: list[LocalShard], layout: Layout | None) -> AuditedState:
        """Audit the state. What the audit refuses is rescued beside ``store``."""
        try:
            assignment = self._auditor.check_names(held, layout)
            check_agreement(self._collectives, held, assignment, self._auditor.plan)
        except (KeyCollisionError, IncompleteCheckpointError) as refusal:
            raise refuse_with_rescue(refusal, self._collectives, store, held) from None
        with self._collectives.all_or_none("serializing values"):
            to_write = [_serialized(held[position]) for position in assignment.write]
        if assignment is not self._planned:
            self._planned, self._write_items = assignment, write_items(to_write)
        return AuditedState(held, to_write, assignment, self._write_items, self._auditor.plan)

    def stage(self, state: AuditedState, stager: Stager) -> AuditedState:
        """The state with nothing left to write that training can change."""
        with self._collectives.all_or_none("staging"):
            staged = stager.stage([*state.to_write, *state.also_staged])
        return state._replace(to_write=staged[: len(state.to_write)], also_staged=staged[len(state.to_write) :])

    def write(
        self, store: Store, state: AuditedState, contents: Contents, started: float, link_frozen: bool
    ) -> SaveReport:
        """Write and commit, or leave the folder as it was."""
        files = FrozenApart(state.frozen_names, self._frozen, link_frozen)
        description = AuditDescription(state.plan, contents)
        writer = AtomicStorageWriter.after_audit(store, description, files.write, self._encoder, is_shared=True)
        report = write_with_dcp(self._writing, store, writer, state, started)
        self._frozen = files.last
        return report


def write_with_dcp(
    collectives: Collectives, store: Store, writer: AtomicStorageWriter, state: AuditedState, started: float
) -> SaveReport:
    try:
        with calling_dcp(collectives):
            metadata = dcp.save(
                _state_dict(state),
                storage_writer=writer,
                planner=AssignedShardsPlanner(state.to_write, state.write_items),
                process_group=collectives.group,
                no_dist=collectives.size == 1,
            )
    except StagewiseError as error:
        writer.abandon(error)
        raise
    tensors, bytes_per_rank = metadata.storage_data
    return SaveReport(str(store), tensors, bytes_per_rank, time.monotonic() - started)


def empty_contents(
    layout: Layout | None, degrees: Mapping[str, int] | None, details: Mapping[str, Any] | None
) -> Contents:
    """What a save records besides its entries, copied so that later changes do not reach it."""
    degrees = degrees or ({"pp": layout.pp_degree} if layout is not None else {})
    return Contents({}, layout=layout, degrees=as_json_data(degrees), details=as_json_data(details or {}))


def record_model(contents: Contents, parts: Sequence[nn.Module], trained: Iterable[list[str]]) -> None:
    """On the coordinator: add what the model is and where it came from. ``trained`` has a list from each rank."""
    contents.details = {**transformers_details(parts, chain.from_iterable(trained)), **contents.details}
    contents.provenance = provenance(parts)


def _serialized(shard: LocalShard) -> LocalShard:
    if shard.info.dtype or values.is_simple(shard.value):
        return shard
    return shard._replace(value=io.BytesIO(values.encode(shard.info.name, shard.value)))


def _state_dict(state: AuditedState) -> dict[str, Any]:
    """All that the rank holds. A value that it writes whole stands there as it was staged."""
    by_name = {info.name: item.value for info, _, item in state.held}
    for info, value, _ in state.to_write:
        if info.sizes == info.shape:
            by_name[info.name] = value
    return nest(by_name)


_last_saver = threading.local()


def save(
    path: PathLike,
    *,
    model: Models,
    optimizer: Optimizers = None,
    layout: Layout | None = None,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    degrees: Mapping[str, int] | None = None,
    details: Mapping[str, Any] | None = None,
    link_frozen: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> SaveReport:
    """Audit, write and commit a checkpoint. Every rank calls it, and an error is raised on all of them.

    Args:
        path: A folder or an fsspec URL. A checkpoint that is there stays until the new one is committed,
            and weights that have diverged to NaN or infinity never replace it.
        model: This rank's module, its list of stages, or a ``Pipeline``, which brings its own layout.
        optimizer: One optimizer or a list. State is saved under each parameter's name.
        layout: From ``plan_stages``. With it, the save is also checked against the unsplit model.
        extra: Other state, equal on all ranks that give it.
        per_rank: State that rightly differs between ranks, such as random state. All of it is kept.
        degrees: Parallel degrees to record, such as ``{"pp": 2, "tp": 4}``.
        details: JSON data to record in the manifest.
        link_frozen: Hard-link unchanged frozen weights from the ``step-N`` folders beside it, if ``path`` is one.
        process_group: The ranks that take part; by default all, over gloo.
    """
    started = time.monotonic()
    collectives = Collectives(process_group)
    key = collectives.group, collectives.rank, collectives.size
    if getattr(_last_saver, "key", None) != key:
        _last_saver.key, _last_saver.saver = key, Saver(collectives)
    saver: Saver = _last_saver.saver
    with collectives.all_or_none("checking the arguments"):
        parts, layout = as_parts(model), layout_of(model, layout)
        store, contents = open_store(path), empty_contents(layout, degrees, details)
        own_trained = trained_beside_adapter(parts)
    trained = collectives.gather(own_trained)
    if collectives.is_coordinator:
        record_model(contents, parts, trained)
    held = saver.collect(lambda: collect(model, optimizer, extra, per_rank, collectives.rank))
    non_finite = find_on_all_ranks(collectives, held)
    if non_finite.names:
        collectives.on_coordinator("looking at the folder", lambda: _protect_finite_weights(store, non_finite))
    contents.provenance = {**contents.provenance, **non_finite.to_provenance()}
    return saver.write(store, saver.prepare(store, held, layout), contents, started, link_frozen)


def _protect_finite_weights(store: Store, found: NonFinite) -> None:
    try:
        before = recorded_non_finite(StoredCheckpoint(store).contents.provenance)
    except (CheckpointNotFoundError, CorruptCheckpointError):
        return
    if diverged := found.names - before:
        raise NonFiniteError(
            f"there is NaN or infinity in {summarize_names(diverged)}, so these weights do not replace the checkpoint "
            f"in {store}. To keep them, save them to a new folder."
        )
