"""What a call can reach through its arguments, and what it changed there. Every stage finds an object by its path."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from stagewise._torch import version_of
from stagewise.pipeline.autoforward.placeholder import PLAIN
from stagewise.pipeline.autoforward.replay.values import Key, Value

Path = tuple[Hashable, ...]
"""Keys and indices, from the roots down. ``...`` stands for an object's attributes."""

_NOT_ENTERED = (torch.Tensor, nn.Module, type, ModuleType, FunctionType, MethodType)
_DEPTH = 6


class Reachable:
    """The objects that can be reached from ``roots``, as they are now. It does not look into those in ``closed``."""

    def __init__(self, roots: Mapping[Hashable, Any], closed: Iterable[Any] = ()) -> None:
        self.paths: dict[int, Path] = {}
        """By ``id``: the objects of which every stage has its own."""
        self.keys: dict[int, Key] = {}
        """By ``id``: the data of values."""
        self._containers: list[tuple[Any, list[tuple[Hashable, Any]]]] = []
        self._tensors: list[tuple[torch.Tensor, int]] = []
        self._closed = {id(each) for each in closed}
        for name, root in roots.items():
            self._visit((name,), root)

    def changed_containers(self) -> list[tuple[Path, list[Any] | dict[Any, Any]]]:
        """Each with a copy of what it holds now."""
        changed: list[tuple[Path, list[Any] | dict[Any, Any]]] = []
        for container, before in self._containers:
            now = _entries(container)
            if len(now) != len(before) or any(a != c or b is not d for (a, b), (c, d) in zip(now, before, strict=True)):
                changed.append((self.paths[id(container)], dict(now) if isinstance(container, dict) else [*container]))
        return changed

    def changed_tensors(self) -> list[torch.Tensor]:
        """The plain tensors that were written to."""
        return [tensor for tensor, version in self._tensors if version_of(tensor) != version]

    def tracked_by_autograd(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._tensors if tensor.requires_grad]

    def unwrap(self, root: Hashable) -> None:
        """Put each value's data in its place, in the containers under one root. Other code holds those too."""
        for container, entries in self._containers:
            if self.paths[id(container)][0] == root:
                for key, entry in entries:
                    if (plain := unwrapped(entry)) is not entry:
                        container[key] = plain

    def _visit(self, path: Path, item: Any) -> None:
        if isinstance(item, PLAIN) or id(item) in self.paths:
            return
        if isinstance(item, Value):
            if item.tensor is not None and not item.run.is_over:
                self.keys[id(item.tensor)] = item.key
            return
        if not isinstance(item, tuple):
            self.paths[id(item)] = path
        if isinstance(item, torch.Tensor):
            self._tensors.append((item, version_of(item)))
        if isinstance(item, _NOT_ENTERED) or id(item) in self._closed or len(path) > _DEPTH:
            return
        if isinstance(item, dict | list | tuple | deque):
            entries = _entries(item)
            if not isinstance(item, tuple):
                self._containers.append((item, entries))
            for key, entry in entries:
                self._visit((*path, key), entry)
        elif hasattr(item, "__dict__"):
            self._visit((*path, ...), vars(item))


def at(roots: Mapping[Hashable, Any], path: Path) -> Any:
    item: Any = roots
    for step in path:
        item = vars(item) if step is ... else item[step]
    return item


def refill(container: Any, contents: list[Any] | dict[Any, Any]) -> None:
    if isinstance(contents, list):
        container.clear()
        container.extend(contents)
        return
    for key in container.keys() - contents.keys():
        del container[key]
    for key, entry in contents.items():
        container[key] = entry


def unwrapped(item: Any) -> Any:
    """The data of a value that has some, or a tuple with such data in it. Anything else is returned as it is."""
    if isinstance(item, Value):
        return item if item.tensor is None else item.tensor
    if not isinstance(item, tuple):
        return item
    entries = [unwrapped(entry) for entry in item]
    if all(new is old for new, old in zip(entries, item, strict=True)):
        return item
    return type(item)(*entries) if hasattr(item, "_fields") else type(item)(entries)


def _entries(container: Any) -> list[tuple[Hashable, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))
