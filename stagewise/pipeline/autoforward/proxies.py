"""Proxies that stand in the units' places while a forward runs, so that every use of a unit is seen."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType, SimpleNamespace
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

    __slots__ = ("_constants", "_handler", "_name", "_target")
    _constants: dict[str, Any] | None
    """The answers for plain attributes, in a proxy that serves many calls."""
    _handler: Handler
    _name: str
    _target: Any

    def __init__(self, handler: Handler, name: str, target: nn.Module, constants: dict[str, Any] | None = None) -> None:
        for slot, value in zip(self.__slots__, (constants, handler, name, target), strict=True):
            object.__setattr__(self, slot, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handler.call(self._name, self._target, args, kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        if self._constants and name in self._constants:
            return self._constants[name]
        value = getattr(self._target, name, MISSING)
        member = getattr(type(self._target), name, None)
        if isinstance(member, property) and not isinstance(value, Tensor):
            return member.__get__(self)  # What the property uses is seen too.
        if name in _TABLES:
            return {key: _through(self._handler, f"{self._name}.{key}", entry) for key, entry in value.items()}
        if isinstance(value, MethodType) and value.__self__ is self._target:
            return MethodType(value.__func__, self)  # What the method then uses is seen too.
        value = _through(self._handler, f"{self._name}.{name}", value)
        if self._constants is not None and name != "training" and type(value) in (str, int, float, bool):
            self._constants[name] = value
        return getattr(self._target, name) if value is MISSING else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._handler.assigned(f"{self._name}.{name}", value)
        setattr(self._target, name, _without_proxies(value))
        if self._constants:
            self._constants.clear()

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


class Proxies:
    """A proxy for each unit: for the ``own`` units of a part, and for those of the ``whole`` model in the gaps.

    The latter are made once, so what a call costs here does not grow with the layers of other stages. With
    ``keep_constants`` they ask the handler only once for each plain attribute.
    """

    def __init__(
        self, whole: nn.Module, units: Iterable[str], own: Container[str], keep_constants: bool = True
    ) -> None:
        self._relay: Any = SimpleNamespace()
        self._parents: dict[str, _Parent] = {}
        for unit in units:
            path, _, leaf = unit.rpartition(".")
            if path not in self._parents:
                complete = whole.get_submodule(path)
                self._parents[path] = _Parent(dict(complete._modules), complete._parameters)
            parent = self._parents[path]
            if unit in own:
                parent.own[leaf] = unit
            elif (module := parent.modules.get(leaf)) is not None:
                parent.modules[leaf] = ModuleProxy(self._relay, unit, module, constants={} if keep_constants else None)
                parent.other_modules.add(leaf)
            else:
                parent.other_parameters[leaf] = unit

    @contextmanager
    def installed(self, root: nn.Module, handler: Handler) -> Iterator[None]:
        """Put them in the units' places in ``root``, for as long as the block runs."""
        modules = [root.get_submodule(path) for path in self._parents]
        saved = [(module, type(module), module._modules, module._parameters) for module in modules]
        vars(self._relay).update(call=handler.call, attribute=handler.attribute, assigned=handler.assigned)
        try:
            for module, parent in zip(modules, self._parents.values(), strict=True):
                vars(module).update(parent.tables(module, handler))
                if type(module) is nn.ModuleList:
                    module.__class__ = _ProxyList
            yield
        finally:
            vars(self._relay).clear()
            for module, kind, children, parameters in saved:
                vars(module).update(_modules=children, _parameters=parameters)
                if kind is nn.ModuleList:
                    module.__class__ = kind


@dataclass
class _Parent:
    """A module above units. ``modules`` and ``parameters`` are the whole model's; the rest name its units."""

    modules: dict[str, Any]
    parameters: dict[str, Any]
    own: dict[str, str] = field(default_factory=dict)
    other_modules: set[str] = field(default_factory=set)
    other_parameters: dict[str, str] = field(default_factory=dict)

    def tables(self, module: nn.Module, handler: Handler) -> dict[str, dict[str, Any]]:
        """What ``module`` holds is looked up anew, as it may have been wrapped or sharded since the last call."""
        children, parameters = dict(self.modules), dict(self.parameters)
        for leaf in module._modules.keys() - self.other_modules:
            if module._modules[leaf] is not None:
                children[leaf] = module._modules[leaf]
        parameters.update({leaf: value for leaf, value in module._parameters.items() if value is not None})
        for leaf, name in (self.own | self.other_parameters).items():
            table = children if leaf in children else parameters
            table[leaf] = _through(handler, name, table[leaf])
        return {"_modules": children, "_parameters": parameters}


class _ProxyList(nn.ModuleList):
    """torch registers each entry of a slice anew, and transformers loops over ``self.layers[:count]``."""

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        sliced, entries = nn.ModuleList(), list(self._modules.values())[index]
        sliced._modules.update(zip(map(str, range(len(entries))), entries, strict=True))
        return sliced


def _without_proxies(value: Any) -> Any:
    """A forward may build a module around others, as BigBird does. A proxy must not outlast the forward in it."""
    if type(value) is ModuleProxy:
        return value._target
    if isinstance(value, nn.Module):
        value._modules.update({name: _without_proxies(child) for name, child in value._modules.items()})
    return value


def _through(handler: Handler, name: str, value: Any) -> Any:
    return ModuleProxy(handler, name, value) if isinstance(value, nn.Module) else handler.attribute(name, value)
