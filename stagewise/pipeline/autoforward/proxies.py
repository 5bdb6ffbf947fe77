"""Proxies that stand in the units' places while a forward runs, so that every use of a unit is seen."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, Protocol

from torch import Tensor, nn

MISSING: Any = object()
"""Stands for the value of an attribute that a module does not have, but may get when it is called."""
_TABLES = ("_modules", "_parameters", "_buffers")


class Handler(Protocol):
    """Decides what happens at the proxies. Names are those of the unsplit model."""

    def call(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer a call of a unit, or of a module inside one."""

    def attribute(self, name: str, value: Any) -> Any:
        """Answer a look at a parameter, or at another attribute of a unit, which may be ``MISSING``."""

    def assigned(self, name: str, value: Any) -> None:
        """Hear that an attribute of a unit is set from outside it."""


class ModuleProxy:
    """Passes for its module, ``isinstance`` included. It lies outside the module's hooks and wrappers."""

    __slots__ = ("_handler", "_name", "_target")
    _handler: Handler
    _name: str
    _target: Any

    def __init__(self, handler: Handler, name: str, target: nn.Module) -> None:
        for slot, value in zip(self.__slots__, (handler, name, target), strict=True):
            object.__setattr__(self, slot, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handler.call(self._name, self._target, args, kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name, MISSING)
        member = getattr(type(self._target), name, None)
        if isinstance(member, property) and not isinstance(value, Tensor):
            return member.__get__(self)  # What the property uses is seen too.
        if name in _TABLES:
            return {key: _through(self._handler, f"{self._name}.{key}", entry) for key, entry in value.items()}
        if isinstance(value, MethodType) and value.__self__ is self._target:
            return MethodType(value.__func__, self)  # What the method then uses is seen too.
        value = _through(self._handler, f"{self._name}.{name}", value)
        return getattr(self._target, name) if value is MISSING else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._handler.assigned(f"{self._name}.{name}", value)
        setattr(self._target, name, value)

    def __bool__(self) -> bool:
        return bool(self._target)

    def __len__(self) -> int:
        return len(self._target)

    def __contains__(self, key: Any) -> bool:
        return key in self._target

    def __iter__(self) -> Iterator[Any]:
        return type(self._target).__iter__(self)

    def __getitem__(self, key: Any) -> Any:
        return type(self._target).__getitem__(self, key)


@contextmanager
def proxied(
    root: nn.Module, whole: nn.Module, units: Iterable[str], own: Container[str], handler: Handler
) -> Iterator[None]:
    """Put a proxy in each unit's place in ``root``: to its ``own`` units, and to those of ``whole`` for the rest."""
    leaves: dict[str, set[str]] = {}
    for unit in units:
        path, _, leaf = unit.rpartition(".")
        leaves.setdefault(path, set()).add(leaf)
    parents = [(path, root.get_submodule(path), whole.get_submodule(path)) for path in leaves]
    saved = [(parent, table, vars(parent)[table]) for _, parent, _ in parents for table in _TABLES[:2]]
    try:
        for path, parent, complete in parents:
            for table in _TABLES[:2]:
                entries = {**vars(complete)[table], **{k: v for k, v in vars(parent)[table].items() if v is not None}}
                for leaf in leaves[path] & entries.keys():
                    name = f"{path}.{leaf}" if path else leaf
                    entries[leaf] = _through(handler, name, vars(parent if name in own else complete)[table][leaf])
                vars(parent)[table] = entries
        yield
    finally:
        for parent, table, entries in saved:
            vars(parent)[table] = entries


def _through(handler: Handler, name: str, value: Any) -> Any:
    return ModuleProxy(handler, name, value) if isinstance(value, nn.Module) else handler.attribute(name, value)
