"""What a checkpoint holds and where each chunk lies. The manifest and DCP's metadata are two spellings of it."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch

from stagewise.errors import UnsupportedCheckpointError
from stagewise.pipeline.layout import Layout

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]
"""The offsets and sizes of a shard within its tensor."""

BLOCK_BYTES = 1 << 20
"""Tensor bytes are hashed in blocks, so that a part of a chunk can be verified without reading the rest."""

DIGEST_CHARS = 16
MAX_CUT_DIMENSIONS = 8
STATE_PREFIX = "optimizer.state."
GROUPS_PREFIX = "optimizer.param_groups."
PER_RANK_KEY = "per_rank"
SCALARS_KEY = "__scalars__"
"""Holds the top-level scalars of an ``extra`` or a ``per_rank`` that has very many."""
EXTRA_STATE = "_extra_state"
"""Ends the key under which a module's ``get_extra_state()`` stands."""

DTYPES = {str(found).removeprefix("torch."): found for found in vars(torch).values() if isinstance(found, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Role(StrEnum):
    """What a key of a checkpoint belongs to."""

    MODEL = "model"
    OPTIMIZER = "optimizer"
    EXTRA = "extra"
    PER_RANK = "per_rank"


class Chunk(NamedTuple):
    """One ``torch.save`` archive inside a data file: a shard of a tensor, or a value that is no tensor."""

    offsets: Shape
    sizes: Shape
    file: str
    offset: int
    length: int
    checksum: str | None = None
    """xxh3 of the archive's bytes around the payload; ``None`` in a checkpoint from elsewhere."""
    payload: int | None = None
    """Where the shard's contiguous bytes begin, from the start of the archive."""
    blocks: str = ""
    """xxh3 of each block of the payload, end to end."""


class Entry(NamedTuple):
    """One name. Tied names are entries with the same chunks."""

    role: Role
    dtype: torch.dtype | None
    """``None`` for a value that is no tensor."""
    shape: Shape
    chunks: Sequence[Chunk]
    """In format 2 they are ``LazyChunks``, which know their boxes and files without reading a footer."""
    path: tuple[str | int, ...] = ()
    """The name's place in a nested state dict, where the name and role do not imply it."""

    @property
    def boxes(self) -> Sequence[Box]:
        """Each chunk's box, with no footer read. Entries that are sharded alike may return the same object."""
        return self.chunks.boxes if hasattr(self.chunks, "boxes") else [chunk[:2] for chunk in self.chunks]

    def box(self, position: int) -> Box:
        return self.chunks.boxes[position] if hasattr(self.chunks, "boxes") else self.chunks[position][:2]

    @property
    def files(self) -> Sequence[str]:
        """Each chunk's file, with no footer read."""
        return self.chunks.files if hasattr(self.chunks, "files") else [chunk.file for chunk in self.chunks]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else sum(c.length for c in self.chunks)


@dataclass
class Contents:
    """Everything that is known about a checkpoint without reading a tensor."""

    entries: dict[str, Entry]
    layout: Layout | None = None
    degrees: Mapping[str, int] = field(default_factory=dict)
    ties: tuple[tuple[str, ...], ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """JSON data that the writer attached, such as the step and the model's name."""
    world_size: int = 1
    save_id: str = ""
    format_version: int | None = None
    """``None`` for a checkpoint that Stagewise did not write."""
    mirrors: Mapping[str, str] = field(default_factory=dict)
    """For each data file that is shared with other steps, a second file with the same bytes."""
    lengths: Mapping[str, int] | None = None
    """The length of each data file, where the index records it."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """JSON data on when it was written, by which versions, and from what."""

    def names(self, role: Role) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.role is role]

    def path_of(self, name: str) -> tuple[str | int, ...]:
        entry = self.entries[name]
        return entry.path or (tuple(name.split(".", 1)) if entry.role is Role.OPTIMIZER else (name,))

    def file_lengths(self) -> dict[str, int]:
        """The least length that each data file must have."""
        if self.lengths is not None:
            return dict(self.lengths)
        lengths: dict[str, int] = {}
        for entry in self.entries.values():
            for chunk in entry.chunks:
                lengths[chunk.file] = max(lengths.get(chunk.file, 0), chunk.offset + chunk.length)
        return lengths


def covers_once(shape: Shape, boxes: Iterable[Box]) -> bool:
    """Whether every element of a tensor lies in exactly one of the boxes."""
    return _covers_once(shape, tuple(box for box in boxes if all(box[1])))


@lru_cache(maxsize=256)
def _covers_once(shape: Shape, boxes: tuple[Box, ...]) -> bool:
    if not all(shape):
        return not boxes
    if any(len(offsets) != len(shape) or len(sizes) != len(shape) or min((0, *sizes)) < 0 for offsets, sizes in boxes):
        return False
    cut = [dim for dim, size in enumerate(shape) if any((o[dim], s[dim]) != (0, size) for o, s in boxes)]
    if len(cut) > MAX_CUT_DIMENSIONS:
        raise UnsupportedCheckpointError(
            f"a tensor is sharded along {len(cut)} dimensions; the limit is {MAX_CUT_DIMENSIONS}."
        )
    # A box is the signed sum of its corners, so the boxes tile the tensor exactly when all corners cancel.
    # That takes linear time, where comparing boxes in pairs would not.
    corners: Counter[Shape] = Counter()
    for weight, (offsets, sizes) in [(-1, ((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        for far in product((0, 1), repeat=len(cut)):
            corner = tuple(offsets[dim] + sizes[dim] * end for dim, end in zip(cut, far, strict=True))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())


def require_whole_numbers(numbers: Sequence[Any]) -> None:
    if type(sum(numbers)) is not int or (numbers and min(numbers) < 0):
        raise ValueError("a size or an offset is not a whole number from 0 up")


def check_file_names(contents: Contents, where: str) -> None:
    """Refuse data file names that could lead out of the checkpoint's folder."""
    for file in (*contents.file_lengths(), *contents.mirrors.values()):
        if re.search(r"[\\:\0]", file) or {"", ".", ".."} & set(file.split("/")):
            raise UnsupportedCheckpointError(
                f"{where} names the data file {file!r}, which is outside the checkpoint's folder. "
                "Nothing was read from it. Get the checkpoint again from a source that you trust."
            )
