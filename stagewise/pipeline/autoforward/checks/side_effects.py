"""What a unit leaves behind beside its output. Only the stage that really runs the unit can see that, so it checks."""

import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from stagewise._torch import version_of
from stagewise.pipeline.autoforward.checks.bytecode import Global, scan_code
from stagewise.pipeline.autoforward.placeholder import PLAIN, Placeholder, Unsplittable
from stagewise.pipeline.structure import MODULE_INTERNALS

_NOT_ENTERED = (*PLAIN, type, nn.Module, Placeholder, ModuleType, FunctionType, MethodType)
_DEPTH = 5


class Snapshot:
    """The state of the tensors, containers and objects that can be reached from some values."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._states: dict[int, tuple[Any, list[Any]]] = {}
        for _ in range(_DEPTH):
            found = {id(v): v for v in values if not isinstance(v, _NOT_ENTERED) and id(v) not in self._states}
            self._states.update({key: (value, _state(value)) for key, value in found.items()})
            values = [item for key in found for item in self._states[key][1]]

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._states

    def changed(self) -> list[Any]:
        return [value for value, state in self._states.values() if not _same(state, _state(value))]

    def tensors(self) -> set[tuple[int, int]]:
        """The identity and version of each."""
        return {(key, state[0]) for key, (value, state) in self._states.items() if isinstance(value, torch.Tensor)}


@dataclass(frozen=True)
class Watch:
    """What code on other stages relies on, and one unit must therefore leave as it is."""

    unit: str
    attributes: Collection[str]
    """By their names in the unsplit model."""
    variables: Collection[Global]

    @contextmanager
    def over(self, module: nn.Module) -> Iterator[None]:
        """Raise if the block changes any of it. ``module`` is the unit."""
        attributes = {name: (value := self._attribute(module, name), Snapshot([value])) for name in self.attributes}
        variables = {variable: Snapshot([_variable(variable)]) for variable in self.variables}
        yield
        for name, (value, before) in attributes.items():
            if before.changed() or not _same([value], [self._attribute(module, name)]):
                raise Unsplittable(f"{self.unit!r} changes {name!r}, which the other stages use and would not see")
        for variable, before in variables.items():
            # Tensors only: loggers and registries change as they are used.
            if Snapshot([_variable(variable)]).tensors() - before.tensors():
                raise Unsplittable(
                    f"{self.unit!r} leaves a tensor in the global {variable[1]!r}, where no later stage would find it"
                )

    def _attribute(self, module: nn.Module, name: str) -> Any:
        value: Any = module
        for leaf in name.removeprefix(f"{self.unit}.").split("."):
            value = getattr(value, leaf, None)
        return value


def find_watches(model: nn.Module, stage_of_unit: Mapping[str, int], read: Collection[str]) -> dict[str, Watch]:
    """Watch the attributes that are ``read``, and before the last stage what a unit shares with the code around it."""
    held = {name: attrgetter(name)(model) for name in stage_of_unit}
    units = {name: unit for name, unit in held.items() if isinstance(unit, nn.Module)}
    inside = {inner for unit in units.values() for inner in unit.modules()}
    parents = [module for module in model.modules() if module not in inside]
    around = scan_code(parents)
    shared = Snapshot(v for parent in parents for name, v in _attributes(parent).items() if name in around.mentioned)
    variables = Snapshot(map(_variable, around.variables))
    last, watches = max(stage_of_unit.values()), {}
    for name, unit in units.items():
        attributes = {attribute for attribute in read if attribute.startswith(f"{name}.")}
        used: list[Global] = []
        if stage_of_unit[name] < last:
            attributes.update(_names_of(shared, unit, name))
            used = sorted(v for v in scan_code(unit.modules()).variables if _variable(v) in variables)
        if attributes or used:
            watches[name] = Watch(name, sorted(attributes), used)
    return watches


def _names_of(shared: Snapshot, unit: nn.Module, prefix: str) -> Iterable[str]:
    """One name for each ``shared`` object that the unit holds."""
    return {
        id(value): f"{path}.{name}"
        for path, inner in unit.named_modules(prefix=prefix)
        for name, value in _attributes(inner).items()
        if value in shared and not isinstance(value, tuple | Enum)  # Equal constants are often one object.
    }.values()


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in (vars(module) | module._buffers).items() if name not in MODULE_INTERNALS}


def _variable(variable: Global) -> Any:
    return getattr(sys.modules.get(variable[0]), variable[1], None)


def _state(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [version_of(value)]
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*slots, *getattr(value, "__dict__", {}).values()]


def _same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(
        a is b or (isinstance(a, PLAIN) and type(a) is type(b) and a == b) for a, b in zip(old, new, strict=True)
    )
