"""Short digests of values, equal exactly when the values are, bit for bit."""

import pickle
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash

from stagewise.checkpoint.format.memory import host_bytes
from stagewise.checkpoint.format.values import is_simple
from stagewise.checkpoint.state import is_dense

FINGERPRINT_BYTES = 8

_BLOCK_WORDS = 1 << 20


def fingerprint(value: Any, all_on_host: bool = True) -> bytes:
    """All copies that are compared must agree on ``all_on_host``, which picks the method for tensors."""
    if is_dense(value):
        return xxhash.xxh3_64_digest(host_bytes(value) if all_on_host else _weighted_sums(value))
    if is_simple(value):
        return xxhash.xxh3_64_digest(repr(value).encode())
    return xxhash.xxh3_64_digest(type(value).__name__.encode() + _content(value))


def _content(value: Any) -> bytes:
    """Pickles of equal containers can differ, by insertion order or by which objects are shared."""
    if isinstance(value, Mapping):
        return b"".join(sorted(_nested(key) + _nested(item) for key, item in value.items()))
    if isinstance(value, set | frozenset):
        return b"".join(sorted(map(_nested, value)))
    if isinstance(value, list | tuple):
        return b"".join(map(_nested, value))
    if isinstance(value, np.ndarray):
        return repr((value.dtype, value.shape)).encode() + value.tobytes()
    if isinstance(value, torch.Tensor):
        return _nested(value.dequantize() if value.is_quantized else value.to_dense())
    return pickle.dumps(value)


def _nested(value: Any) -> bytes:
    form = repr((value.dtype, value.shape)).encode() if isinstance(value, torch.Tensor) else b""
    return xxhash.xxh3_64_digest(form + fingerprint(value))


def _weighted_sums(tensor: torch.Tensor) -> memoryview:
    """Reduce a tensor, on its own device, to one 64-bit sum for each block of words.

    Each word has its own odd weight, so one changed word always changes the sum, and moved words do
    except by a chance of about 2**-32. Integer sums wrap, and do not depend on the order of addition.
    """
    raw = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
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
