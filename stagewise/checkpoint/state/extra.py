"""Which parts of ``extra`` and ``per_rank`` get a key of their own, and which are stored as one value.

A key of its own lets a tensor be sharded, and lets ranks give different parts of one dict. But each costs a write and a
line in the index, so a big table of small values is stored whole.
"""

from collections import OrderedDict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from stagewise.checkpoint.format.index import SCALARS_KEY
from stagewise.checkpoint.format.values import is_simple
from stagewise.errors import ConfigError
from stagewise.names import printable

MAX_DEPTH = 256
"""Python's pickler spends two calls on each level, of the 1,000 that it may nest."""

_MAX_SPLIT_DEPTH = 32
_MAX_SMALL_ENTRIES = 1000
_SMALL_BYTES = 256
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)

Entries = list[tuple[tuple[str, ...], Any]]


def split_into_entries(argument: str, state: Mapping[str, Any] | None) -> Entries:
    """Each value to store, with its path. An object with a ``state_dict()`` stands as that dict."""
    if state is None:
        return []
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise ConfigError(f"{argument} must be a dict with string keys, such as {{'step': 3}}.")
    entries = []
    for key, value in state.items():
        if _is_too_deep(value):
            raise ConfigError(
                f"{argument}[{printable(repr(key))}] is nested more than {MAX_DEPTH} levels deep, or contains itself. "
                "Flatten it."
            )
        entries += _split((str(key),), value)[1]
    scalars = {path[0]: value for path, value in entries if len(path) == 1 and is_simple(value)}
    if len(scalars) <= _MAX_SMALL_ENTRIES:
        return entries
    others = [(path, value) for path, value in entries if path[0] not in scalars]
    # No dict: a Stagewise that knows no such table would hand it out under this key. This, it refuses to read.
    return [((SCALARS_KEY,), SimpleNamespace(table=scalars)), *others]


def _split(path: tuple[str, ...], value: Any) -> tuple[Any, Entries]:
    """The value with each ``Stateful`` replaced by its state, and its entries."""
    if is_simple(value):
        return value, [(path, value)]
    if isinstance(value, Stateful):
        value = value.state_dict()
    if not _has_named_entries(value) or len(path) > _MAX_SPLIT_DEPTH:
        return value, [(path, value)]
    whole, entries = {}, []
    for key, inner in value.items():
        whole[key], inner_entries = _split((*path, key), inner)
        entries += inner_entries
    if len(entries) > _MAX_SMALL_ENTRIES and type(value) is dict and _are_small(entries):
        return whole, [(path, whole)]
    return whole, entries


def _has_named_entries(value: Any) -> bool:
    """What is split comes back as a ``dict``, so other mappings are not.

    A module's ``state_dict()`` is the exception: it may be large, sharded, or spread over the stages.
    """
    is_state_dict = type(value) is OrderedDict and any(isinstance(inner, torch.Tensor) for inner in value.values())
    return (type(value) is dict or is_state_dict) and bool(value) and all(type(key) is str for key in value)


def _are_small(entries: Entries) -> bool:
    tensors = [value for _, value in entries if isinstance(value, torch.Tensor)]
    if any(type(tensor) is not torch.Tensor for tensor in tensors):
        return False
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) <= _SMALL_BYTES * len(entries)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        below = {}
        for container in level:
            for inner in container.values() if isinstance(container, dict) else container:
                if isinstance(inner, _CONTAINERS):
                    below[id(inner)] = inner
        if not below:
            return False
        level = list(below.values())
    return True
