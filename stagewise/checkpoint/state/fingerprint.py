"""Short digests of values, equal exactly when the values are, bit for bit."""

import io
import pickle
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch.distributed.tensor import DTensor

from stagewise.checkpoint.format.subclasses.parts import flatten, is_wrapper
from stagewise.checkpoint.format.tensor_bytes import host_bytes, is_dense
from stagewise.checkpoint.format.values import is_simple

FINGERPRINT_BYTES = 8

_BLOCK_WORDS = 1 << 20


def fingerprint(value: Any, all_on_host: bool = True) -> bytes:
    """All copies that are compared must agree on ``all_on_host``, which picks the method for tensors."""
    if _is_ordinary_tensor(value):
        return xxhash.xxh3_64_digest(host_bytes(value) if all_on_host else _weighted_sums(value))
    return _digest(value)


def _is_ordinary_tensor(value: Any) -> bool:
    return is_dense(value) and not isinstance(value, DTensor) and not is_wrapper(value)


def _digest(value: Any) -> bytes:
    """It makes one call for each level of nesting, where a pickler's several would run out of stack."""
    if is_simple(value):
        return xxhash.xxh3_64_digest(repr(value).encode())
    digests = []
    if isinstance(value, Mapping):
        for key, inner in value.items():
            digests.append(_digest(key) + _digest(inner))
        digests.sort()
    elif isinstance(value, list | tuple | deque | set | frozenset):
        for inner in value:
            digests.append(_digest(inner))
        if isinstance(value, set | frozenset):
            digests.sort()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digests = [repr((value.dtype, value.shape)).encode(), xxhash.xxh3_64_digest(value.tobytes())]
    elif isinstance(value, torch.Tensor):
        digests = [repr((value.dtype, value.shape)).encode(), *map(fingerprint, _parts_of(value))]
    else:
        stream = io.BytesIO()
        _ContentPickler(stream).dump(value)
        digests = [stream.getvalue()]
    return xxhash.xxh3_64_digest(b"".join([type(value).__name__.encode(), *digests]))


class _ContentPickler(pickle.Pickler):
    """Plain pickles of equal values can differ: by insertion order, by shared objects, and by a tensor's address."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.fast = True  # No memo.

    def persistent_id(self, value: Any) -> bytes | None:
        is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
        return _digest(value) if is_array or isinstance(value, Mapping | set | frozenset | torch.Tensor) else None


@torch.no_grad()
def _parts_of(tensor: torch.Tensor) -> list[Any]:
    if isinstance(tensor, DTensor):
        return [tensor.to_local()]
    if is_wrapper(tensor):
        return list(flatten(tensor))
    if tensor.is_nested:
        return [list(tensor.unbind())]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout is torch.strided:
        return [tensor]
    sparse = tensor.to_sparse_coo().coalesce()
    return [sparse.indices(), sparse.values()]


def _weighted_sums(tensor: torch.Tensor) -> memoryview:
    """Reduce a tensor, on its own device, to one 64-bit sum for each block of words.

    Each word has its own odd weight, so one changed word always changes the sum, and moved words do
    except by a chance of about 2**-32. Integer sums wrap, and do not depend on the order of addition.
    """
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element is contiguous with any stride.
    weights = _weights(raw.device)
    sums = []
    for block in raw.split(4 * _BLOCK_WORDS):
        if len(block) % 4 or block.storage_offset() % 4:
            block = torch.cat([block, block.new_zeros(-len(block) % 4)])
        words = block.view(torch.int32) if len(block) else block
        sums.append((words.to(torch.int64) * weights[: len(words)]).sum())
    return host_bytes(torch.stack(sums))


@lru_cache(maxsize=8)
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(-(2**63), 2**63 - 1, (_BLOCK_WORDS,), generator=generator, device="cpu") | 1).to(device)
