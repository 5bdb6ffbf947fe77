"""A tensor's bytes, with no copy where its memory allows."""

import ctypes
from collections.abc import Sequence

import torch
from torch import nn

# Told by dtype, as FSDP1's ShardedTensor raises on ``is_quantized``.
_QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})


def is_dense(value: object) -> bool:
    """Whether a value is stored as a tensor. Sparse, nested and quantized ones are stored as opaque values."""
    if not isinstance(value, torch.Tensor) or (type(value) is torch.Tensor and value.is_nested):
        return False
    return value.layout is torch.strided and value.dtype not in _QUANTIZED


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements lie in host memory, in order and as they read."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """The bytes of a tensor in row-major order: its own memory if it is plain, else a copy."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    if not is_plain(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    # Not through .numpy(), which knows no bfloat16 and forbids resizing the storage ever after.
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.keep_alive = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def view_of_box(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    """The part of ``tensor`` that begins at ``offsets``."""
    return tensor[tuple(slice(low, low + size) for low, size in zip(offsets, sizes, strict=True))]


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Equality under which NaN equals itself, and 0.0 does not equal -0.0."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if not one.numel():
        return True
    word = torch.int64 if one.nbytes % 8 == 0 else torch.uint8
    return torch.equal(*(torch.frombuffer(host_bytes(each), dtype=word) for each in (one, other)))
