"""Random numbers in the code between the units. Each stage would draw others, so a draw stays on its stage."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stagewise._torch import TorchDispatchMode, current_function_mode, default_arguments, share_memory, tree_map_only
from stagewise.pipeline.autoforward.placeholder import Placeholder, on_meta, placeholders_in, tensors_in

# The arguments by which dropout, attention and recurrent operators are told to draw nothing.
_SWITCHES = frozenset({"train", "training", "p", "dropout", "dropout_p"})
# What masks and rotations are made of. Watching their operators would take longer than they do.
_NEVER_RANDOM = frozenset(
    {
        "__getitem__",
        "view",
        "reshape",
        "expand",
        "unsqueeze",
        "transpose",
        "cat",
        "to",
        "float",
        "arange",
        "size",
        "dim",
    }
    | {"add", "sub", "mul", "matmul", "cos", "sin", "diff", "cumsum", "eq", "ne", "__eq__", "all", "__bool__"}
)
_AGAINST_ZERO = {"lt": False, "__lt__": False, "ge": True, "__ge__": True}


class RandomnessGuard(TorchFunctionMode):
    """While ``is_hiding``, whatever a random operator returns or fills is replaced by a placeholder."""

    def __init__(self, stand_in: Callable[[torch.Tensor], Placeholder]) -> None:
        super().__init__()
        self.is_hiding = True
        self._stand_in = stand_in
        self._is_paused = False
        self._filled: list[tuple[torch.Tensor, Placeholder]] = []
        self._last_uniform: Any = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave torch's stack of modes, since any mode there turns off the fast paths of torch's own layers."""
        was_paused, self._is_paused = self._is_paused, True
        if is_on_top := current_function_mode() is self:
            self.__exit__(None, None, None)
        try:
            yield
        finally:
            self._is_paused = was_paused
            if is_on_top:
                self.__enter__()

    def hidden(self, tree: Any) -> Any:
        """Replace the tensors that were filled in place, and their views. A tree that has none is returned as it is."""
        if not self._filled or all(self._fill_of(tensor) is None for tensor in tensors_in(tree)):
            return tree
        return tree_map_only(torch.Tensor, self._hide_filled, tree)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self._is_paused:
            return func(*args, **(kwargs or {}))
        args, kwargs = self.hidden((args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if not self.is_hiding or name == "__get__":
            return func(*args, **kwargs)
        # Layer drop tests ``torch.rand(()) < rate`` even at a rate of zero, where every stage gets the same answer.
        if name in _AGAINST_ZERO and args[0] is self._last_uniform and _is_zero(args[-1]):
            return torch.full(args[0].shape, _AGAINST_ZERO[name])
        if (name in _NEVER_RANDOM and not inspect.isfunction(func)) or placeholders_in((args, kwargs)):
            return func(*args, **kwargs)
        with _Operators() as operators:
            result = func(*args, **kwargs)
        if operators.have_drawn:
            operands = tensors_in((args, kwargs))
            result = tree_map_only(torch.Tensor, lambda tensor: self._hide_drawn(tensor, operands), result)
            self._last_uniform = result if name == "rand" else None
        return result

    def _hide_drawn(self, tensor: torch.Tensor, operands: list[torch.Tensor]) -> Placeholder:
        value = self._stand_in(on_meta(tensor))
        if any(share_memory(tensor, operand) for operand in operands):
            self._filled.append((tensor, value))
        return value

    def _hide_filled(self, tensor: torch.Tensor) -> torch.Tensor:
        if (fill := self._fill_of(tensor)) is None:
            return tensor
        filled, value = fill
        if tensor is filled:
            return value
        view = Placeholder.of(value.observer, value.origin, on_meta(tensor))
        value.observer.computed([value], [view])
        return view

    def _fill_of(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Placeholder] | None:
        if isinstance(tensor, Placeholder):
            return None
        return next((fill for fill in self._filled if share_memory(tensor, fill[0])), None)


class _Operators(TorchDispatchMode):
    """Sees the operators that one function comes down to, which torch tags if they use a generator."""

    have_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and not _is_switched_off(func, args, kwargs or {}):
            self.have_drawn |= any(not tensor.is_meta for tensor in tensors_in(result))
        return result


def _is_switched_off(operator: Any, args: Any, kwargs: Any) -> bool:
    defaults = default_arguments(operator)
    given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    return any(_is_zero(given[name]) for name in _SWITCHES & given.keys())


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0
