"""What the code between the units sees in place of a tensor that not every stage can compute."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from stagewise._torch import tensor_without_data, tree_leaves, tree_map_only
from stagewise.pipeline.autoforward.placeholder import FACTORIES, LIKE_OTHER, PLACE, Unsplittable

Key = int | str
"""The number that the tape gives a computed tensor, or the name of a weight."""

FORM = PLACE | {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "dtype"}
FORM |= {"is_floating_point", "is_complex", "element_size", "itemsize", "is_xla", "is_mps", "is_xpu"}


class Form(NamedTuple):
    """All that is known of a tensor without its data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_host: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad)


class Operator(Protocol):
    """The run of the forward that a value belongs to."""

    device: torch.device
    is_over: bool

    def operate(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, values: list["Value"]) -> Any:
        """Answer an operation that needs the data of ``values``."""


class Value(torch.Tensor):
    """A unit's output or weight, or what was computed from one. Its run sees every use of its data.

    Autograd saves only the plain tensor inside. So a value lives exactly as long as the forward can still reach it,
    and the values that are alive at a boundary are those that must cross.
    """

    run: Operator
    key: Key
    origin: str
    """For messages, such as "the output of 'embed'"."""
    form: Form
    stage: int
    """The stage that holds it, if it is a weight; otherwise -1."""
    tensor: torch.Tensor | None
    """Its data, if this stage has it."""

    @staticmethod
    def of(run: Operator, key: Key, origin: str, form: Form, tensor: torch.Tensor | None, stage: int = -1) -> "Value":
        value = tensor_without_data(Value, run.device)
        vars(value).update(run=run, key=key, origin=origin, form=form, tensor=tensor, stage=stage)
        return value

    def present(self) -> torch.Tensor:
        if self.tensor is None:
            raise Unsplittable(f"it needs {self.origin}, which is on another stage")
        return self.tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.origin}, on another stage>" if self.tensor is None else repr(self.tensor)

    def __format__(self, _: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name == "requires_grad" and func.__name__ == "__get__":
            return args[0].form.requires_grad
        if name in FORM and args and isinstance(args[0], Value):
            return func(_zeros(args[0]), *args[1:], **kwargs)
        values = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Value)]
        if _needs_no_data(name, args[0] if args else kwargs.get("input"), values):
            args, kwargs = tree_map_only(Value, _zeros, (args, kwargs))
            return func(*args, **kwargs)
        if not values:
            raise Unsplittable(f"it hands {name} a tensor inside an object in which no stage can follow it")
        run = next((value.run for value in values if not value.run.is_over), values[0].run)
        return run.operate(name, func, args, kwargs, values)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unsplittable(f"it hands a unit's result to {func}, out of Python's sight")


def _needs_no_data(name: str, first: Any, values: list[Value]) -> bool:
    """``zeros_like(x)`` and ``mask.type_as(x)`` take only a form from ``x``, so every stage computes them itself."""
    if name in FACTORIES:
        return len(values) == 1 and values[0] is first
    return name in LIKE_OTHER and isinstance(first, torch.Tensor) and not isinstance(first, Value)


def _zeros(value: Value) -> torch.Tensor:
    device = "cpu" if value.form.is_on_host else value.run.device
    return torch.zeros((), dtype=value.form.dtype, device=device).expand(value.form.shape)
