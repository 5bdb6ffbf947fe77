"""A tensor whose data is on another stage.

Whatever is computed from it is a placeholder too, and its values cannot be read. So a stage either computes what
the whole model computes, or fails: there is no dummy data that could reach a result.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from stagewise._torch import tensor_without_data, tree_leaves, tree_map, tree_map_only

PLAIN = (type(None), bool, int, float, str, slice, torch.dtype, torch.device, torch.Size)
PLACE = frozenset({"device", "is_cpu", "is_cuda", "is_meta", "get_device"})
_FORM = frozenset({"shape", "size", "ndim", "dim", "numel", "dtype", "type", "is_floating_point", "__len__", "unbind"})
_VALUES = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
    | {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__"}
)
FACTORIES = frozenset(
    {"empty_like", "zeros_like", "ones_like", "full_like"}
    | {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
)
LIKE_OTHER = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_IN_PLACE = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"})


class Unsplittable(Exception):
    """The forward does something that its stages cannot. The message is a clause that says what."""


class ShapesNeeded(Unsplittable):
    """The forward asks for something that only a run with shapes can tell."""


class Observer(Protocol):
    """The run that a value belongs to."""

    device: torch.device

    def computed(self, operands: Sequence[torch.Tensor], results: Sequence["Placeholder"]) -> None:
        """Hear of an operation on placeholders."""

    def escaped(self, values: Sequence["Placeholder"], how: str) -> None:
        """Hear that the data of ``values`` is wanted where no placeholder can stand for it."""


class Placeholder(torch.Tensor):
    """Stands for a tensor of another stage, and for the real one once that has been received."""

    observer: Observer
    origin: str
    """For messages, such as "the output of 'embed'"."""
    meta: torch.Tensor | None
    """A meta tensor of the same shape and dtype, in a run that tracks shapes."""
    received: torch.Tensor | None

    @staticmethod
    def of(observer: Observer, origin: str, meta: torch.Tensor | None) -> "Placeholder":
        value = tensor_without_data(Placeholder, observer.device)
        value.observer, value.origin, value.meta, value.received = observer, origin, meta, None
        return value

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.origin}, on another stage>"

    def __format__(self, _: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_received((args, kwargs or {}))
        operands = placeholders_in((args, kwargs))
        return _apply(func, args, kwargs, operands) if operands else func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unsplittable(f"it hands a tensor of another stage to {func}, out of Python's sight")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """It runs for every operation between the units, and pytree takes several times as long for a call's arguments."""
    found = []
    for entry in tree.values() if type(tree) is dict else tree if type(tree) in (tuple, list) else [tree]:
        if isinstance(entry, torch.Tensor):
            found.append(entry)
        elif type(entry) in (tuple, list, dict):
            found += tensors_in(entry)
        elif not isinstance(entry, PLAIN):
            found += [leaf for leaf in tree_leaves(entry) if isinstance(leaf, torch.Tensor)]
    return found


def placeholders_in(tree: Any) -> list[Placeholder]:
    return [leaf for leaf in tensors_in(tree) if isinstance(leaf, Placeholder)]


def with_received(tree: Any) -> Any:
    """Replace the placeholders whose data has been received. A tree that has none is returned as it is."""
    if not any(value.received is not None for value in placeholders_in(tree)):
        return tree
    return tree_map_only(Placeholder, lambda value: value if value.received is None else value.received, tree)


def is_immutable(value: Any) -> bool:
    """Whether it is no container or object in which a module could leave something."""
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return isinstance(value, (*PLAIN, torch.Tensor))


def on_meta(leaf: Any) -> Any:
    if isinstance(leaf, Placeholder):
        return leaf.meta
    if isinstance(leaf, torch.Tensor):
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
    return torch.device("meta") if isinstance(leaf, torch.device) else leaf


def _apply(func: Callable[..., Any], args: Any, kwargs: Any, operands: list[Placeholder]) -> Any:
    observer, first = operands[0].observer, args[0] if args else None
    is_property = func.__name__ == "__get__"
    name = func.__self__.__name__ if is_property else func.__name__  # type: ignore[attr-defined]
    if name in PLACE:
        return func(torch.empty(0, device=observer.device))
    if name in ("shape", "ndim", "dtype") and operands[0].meta is not None:
        return func(operands[0].meta)
    if name in ("cpu", "cuda"):
        return first
    into_real = isinstance(first, torch.Tensor) and not isinstance(first, Placeholder)
    form_only = name in FACTORIES or (into_real and name in LIKE_OTHER)
    writes = into_real and (name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
    result: Any
    if any(value.meta is None for value in operands):
        if form_only or writes or name in _FORM | _VALUES or (is_property and name not in ("T", "mT", "data")):
            raise ShapesNeeded(f"it asks for {name} of {operands[0].origin}")
        result = Placeholder.of(observer, operands[0].origin, None)
    elif name in FACTORIES and placeholders_in((args[1:], {k: v for k, v in kwargs.items() if k != "input"})):
        result = _filled(func, name, args, kwargs, operands)
    elif form_only:
        return _call(func, args, kwargs, _zeros)
    elif writes or "out" in kwargs:
        observer.escaped(operands, "writes, into a tensor that it made itself,")
        return first
    else:
        result = _shaped(func, name, args, kwargs, operands)
    if placeholders_in(result) or name == "__setitem__":
        observer.computed(tensors_in((args, kwargs)), placeholders_in(result))
    return result


def _filled(func: Callable[..., Any], name: str, args: Any, kwargs: Any, operands: list[Placeholder]) -> Placeholder:
    """A factory that takes more from placeholders than a form to imitate: its contents, or its size."""
    observer = operands[0].observer
    if name not in ("full_like", "new_tensor") and (sizes := placeholders_in(_size(name, args, kwargs))):
        observer.escaped(sizes, "reads the values of")
    return Placeholder.of(observer, operands[-1].origin, on_meta(_call(func, args, kwargs, _zeros)))


def _size(name: str, args: Any, kwargs: Any) -> Any:
    return args[1:2] if name == "new_full" else args[1:], kwargs.get("size")


def _shaped(func: Callable[..., Any], name: str, args: Any, kwargs: Any, operands: list[Placeholder]) -> Any:
    observer, known = operands[0].observer, {id(value.meta): value for value in operands}
    if name == "to":
        args, kwargs = tree_map_only(str, torch.device, (args, kwargs))
    try:
        if name in _VALUES:
            raise NotImplementedError
        result = _call(func, args, kwargs, on_meta)
    except RuntimeError:  # The result, or its shape, depends on the data. A real mistake is raised again below.
        observer.escaped(operands, "reads the values of")
        result = tree_map(on_meta, _call(func, args, kwargs, _zeros))

    def wrap(meta: torch.Tensor) -> Placeholder:
        return known[id(meta)] if id(meta) in known else Placeholder.of(observer, operands[0].origin, meta)

    return tree_map_only(torch.Tensor, wrap, result) if tensors_in(result) else result


def _call(func: Callable[..., Any], args: Any, kwargs: Any, convert: Callable[[Any], Any]) -> Any:
    args, kwargs = tree_map_only((torch.Tensor, torch.device), convert, (args, kwargs))
    return func(*args, **kwargs)


def _zeros(leaf: Any) -> Any:
    if not isinstance(leaf, Placeholder) or leaf.meta is None:
        return leaf
    return torch.zeros((), dtype=leaf.meta.dtype, device=leaf.observer.device).expand(leaf.meta.shape)
