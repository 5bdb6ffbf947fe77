"""A copy of the model that has no weights, and tells what its modules would return."""

import copy
import re
import traceback
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stagewise._torch import tree_flatten, tree_leaves, tree_map, tree_map_only, version_of
from stagewise.pipeline.autoforward.checks.bytecode import CodeUse, scan_code
from stagewise.pipeline.autoforward.placeholder import PLAIN, Unsplittable, on_meta, tensors_in
from stagewise.pipeline.autoforward.slots import Entry, dicts_in, entries_of, is_dict
from stagewise.pipeline.structure import Copier, like
from stagewise.pipeline.units import unit_around

_POSITION = re.compile(r"(idx|index|_id|number)$")
_REMEMBERED = 4096


@dataclass(frozen=True)
class Prediction:
    """What one call of a module does. Its tensors are on the meta device."""

    output: Any
    writes: Mapping[Entry, Any] = field(default_factory=dict)
    """The tensors that it puts in the dicts among its arguments."""
    is_repeatable: bool = True
    """Not if it keeps a result as an attribute: it then has to run each time, as its parent may look there."""
    is_approximate: bool = False
    """Whether a module inside it needs data, and was taken to keep its input's shape."""

    def write(self, args: Sequence[Any], kwargs: Mapping[str, Any], stand_in: Callable[[torch.Tensor], Any]) -> None:
        for entry, value in self.writes.items():
            dicts_in(args, kwargs)[entry.argument][entry.key] = tree_map_only(torch.Tensor, stand_in, value)


class MetaCopy:
    """The units are on the meta device. The buffers between them are copies on the CPU, so that code can run."""

    def __init__(self, model: nn.Module, units: Collection[str]) -> None:
        self.model = Copier(lambda tensor: like(tensor, on_meta(tensor))).whole(model)
        self._builds: dict[str, Hashable] = {}
        self._predictions: dict[Hashable, Prediction] = {}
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
        self._predictions.clear()

    def build_of(self, name: str) -> Hashable:
        """Equal for the modules of one stack whose outputs have equal shapes for equal inputs."""
        if name not in self._builds:
            unit = unit_around(name, self._units)
            module = self._units[unit].get_submodule(name[len(unit) + 1 :])
            self._builds[name] = name.rpartition(".")[0], _build(module)
        return self._builds[name]

    def predict(self, name: str, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Prediction:
        """Tell what a call does, in meta tensors. Of a stack of equal layers, only the first is run."""
        dicts = dicts_in(args, kwargs)
        leaves, structure = tree_flatten((args, kwargs, list(entries_of(dicts).items())))
        # What a layer puts in a dict may depend on its place in the stack.
        key = name if dicts else self.build_of(name), structure, tuple(_form(on_meta(leaf)) for leaf in leaves)
        if key in self._predictions:
            return self._predictions[key]
        prediction = _run_as_far_as_possible(name, module, args, kwargs)
        if prediction.is_repeatable:
            if len(self._predictions) >= _REMEMBERED:
                self._predictions.clear()
            self._predictions[key] = prediction
        return prediction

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


def _run_as_far_as_possible(name: str, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Prediction:
    """A layer's experts need data, and what else it returns or shares does not. So stub what fails, innermost first."""
    stubbed: dict[nn.Module, Any] = {}
    try:
        while True:
            try:
                return _run(name, module, args, kwargs, is_approximate=bool(stubbed))
            except Exception as error:
                inner = _failed_inside(module, error)
                if stubbed and isinstance(error, Unsplittable):  # Its own stage, which has data, will judge.
                    raise RuntimeError(f"{name!r} cannot run without data") from error
                if inner is None or inner in stubbed:
                    raise
                stubbed[inner] = vars(inner).get("forward")
                vars(inner)["forward"] = lambda *args, **kwargs: assumed_output(args, kwargs)
    finally:
        for inner, forward in stubbed.items():
            del vars(inner)["forward"]
            vars(inner).update({"forward": forward} if forward else {})


def _failed_inside(module: nn.Module, error: Exception) -> nn.Module | None:
    """The innermost module that was running. One of torch's own fails on a wrong input, not for want of data."""
    inside = {id(inner): inner for inner in module.modules() if inner is not module}
    running = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    inner = next((inside[key] for key in reversed(running) if key in inside), None)
    return None if type(inner).__module__.startswith("torch.nn.") else inner


def _run(
    name: str, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], is_approximate: bool
) -> Prediction:
    args = [_argument_on_meta(value) for value in args]
    kwargs = {key: _argument_on_meta(value) for key, value in kwargs.items()}
    dicts, attributes = dicts_in(args, kwargs), [vars(inner) for inner in module.modules()]
    entries, given, kept = entries_of(dicts), _contents((args, kwargs)), _contents(attributes, depth=2)
    with torch.no_grad(), torch.device("meta"):
        output = module(*args, **kwargs)
    writes = {e: value for e, value in entries_of(dicts).items() if value is not entries.get(e) and is_tensors(value)}
    if _contents((args, kwargs)) - given - _contents((output, writes)):
        raise left_in_argument(name)
    return Prediction(output, writes, _contents(attributes, depth=2) == kept, is_approximate)


def _argument_on_meta(value: Any) -> Any:
    if not is_dict(value):
        return tree_map(on_meta, value)
    copied = copy.copy(value)
    copied.update({key: tree_map(on_meta, entry) for key, entry in value.items()})
    return copied


def is_tensors(value: Any) -> bool:
    """Whether an entry of a dict can be sent. A number in it may depend on data, so no later stage would know it."""
    return bool(tensors_in(value)) and all(isinstance(leaf, torch.Tensor | None) for leaf in tree_leaves(value))


def left_in_argument(name: str) -> Unsplittable:
    return Unsplittable(f"{name!r} leaves a result in one of its arguments, where no later stage would find it")


def assumed_output(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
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


def _build(module: nn.Module) -> tuple[Any, ...]:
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
        return {(id(value), version_of(value))}
    if depth == 0 or isinstance(value, (*PLAIN, type, nn.Module)):
        return set()
    if not isinstance(value, list | tuple | set):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return {found for item in value for found in _contents(item, depth - 1)}
