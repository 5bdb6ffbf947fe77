"""A save, from named state to a committed folder: audit, snapshot, write, commit."""

import functools
import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from stagewise.checkpoint.audit.auditor import Auditor
from stagewise.checkpoint.audit.rescue import refuse_with_rescue
from stagewise.checkpoint.collectives import Collectives, calling_dcp
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.save.frozen_weights import FrozenFile
from stagewise.checkpoint.save.writer import AuditedPlanReplay, CommittingWriter
from stagewise.checkpoint.state.items import Item, Models, collect
from stagewise.checkpoint.state.optimizers import Optimizers
from stagewise.checkpoint.state.shards import LocalShard, local_shards
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import ConfigError, IncompleteCheckpointError, KeyCollisionError, StagewiseError
from stagewise.names import format_bytes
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


class Saver:
    """Saves for one group of ranks. It remembers the plan and the frozen weights of its last save."""

    def __init__(self, ranks: Collectives) -> None:
        self._ranks = ranks
        self._auditor = Auditor(ranks)
        self._frozen: FrozenFile | None = None

    def audit(self, items: Callable[[], list[Item]], layout: Layout | None) -> None:
        """Check ownership and completeness, and write nothing."""
        self._auditor.check_names(lambda: local_shards(items()), layout)

    def stage(self, store: Store, items: Callable[[], list[Item]], layout: Layout | None) -> list[LocalShard]:
        """Run the whole audit and return the shards that this rank is to write."""
        shards = functools.cache(lambda: local_shards(items()))
        try:
            share = self._auditor.check_names(shards, layout)
            self._auditor.check_agreement(shards(), share)
        except (KeyCollisionError, IncompleteCheckpointError) as refusal:
            raise refuse_with_rescue(refusal, self._ranks, store, shards()) from None
        return [shards()[position] for position in share.write]

    def write(
        self, store: Store, shards: list[LocalShard], contents: Contents, started: float, link_frozen: bool
    ) -> SaveReport:
        """Write the staged shards and commit them, or leave the folder as it was."""
        ranks = self._ranks
        writer = CommittingWriter(store, self._auditor.plan, contents, self._frozen if link_frozen else None)
        try:
            with calling_dcp(ranks.size):
                planner, alone = AuditedPlanReplay(shards), ranks.size == 1
                outcome = dcp.save({}, storage_writer=writer, planner=planner, process_group=ranks.group, no_dist=alone)
        except StagewiseError as error:
            if ranks.rank == 0 and contents.save_id:
                commit.abandon(store, contents.save_id, error)
            raise
        self._frozen = writer.frozen
        tensors, bytes_per_rank = outcome.storage_data
        return SaveReport(str(store), tensors, bytes_per_rank, time.monotonic() - started)


def empty_contents(
    layout: Layout | None, degrees: Mapping[str, int] | None, details: Mapping[str, Any] | None, world_size: int
) -> Contents:
    """What a save records besides its entries, copied so that later changes do not reach it."""
    degrees = degrees or ({"pp": layout.pp_degree} if isinstance(layout, Layout) else {})
    try:
        degrees, details = json.loads(json.dumps([dict(degrees), dict(details or {})]))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"degrees and details must be JSON data ({error}). Pass other values as extra.") from None
    return Contents({}, layout=layout, degrees=degrees, details=details, world_size=world_size)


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
        path: A folder or an fsspec URL. A checkpoint that is there stays until the new one is committed.
        model: This rank's module, or its list of stages.
        optimizer: One optimizer or a list. State is saved under each parameter's name.
        layout: From ``plan_stages``. With it, the save is also checked against the unsplit model.
        extra: Other state, equal on all ranks that give it.
        per_rank: State that rightly differs between ranks, such as random state. All of it is kept.
        degrees: Parallel degrees to record, such as ``{"pp": 2, "tp": 4}``.
        details: JSON data to record in the manifest.
        link_frozen: Hard-link frozen weights to the last save's file if they have not changed.
        process_group: The ranks that take part; by default, all.
    """
    started = time.monotonic()
    ranks = Collectives(process_group)
    if getattr(_last_saver, "key", None) != (process_group, ranks.rank, ranks.size):
        _last_saver.key, _last_saver.saver = (process_group, ranks.rank, ranks.size), Saver(ranks)
    saver: Saver = _last_saver.saver
    store, contents = ranks.each(lambda: (open_store(path), empty_contents(layout, degrees, details, ranks.size)))
    shards = saver.stage(store, lambda: collect(model, optimizer, extra, per_rank, ranks.rank), layout)
    return saver.write(store, shards, contents, started, link_frozen)
