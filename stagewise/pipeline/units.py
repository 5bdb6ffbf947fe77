"""Where a module tree can be cut: its units, and which of them are layers."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

from torch import nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass(frozen=True)
class Unit:
    """The smallest thing that the planner gives to a stage: a module, or a parameter of a split parent."""

    name: str
    is_layer: bool


def find_units(model: nn.Module) -> list[Unit]:
    """Return the units in the order of their registration.

    The layers are the entries of the model's stacks of blocks. A model with no such stack falls back on any
    container, and a model with no container on its children.
    """
    for is_stack in (_is_stack_of_blocks, _is_container_of_several):
        if _holds(model, is_stack):
            return list(_walk(model, "", is_stack))
    return list(_children_as_layers(model, ""))


def has_state(module: nn.Module) -> bool:
    """Whether ``module`` adds a key to a ``state_dict()``."""
    return any(
        any(parameter is not None for parameter in inner._parameters.values())
        or any(b is not None and name not in inner._non_persistent_buffers_set for name, b in inner._buffers.items())
        or type(inner).get_extra_state is not nn.Module.get_extra_state
        for inner in module.modules()
    )


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def is_norm(module: object) -> bool:
    # Every library has its own RMSNorm, and they share no base class.
    return "Norm" in type(module).__name__


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike ``named_children()``, this keeps every name of a module that is registered twice."""
    return {name: child for name, child in module._modules.items() if child is not None}


def unit_around(name: str, units: Container[str]) -> str:
    """The unit that ``name`` is, or lies in; empty if there is none."""
    while name and name not in units:
        name = name.rpartition(".")[0]
    return name


def parents_of(names: Iterable[str]) -> set[str]:
    """Every module above one of ``names``. The root is ``""``."""
    found = {""}
    for name in names:
        while (name := name.rpartition(".")[0]) not in found:
            found.add(name)
    return found


def _walk(parent: nn.Module, prefix: str, is_stack: Callable[[nn.Module], bool]) -> Iterator[Unit]:
    layers = _layers_of(parent) if is_stack(parent) else set()
    yield from _own_parameters(parent, prefix)
    for name, child in children(parent).items():
        # A stack inside a block (its experts, its feed-forward) is the block's own business.
        nested = isinstance(child, CONTAINERS) and is_stack(child) if name in layers else _holds(child, is_stack)
        if nested:
            yield from _walk(child, f"{prefix}{name}.", is_stack)
        elif has_state(child) or isinstance(parent, nn.Sequential | nn.ModuleList):
            yield Unit(prefix + name, name in layers)


def _children_as_layers(parent: nn.Module, prefix: str) -> Iterator[Unit]:
    stateful = _stateful(parent)
    yield from _own_parameters(parent, prefix)
    for name, child in stateful.items():
        if len(stateful) == 1 and _stateful(child):
            yield from _children_as_layers(child, f"{prefix}{name}.")
        else:
            yield Unit(prefix + name, is_layer=True)


def _own_parameters(parent: nn.Module, prefix: str) -> list[Unit]:
    return [Unit(prefix + name, is_layer=False) for name, value in parent._parameters.items() if value is not None]


def _layers_of(stack: nn.Module) -> set[str]:
    """A ``Sequential`` may hold the embedding before its blocks, and the head after them."""
    entries = _stateful(stack)
    names = list(entries)
    blocks = [position for position, entry in enumerate(entries.values()) if _is_block(entry)]
    if isinstance(stack, nn.Sequential) and len(blocks) > 1:
        return set(names[blocks[0] : blocks[-1] + 1])
    return set(names)


def _is_stack_of_blocks(module: nn.Module) -> bool:
    if not isinstance(module, CONTAINERS) or not (entries := _stateful(module)):
        return False
    if isinstance(module, nn.ModuleList):
        return True
    alike = len(entries) > 1 and len({_build(entry) for entry in entries.values()}) == 1
    if isinstance(module, nn.ModuleDict):
        return alike or all(name.isdigit() for name in entries)
    return alike or sum(map(_is_block, entries.values())) > 1


def _is_container_of_several(module: nn.Module) -> bool:
    return isinstance(module, CONTAINERS) and len(_stateful(module)) > 1


def _is_block(module: nn.Module) -> bool:
    return bool(_stateful(module))


def _build(module: nn.Module) -> tuple[object, ...]:
    return type(module), *(parameter.shape for parameter in module.parameters())


def _holds(module: nn.Module, is_stack: Callable[[nn.Module], bool]) -> bool:
    return any(map(is_stack, module.modules()))


def _stateful(parent: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in children(parent).items() if has_state(child)}
