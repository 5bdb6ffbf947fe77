"""Short digests of values, equal exactly when the values are, bit for bit."""

import io
import pickle
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch.distributed.tensor import DTensor

from stagewise.checkpoint.format.tensor_bytes import host_bytes, is_dense
from stagewise.checkpoint.format.values import is_simple

FINGERPRINT_BYTES = 8

_BLOCK_WORDS = 1 << 20


def fingerprint(value: Any, all_on_host: bool = True) -> bytes:
    """All copies that are compared must agree on ``all_on_host``, which picks the method for tensors."""
    if is_simple(value):
        return xxhash.xxh3_64_digest(repr(value).encode())
    if is_dense(value):
        return xxhash.xxh3_64_digest(host_bytes(value) if all_on_host else _weighted_sums(value))
    stream = io.BytesIO()
    _ContentPickler(stream).dump(value)
    return xxhash.xxh3_64_digest(stream.getvalue())


class _ContentPickler(pickle.Pickler):
    """Plain pickles of equal values can differ: by insertion order, by shared objects, and by a tensor's address."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.fast = True  # No memo.

    def persistent_id(self, value: Any) -> bytes | None:
        digests = _digests(value)
        return None if digests is None else b"".join([type(value).__name__.encode(), *digests])


def _digests(value: Any) -> list[bytes] | None:
    if isinstance(value, Mapping):
        return sorted(fingerprint(pair) for pair in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [repr((value.dtype, value.shape)).encode(), xxhash.xxh3_64_digest(value.tobytes())]
    if isinstance(value, torch.Tensor):
        return [repr((value.dtype, value.shape)).encode(), *map(fingerprint, _dense_parts(value.detach()))]
    return None


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout is torch.strided:
        return [tensor.to_local() if isinstance(tensor, DTensor) else tensor]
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
