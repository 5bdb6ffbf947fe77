"""A copy of the model that has no weights, and tells what its modules would return."""

import re
from collections import deque
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map

from stagewise.pipeline.autoforward.checks.bytecode import CodeUse, scan_code
from stagewise.pipeline.autoforward.placeholder import PLAIN, Unsplittable, on_meta, tensors_in
from stagewise.pipeline.structure import Copier, like
from stagewise.pipeline.units import unit_around

_POSITION = re.compile(r"(idx|index|_id|number)$")
_REMEMBERED = 4096


class MetaCopy:
    """The units are on the meta device. The buffers between them are copies on the CPU, so that code can run."""

    def __init__(self, model: nn.Module, units: Collection[str]) -> None:
        self.model = Copier(lambda tensor: like(tensor, on_meta(tensor))).whole(model)
        self._builds: dict[str, object] = {}
        self._outputs: dict[object, Any] = {}
        self._fill(self.model, model, "", units)
        modules = self.model.named_modules(remove_duplicate=False)
        self._units = {name: module for name, module in modules if name in units}
        self._code_uses: dict[str, CodeUse] = {}

    def may_assign(self, attribute: str) -> bool:
        """Whether a call of its unit may give ``attribute`` a value that this copy does not have."""
        return attribute.rpartition(".")[2] in self._code_use(attribute).assigned

    def may_fill(self, attribute: str, value: Any) -> bool:
        """Whether ``value`` is a container that a call of its unit has in hand, or an object that it may assign to."""
        code = self._code_use(attribute)
        is_open = isinstance(value, list | dict | set | deque) or code.assigned & set(getattr(value, "__dict__", ()))
        return bool(is_open) and attribute.rpartition(".")[2] in code.mentioned

    def cast(self, old: torch.dtype, new: torch.dtype) -> None:
        """Follow a part that was cast after the split."""
        self.model._apply(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor)
        self._outputs.clear()

    def predict(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the output of a call, as meta tensors. Of a stack of equal layers, only the first is run."""
        leaves, structure = tree_flatten(inputs := tree_map(on_meta, (args, kwargs)))
        if name not in self._builds:
            self._builds[name] = name.rpartition(".")[0], _build(module)
        key = self._builds[name], structure, tuple(map(_form, leaves))
        if key in self._outputs:
            return self._outputs[key]
        given, kept = _contents(inputs), _contents([vars(inner) for inner in module.modules()], depth=2)
        with torch.no_grad(), torch.device("meta"):
            output = module(*inputs[0], **inputs[1])
        if _contents(inputs) - given - _contents(output):
            raise left_in_argument(name)
        # A module that keeps a result as an attribute has to be run each time, as its parent may look there.
        if _contents([vars(inner) for inner in module.modules()], depth=2) == kept:
            if len(self._outputs) >= _REMEMBERED:
                self._outputs.clear()
            self._outputs[key] = output
        return output

    def _code_use(self, name: str) -> CodeUse:
        unit = unit_around(name, self._units)
        if unit not in self._code_uses:
            self._code_uses[unit] = scan_code(self._units[unit].modules() if unit else ())
        return self._code_uses[unit]

    def _fill(self, meta: nn.Module, module: nn.Module, prefix: str, units: Collection[str]) -> None:
        for table, originals in ((meta._buffers, module._buffers), (vars(meta), vars(module))):
            table.update({name: _on_cpu(value) for name, value in originals.items() if isinstance(value, torch.Tensor)})
        for name, child in meta._modules.items():
            if child is not None and prefix + name not in units:
                self._fill(child, module.get_submodule(name), f"{prefix}{name}.", units)
            elif child is not None:
                for inner in child.modules():  # The user's hooks expect data.
                    inner._forward_pre_hooks.clear()
                    inner._forward_hooks.clear()


def left_in_argument(name: str) -> Unsplittable:
    return Unsplittable(f"{name!r} leaves a result in one of its arguments, where no later stage would find it")


def assumed_output(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """For a layer that cannot run without data, as one that routes tokens to experts: it keeps the shape."""
    return on_meta(tensors_in((args, kwargs))[0])


def assumed_attribute() -> torch.Tensor:
    """For what a layer may assign to an attribute: a scalar, such as an auxiliary loss."""
    return torch.empty((), device="meta")


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().to("cpu", copy=True)


def _form(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype
    return repr(leaf) if isinstance(leaf, PLAIN) else type(leaf)


def _build(module: nn.Module) -> object:
    """What decides the shape of a module's output: everything but its weights' values and its place in a stack."""
    return tuple(
        (
            type(inner),
            inner.extra_repr(),
            tuple(map(_form, inner._parameters.values())),
            repr(
                {k: v for k, v in vars(inner).items() if isinstance(v, int | str | tuple) and not _POSITION.search(k)}
            ),
        )
        for inner in module.modules()
    )


def _contents(value: Any, depth: int = 6) -> set[tuple[int, int]]:
    """The identity and version of each tensor that can be reached from ``value``."""
    if isinstance(value, torch.Tensor):
        return {(id(value), 0 if value.is_inference() else value._version)}
    if depth == 0 or isinstance(value, (*PLAIN, type, nn.Module)):
        return set()
    if not isinstance(value, list | tuple | set):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return {found for item in value for found in _contents(item, depth - 1)}
