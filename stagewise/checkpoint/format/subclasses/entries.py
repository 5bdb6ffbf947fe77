"""The entries that stand for one tensor subclass in a checkpoint, and reading them.

``<key>`` describes the whole. ``<key>.__shards__`` is a tensor with the offsets and sizes of each shard.
``<key>.__shard<n>__`` is a shard's record, and ``<key>.__shard<n>__.<attribute>`` one of its inner tensors.
"""

import re
from collections.abc import Container
from types import SimpleNamespace
from typing import Any

import torch

from stagewise.checkpoint.format.index import Box, Shape, covers_once
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.subclasses.context import SubclassError, class_name
from stagewise.checkpoint.format.subclasses.parts import inner_names, is_wrapper, unflatten
from stagewise.checkpoint.format.subclasses.resharding import assemble, overlaps
from stagewise.errors import CorruptCheckpointError, UnsupportedCheckpointError
from stagewise.names import printable

BOXES_SUFFIX = ".__shards__"

_PART = re.compile(r"\.__shard(s|\d+)__(\.|$)")


def shard_suffix(number: int) -> str:
    return f".__shard{number}__"


def outer_name(name: str) -> str:
    """The key of the subclass that an entry is a part of. Any other entry's is its own name."""
    found = _PART.search(name) if "__shard" in name else None
    return name[: found.start()] if found else name


def is_stored_in_parts(entries: Container[str], name: str) -> bool:
    return name + BOXES_SUFFIX in entries


def describe(kind: type, dtype: torch.dtype, shape: Shape) -> SimpleNamespace:
    """No dict: a Stagewise that knows no subclasses would take that for the value. This, it refuses to read."""
    return SimpleNamespace(tensor_subclass=class_name(kind), dtype=dtype, shape=shape)


def read_whole(stored: StoredCheckpoint, name: str) -> Any:
    """As ``stored.read``, but a tensor subclass is put together again."""
    if not is_stored_in_parts(stored.contents.entries, name):
        return stored.read(name)
    subclass = StoredSubclass(stored, name)
    try:
        return subclass.read(((0,) * len(subclass.shape), subclass.shape))
    except SubclassError as error:
        raise UnsupportedCheckpointError(
            printable(f"{name} in {stored.store} is a {subclass.class_name} that cannot be rebuilt: {error}. ")
            + "Import its package first, or leave it out with exclude."
        ) from error


class StoredSubclass:
    """One tensor subclass of a checkpoint. Its inner tensors are read only on request."""

    def __init__(self, stored: StoredCheckpoint, name: str) -> None:
        self._stored = stored
        self._name = name
        description, boxes = stored.read(name), stored.read(name + BOXES_SUFFIX)
        self.class_name: str = description.tensor_subclass
        self.dtype: torch.dtype = description.dtype
        self.shape: Shape = description.shape
        self._boxes: list[Box] = [(tuple(offsets), tuple(sizes)) for offsets, sizes in boxes.tolist()]
        self._check_coverage()

    def entries_at(self, box: Box) -> tuple[dict[str, Any], dict[str, str]] | None:
        """The record of the shard that is exactly ``box``, if there is one, and the key of each inner tensor."""
        return self._entries_of(self._boxes.index(box)) if box in self._boxes else None

    def read(self, box: Box) -> torch.Tensor:
        """One part of the whole, on the CPU, however it was sharded at the save."""
        if box in self._boxes:
            return self._read_shard(self._boxes.index(box))
        numbers = [number for number, saved in enumerate(self._boxes) if overlaps(saved, box)]
        shards = [(self._boxes[number][0], self._read_shard(number)) for number in numbers]
        try:
            return assemble(shards, box)
        except SubclassError as error:
            raise SubclassError(f"it must be sharded as at the save, in {len(self._boxes)}, because {error}") from error

    def _check_coverage(self) -> None:
        if not covers_once(self.shape, self._boxes):
            where = f"{printable(self._name)} in {self._stored.store}"
            raise CorruptCheckpointError(f"the shards of {where} do not cover it once.")

    def _entries_of(self, number: int) -> tuple[dict[str, Any], dict[str, str]]:
        key = self._name + shard_suffix(number)
        record = self._stored.read(key)
        return record, {name: f"{key}.{name}" for name in inner_names(record)}

    def _read_shard(self, number: int) -> torch.Tensor:
        record, keys = self._entries_of(number)
        return unflatten(record, {name: self._stored.read(key) for name, key in keys.items()})


class PickledSubclass(StoredSubclass):
    """As stock DCP stores one: it looks like any tensor in the index, and each chunk is a pickle of the subclass."""

    def __init__(self, stored: StoredCheckpoint, name: str, first: torch.Tensor) -> None:
        self._stored, self._name, self._entry = stored, name, stored.contents.entries[name]
        self.class_name, self.dtype, self.shape = class_name(type(first)), first.dtype, self._entry.shape
        self._boxes = list(self._entry.boxes)
        self._check_coverage()

    def entries_at(self, box: Box) -> None:
        return None

    def _read_shard(self, number: int) -> torch.Tensor:
        shard = self._stored.chunks.read_value(self._name, self._entry.chunks[number])
        if not isinstance(shard, torch.Tensor) or shard.shape != self._boxes[number][1]:
            where = f"{printable(self._name)} in {self._stored.store}"
            raise CorruptCheckpointError(f"a shard of {where} is not the tensor that the metadata describes.")
        return shard


def open_subclass(stored: StoredCheckpoint, name: str) -> StoredSubclass | None:
    """The subclass under ``name``, if it is one. In a checkpoint of stock DCP it takes a chunk's read to know."""
    entry = stored.contents.entries.get(name)
    if is_stored_in_parts(stored.contents.entries, name):
        return StoredSubclass(stored, name)
    if entry is None or entry.dtype is None or not entry.chunks or entry.chunks[0].payload is not None:
        return None
    first = stored.chunks.read_value(name, entry.chunks[0])
    return PickledSubclass(stored, name, first) if is_wrapper(first) else None
