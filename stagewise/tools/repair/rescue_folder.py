"""Reading a rescue folder: the ranks' own copies, put together into one part for each stage."""

import contextlib
import math
from functools import partial
from typing import Any

import torch

from stagewise.checkpoint.format.index import Box, Chunk, Role, covers_once
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.tensor_bytes import view_of_box
from stagewise.checkpoint.storage import Store
from stagewise.errors import IncompleteCheckpointError
from stagewise.names import fold_numbers, summarize_names
from stagewise.tools.paths import RESCUE_PART
from stagewise.tools.repair.saved_stages import LazyEntry, RepairInput, SavedPart

Shards = dict[Box, tuple[StoredCheckpoint, Chunk]]
Fingerprints = dict[str, Any]


def read_rescue(store: Store, stack: contextlib.ExitStack) -> RepairInput:
    found = sorted((int(m[1]), int(m[2]), name) for name in store.names() if (m := RESCUE_PART.fullmatch(name)))
    copies = {(rank, part): stack.enter_context(StoredCheckpoint(store.child(name))) for rank, part, name in found}
    facts = {place: copy.contents.details.get("rescue", {}) for place, copy in copies.items()}
    source = RepairInput("rescue", str(store), world_size=max(fact.get("world_size", 1) for fact in facts.values()))
    if absent := set(range(source.world_size)) - {rank for rank, _ in copies}:
        raise IncompleteCheckpointError(
            f"{store} cannot be repaired: it lacks the copy of rank {fold_numbers(absent)} of {source.world_size}. "
            "If the ranks wrote to disks of their own, bring their folders together first."
        )
    sharing: dict[tuple[tuple[int, ...], int], list[StoredCheckpoint]] = {}
    for (rank, number), copy in copies.items():
        sharing.setdefault((tuple(facts[rank, number].get("peers", [rank])), number), []).append(copy)
    parts: list[tuple[SavedPart, Fingerprints]] = []
    for (peers, number), group in sharing.items():
        part, fingerprints = SavedPart(f"rank-{peers[0]}.part-{number}", (peers[0], number)), {}
        for name in dict.fromkeys(name for copy in group for name in copy.contents.entries):
            holders = [copy for copy in group if name in copy.contents.entries]
            entry = holders[0].contents.entries[name]
            if entry.role in (Role.MODEL, Role.OPTIMIZER):
                part.values[name] = _joined(name, holders, source)
                fingerprints[name] = {box: c.blocks or c.checksum for box, (_, c) in _shards(name, holders).items()}
                continue
            for own in [[copy] for copy in holders] if _is_whole(name, holders[:1]) else [holders]:
                source.add([_joined(name, own, source)], {}, own[0].contents.details["rescue"]["rank"])
        parts += [(part, fingerprints)] if part.values else []
    source.parts = _without_replicas(parts, source.notes)
    return source


def _without_replicas(parts: list[tuple[SavedPart, Fingerprints]], notes: list[str]) -> list[SavedPart]:
    groups: list[list[tuple[SavedPart, Fingerprints]]] = []
    for found in parts:
        if group := next((group for group in groups if _look_alike(*group[0], *found)), None):
            group.append(found)
        else:
            groups.append([found])
    # Every stage has equally many replicas. Otherwise some are stages that began from one seed, or have drifted.
    if len({len(group) for group in groups}) > 1:
        return [part for part, _ in parts]
    for (kept, own), *replicas in groups:
        if replicas:
            unlike = {name for _, theirs in replicas for name in own if own[name] != theirs[name]}
            but = f" They differ in {summarize_names(unlike)}, and its values are kept." if unlike else ""
            notes.append(f"{kept.label} stands for its replicas, {summarize_names(p.label for p, _ in replicas)}.{but}")
    return [group[0][0] for group in groups]


def _look_alike(one: SavedPart, own: Fingerprints, other: SavedPart, theirs: Fingerprints) -> bool:
    """Two stages can have the same names, and the same norms at first, but most of their weights differ."""
    if one.numbers[0] == other.numbers[0] or own.keys() != theirs.keys():
        return False
    sizes = {name: math.prod(one.values[name].shape) for name in one.names(Role.MODEL)}
    return 2 * sum(size for name, size in sizes.items() if own[name] != theirs[name]) < sum(sizes.values())


def _shards(name: str, holders: list[StoredCheckpoint]) -> Shards:
    chunks = [(copy, chunk) for copy in reversed(holders) for chunk in copy.contents.entries[name].chunks]
    return {(chunk.offsets, chunk.sizes): (copy, chunk) for copy, chunk in chunks}


def _is_whole(name: str, holders: list[StoredCheckpoint]) -> bool:
    entry = holders[0].contents.entries[name]
    return entry.dtype is None or covers_once(entry.shape, _shards(name, holders))


def _joined(name: str, holders: list[StoredCheckpoint], source: RepairInput) -> LazyEntry:
    first = holders[0]
    entry, shards = first.contents.entries[name], _shards(name, holders)
    if not _is_whole(name, holders):
        raise IncompleteCheckpointError(
            f"{source.where} cannot be repaired: some shards of {summarize_names([name])} are in no rank's copy."
        )
    chunks = [chunk for copy in holders for chunk in copy.contents.entries[name].chunks]
    if any(chunk.blocks != shards[chunk.offsets, chunk.sizes][1].blocks for chunk in chunks):
        source.notes.append(f"Ranks that share {summarize_names([name])} disagree on it. The lowest rank's is kept.")
    read = partial(_assemble, name, shards) if entry.dtype else partial(first.read, name)
    return LazyEntry(entry.role, first.contents.path_of(name), entry.dtype, entry.shape, read)


def _assemble(name: str, shards: Shards) -> torch.Tensor:
    entry = next(iter(shards.values()))[0].contents.entries[name]
    tensor = torch.empty(entry.shape, dtype=entry.dtype)
    for (offsets, sizes), (copy, chunk) in shards.items():
        with copy.chunks as reader:  # A job can have more ranks than a process may have open files.
            reader.read_box(name, chunk, tensor.dtype, (0,) * len(sizes), view_of_box(tensor, offsets, sizes))
    return tensor
