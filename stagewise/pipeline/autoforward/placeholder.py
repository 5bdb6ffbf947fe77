"""A tensor whose data is on another stage.

Whatever is computed from it is absent too, and its values cannot be read. So a stage either computes what the
whole model computes, or fails: there is no dummy data that could reach a result.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

PLAIN = (type(None), bool, int, float, str, slice, torch.dtype, torch.device, torch.Size)
_PLACE = frozenset({"device", "is_cpu", "is_cuda", "is_meta", "get_device"})
_FORM = frozenset({"shape", "size", "ndim", "dim", "numel", "dtype", "type", "is_floating_point", "__len__", "unbind"})
_VALUES = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
    | {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__"}
)
_FACTORIES = frozenset(
    {"empty_like", "zeros_like", "ones_like", "full_like"}
    | {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
)
_LIKE_OTHER = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_IN_PLACE = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"})


class Unstageable(Exception):
    """The forward does something that its stages cannot. The message is a clause that says what."""


class ShapesNeeded(Unstageable):
    """The forward asks for something that only a run with shapes can tell."""


class Witness(Protocol):
    """The run that a value belongs to."""

    device: torch.device

    def computed(self, operands: Sequence[torch.Tensor], results: Sequence["Absent"]) -> None:
        """Hear of an operation on absent values."""

    def escaped(self, values: Sequence["Absent"], how: str) -> None:
        """Hear that the data of ``values`` is wanted where no absent tensor can stand for it."""


class Absent(torch.Tensor):
    """Stands for a tensor of another stage, and for the real one once that has arrived."""

    witness: Witness
    origin: str
    """For messages, such as "the output of 'embed'"."""
    twin: torch.Tensor | None
    """A meta tensor of the same shape and dtype, in a run that tracks shapes."""
    arrived: torch.Tensor | None

    @staticmethod
    def of(witness: Witness, origin: str, twin: torch.Tensor | None) -> "Absent":
        value = torch.Tensor._make_wrapper_subclass(Absent, (), device=witness.device)
        value.witness, value.origin, value.twin, value.arrived = witness, origin, twin, None
        return value

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.origin}, on another stage>"

    def __format__(self, _: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_arrivals((args, kwargs or {}))
        absent = absent_in((args, kwargs))
        return _apply(func, args, kwargs, absent) if absent else func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unstageable(f"it hands a tensor of another stage to {func}, out of Python's sight")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def absent_in(tree: Any) -> list[Absent]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Absent)]


def with_arrivals(tree: Any) -> Any:
    """Replace the absent tensors whose data has arrived. A tree that has none is returned as it is."""
    if not any(value.arrived is not None for value in absent_in(tree)):
        return tree
    return tree_map_only(Absent, lambda value: value if value.arrived is None else value.arrived, tree)


def on_meta(leaf: Any) -> Any:
    if isinstance(leaf, Absent):
        return leaf.twin
    if isinstance(leaf, torch.Tensor):
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
    return torch.device("meta") if isinstance(leaf, torch.device) else leaf


def _apply(func: Callable[..., Any], args: Any, kwargs: Any, absent: list[Absent]) -> Any:
    witness, first = absent[0].witness, args[0] if args else None
    is_property = func.__name__ == "__get__"
    name = func.__self__.__name__ if is_property else func.__name__  # type: ignore[attr-defined]
    if name in _PLACE:
        return func(torch.empty(0, device=witness.device))
    if name in ("cpu", "cuda"):
        return first
    into_real = isinstance(first, torch.Tensor) and not isinstance(first, Absent)
    form_only = name in _FACTORIES or (into_real and name in _LIKE_OTHER)
    writes = into_real and (name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
    result: Any
    if any(value.twin is None for value in absent):
        if form_only or writes or name in _FORM | _VALUES or (is_property and name not in ("T", "mT", "data")):
            raise ShapesNeeded(f"it asks for {name} of {absent[0].origin}")
        result = Absent.of(witness, absent[0].origin, None)
    elif name in _FACTORIES and absent_in((args[1:], {k: v for k, v in kwargs.items() if k != "input"})):
        result = _filled(func, name, args, kwargs, absent)
    elif form_only:
        return _call(func, args, kwargs, _zeros)
    elif writes or "out" in kwargs:
        witness.escaped(absent, "writes, into a tensor that it made itself,")
        return first
    else:
        result = _shaped(func, name, args, kwargs, absent)
    if absent_in(result) or name == "__setitem__":
        witness.computed(tensors_in((args, kwargs)), absent_in(result))
    return result


def _filled(func: Callable[..., Any], name: str, args: Any, kwargs: Any, absent: list[Absent]) -> Absent:
    """A factory that takes more from absent tensors than a form to imitate: its contents, or its size."""
    witness = absent[0].witness
    if name not in ("full_like", "new_tensor") and (sizes := absent_in(_size(name, args, kwargs))):
        witness.escaped(sizes, "reads the values of")
    return Absent.of(witness, absent[-1].origin, on_meta(_call(func, args, kwargs, _zeros)))


def _size(name: str, args: Any, kwargs: Any) -> Any:
    return args[1:2] if name == "new_full" else args[1:], kwargs.get("size")


def _shaped(func: Callable[..., Any], name: str, args: Any, kwargs: Any, absent: list[Absent]) -> Any:
    witness, known = absent[0].witness, {id(value.twin): value for value in absent}
    if name == "to":
        args, kwargs = tree_map_only(str, torch.device, (args, kwargs))
    try:
        if name in _VALUES:
            raise NotImplementedError
        result = _call(func, args, kwargs, on_meta)
    except RuntimeError:  # The result, or its shape, depends on the data. A real mistake is raised again below.
        witness.escaped(absent, "reads the values of")
        result = tree_map(on_meta, _call(func, args, kwargs, _zeros))

    def wrap(twin: torch.Tensor) -> Absent:
        return known[id(twin)] if id(twin) in known else Absent.of(witness, absent[0].origin, twin)

    return tree_map_only(torch.Tensor, wrap, result) if tensors_in(result) else result


def _call(func: Callable[..., Any], args: Any, kwargs: Any, convert: Callable[[Any], Any]) -> Any:
    args, kwargs = tree_map_only((torch.Tensor, torch.device), convert, (args, kwargs))
    return func(*args, **kwargs)


def _zeros(leaf: Any) -> Any:
    if not isinstance(leaf, Absent) or leaf.twin is None:
        return leaf
    return torch.zeros((), dtype=leaf.twin.dtype, device=leaf.witness.device).expand(leaf.twin.shape)
