"""Reading a stored tensor in no more memory than it needs."""

import math
from collections.abc import Iterator

import torch

from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.subclasses.parts import is_wrapper
from stagewise.checkpoint.format.tensor_bytes import same_bits
from stagewise.checkpoint.state.fingerprint import fingerprint
from stagewise.errors import CorruptCheckpointError
from stagewise.names import printable

SLAB_ELEMENTS = 1 << 20
Region = tuple[slice, ...]


def read_whole(stored: StoredCheckpoint, name: str) -> object:
    """As ``stored.read``, less the second copy that it makes of an unsharded tensor from elsewhere."""
    entry = stored.contents.entries[name]
    if entry.dtype is None or len(entry.chunks) != 1 or entry.chunks[0].payload is not None:
        return stored.read(name)
    stored.check_coverage(name)
    return stored.chunks.read_foreign_tensor(name, entry.chunks[0], entry.dtype)


def read_tensor(stored: StoredCheckpoint, name: str) -> torch.Tensor:
    """One whole tensor, joined from its chunks. A key that holds another kind of value is an error."""
    tensor = read_whole(stored, name)
    if not isinstance(tensor, torch.Tensor):
        raise CorruptCheckpointError(f"{printable(name)} in {stored.store} is no tensor.")
    return tensor


def slabs(stored: StoredCheckpoint, name: str) -> Iterator[tuple[Region, torch.Tensor]]:
    """A tensor a few rows at a time, each with its place in the whole. Each slab may overwrite the last."""
    entry = stored.contents.entries[name]
    stored.check_coverage(name)
    for chunk in entry.chunks:
        if not chunk.sizes:
            yield (), stored.read(name)
            continue
        region = tuple(slice(low, low + size) for low, size in zip(chunk.offsets, chunk.sizes, strict=True))
        rows = max(1, SLAB_ELEMENTS // max(1, math.prod(chunk.sizes[1:])))
        buffer = torch.empty((min(rows, chunk.sizes[0]), *chunk.sizes[1:]), dtype=entry.dtype)
        shard = stored.chunks.read_foreign_tensor(name, chunk, buffer.dtype) if chunk.payload is None else None
        for row in range(0, chunk.sizes[0], rows):
            slab = buffer[: chunk.sizes[0] - row]
            if shard is None:
                stored.chunks.read_box(name, chunk, slab.dtype, (row, *[0] * (slab.ndim - 1)), slab)
            else:
                slab.copy_(shard[row : row + rows])
            first = chunk.offsets[0] + row
            yield (slice(first, first + len(slab)), *region[1:]), slab
        del shard  # Before the next one is read.


def same_value(one: object, other: object) -> bool:
    """Equality of anything that a checkpoint can hold."""
    if is_wrapper(one) or is_wrapper(other):
        return fingerprint(one) == fingerprint(other)
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return same_bits(_dense(one), _dense(other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_value(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same_value, one, other))
    if type(one) is not type(other):
        return isinstance(one, int | float) and isinstance(other, int | float) and one == other
    for plain in ("tolist", "getvalue"):  # NumPy arrays and BytesIO.
        if hasattr(one, plain):
            return same_value(getattr(one, plain)(), getattr(other, plain)())
    if isinstance(one, float | complex):
        return one == other or (one != one and other != other)
    return fingerprint(one) == fingerprint(other)  # A generator has no ==, and a deque's fails on tensors.


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.") if dtype else "value"


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
