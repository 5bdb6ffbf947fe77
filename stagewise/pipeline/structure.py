"""Copies of a module tree's structure: new modules around the same tensors, with some left out."""

import copy
from collections.abc import Callable, Collection, Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn

from stagewise.pipeline.ownership import check_names
from stagewise.pipeline.units import CONTAINERS, has_state, parents_of

Convert = Callable[[torch.Tensor], torch.Tensor]

MODULE_INTERNALS = frozenset(vars(nn.Module()))


def keep_modules(model: nn.Module, names: Iterable[str]) -> nn.Module:
    """Return an instance of the model's class that holds only ``names`` and their parents' buffers.

    The other children are ``None``, or gone from their ``ModuleDict`` or ``Sequential``. The copy's tensors share
    memory with the model's but are objects of their own, so ``to_empty`` and ``to`` leave the model as it was.
    """
    kept = list(names)
    check_names(model, kept)
    return Copier(lambda tensor: like(tensor, tensor.detach())).pruned(model, set(kept), parents_of(kept))


def like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """``data`` in the role of ``original``: a parameter if that is one, as trainable, with the same attributes."""
    if not isinstance(original, nn.Parameter):
        return data
    parameter = nn.Parameter(data, original.requires_grad)
    vars(parameter).update(vars(original) | vars(parameter))
    return parameter


class Copier:
    """Makes one copy. What is one object in the original, be it a module, a tensor or a list, is one object in it."""

    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        self._copies: dict[int, Any] = {}

    def whole(self, module: nn.Module) -> nn.Module:
        if id(module) not in self._copies:
            twin = self._copies[id(module)] = self._shell(module)
            twin._parameters.update({name: self._tensor(p) for name, p in module._parameters.items()})
            twin._modules.update({n: None if c is None else self.whole(c) for n, c in module._modules.items()})
        return self._copies[id(module)]

    def pruned(
        self,
        module: nn.Module,
        kept: Collection[str],
        parents: Collection[str],
        elsewhere: Collection[str] = (),
        prefix: str = "",
    ) -> nn.Module:
        """Copy ``kept``, the ``parents`` above them, and the modules without state that are not ``elsewhere``."""
        twin = self._shell(module)
        for name, parameter in module._parameters.items():
            twin._parameters[name] = self._tensor(parameter) if prefix + name in kept else None
        for name, child in module._modules.items():
            path = prefix + name
            if child is None:
                continue
            if path in parents and path not in kept:
                twin._modules[name] = self.pruned(child, kept, parents, elsewhere, f"{path}.")
            elif path in kept or not (path in elsewhere or has_state(child)):
                twin._modules[name] = self.whole(child)
            else:
                _leave_out(twin, name)
        return twin

    def _shell(self, module: nn.Module) -> nn.Module:
        """A module of the same class with its own tables of children, tensors and hooks."""
        twin = object.__new__(type(module))
        for name, value in vars(module).items():
            is_table = name in MODULE_INTERNALS and isinstance(value, dict | set)
            vars(twin)[name] = copy.copy(value) if is_table else self._attribute(value, module, twin)
        vars(twin).pop("_compiled_call_impl", None)  # Module.compile() bound it to the original.
        twin._buffers.update({name: self._tensor(buffer) for name, buffer in module._buffers.items()})
        for key, hook in module._load_state_dict_pre_hooks.items():
            if getattr(hook, "with_module", False):  # It holds a weak reference to its module.
                twin._load_state_dict_pre_hooks[key] = type(hook)(hook.hook, twin)  # type: ignore[attr-defined,misc]
        return twin

    def _attribute(self, value: Any, module: nn.Module, twin: nn.Module) -> Any:
        if isinstance(value, dict | list | set):
            return self._copies.setdefault(id(value), copy.copy(value))
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, twin)
        return self._tensor(value) if isinstance(value, torch.Tensor) else value

    def _tensor(self, tensor: torch.Tensor | None) -> Any:
        if tensor is not None and id(tensor) not in self._copies:
            self._copies[id(tensor)] = self._convert(tensor)
        return self._copies.get(id(tensor))


def _leave_out(parent: nn.Module, name: str) -> None:
    child = parent._modules[name]
    if isinstance(child, CONTAINERS) and not isinstance(parent, CONTAINERS) and _is_iterated(child):
        empty = parent._modules[name] = Copier(torch.Tensor.detach)._shell(child)
        empty._parameters.update(dict.fromkeys(empty._parameters))
        empty._buffers.clear()
        for entry in list(empty._modules):
            _leave_out(empty, entry)
    elif isinstance(parent, nn.ModuleDict | nn.Sequential):
        del parent._modules[name]
    else:
        parent._modules[name] = None  # In a ModuleList this keeps the numbers of the entries after it.


def _is_iterated(container: nn.Module) -> bool:
    """Code loops over these without asking whether they are ``None``, whereas a ``Sequential`` is called."""
    return not isinstance(container, nn.Sequential)
