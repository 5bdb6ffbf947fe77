"""Logits that wait for their use. A cross-entropy gets them in chunks, and any other use computes them whole."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from stagewise._torch import (
    has_saved_tensor_hooks,
    is_in_autograd_function,
    tensor_without_data,
    tree_leaves,
    tree_map_only,
    version_of,
)
from stagewise.errors import ConfigError
from stagewise.pipeline.autoforward.replay.values import FORM
from stagewise.training.logits.cross_entropy import Operation, mean_cross_entropy
from stagewise.training.logits.head import HeadCall

_NEEDS_NO_DATA = FORM | {"requires_grad", "is_inference", "is_nested", "is_sparse", "layout", "_version", "_base"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "true_divide", "truediv", "radd", "rmul", "tanh", "clamp"}
_ELEMENTWISE |= {"float", "double", "to", "contiguous"}
_RESHAPING = {"view", "reshape", "flatten"}
_CROSS_ENTROPY = inspect.signature(nn.functional.cross_entropy)


@contextlib.contextmanager
def deferring_logits(head: nn.Module | None) -> Iterator[None]:
    """Have ``head`` return deferred logits. Those that outlive the block are computed, before the weights change."""
    if head is None:
        yield
        return
    families: list[_Family] = []

    def forward(*args: Any, **kwargs: Any) -> Any:
        is_plain_call = len(args) == 1 and not kwargs and not torch.compiler.is_compiling()
        if is_plain_call and _is_plain_context() and HeadCall.is_possible(head, args[0]):
            families.append(_Family(HeadCall(head, args[0])))
            if (logits := families[-1].first()) is not None:
                return logits
        return type(head).forward(head, *args, **kwargs)

    vars(head)["forward"] = forward
    try:
        yield
    finally:
        del vars(head)["forward"]
    for family in families:
        family.compute()


@dataclass(eq=False)
class _Recipe:
    """How one deferred tensor comes from the head's output."""

    family: "_Family"
    positions: torch.Tensor
    """In its shape, less the last dimension: which position of the head's input each row of logits is of."""
    sample: torch.Tensor
    """The logits of no position, for their dtype and number."""
    parent: "_Recipe | None" = None
    operations: tuple[Operation, ...] = ()
    elementwise: tuple[Operation, ...] = ()
    """Those of ``operations`` that change values."""
    whole: torch.Tensor | None = None
    version: int | None = field(default=None, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.positions.shape, self.sample.shape[-1]

    def computed(self) -> torch.Tensor:
        self.family.compute()
        assert self.whole is not None
        if self.version is not None and is_in_autograd_function():
            if self.version != version_of(self.whole):  # Its gradient would go through ``_Deferring``, and miss that.
                raise ConfigError("The logits were changed in place before an autograd.Function. Change a copy.")
            self.version = None
        return self.whole


class _Family:
    """The deferred tensors of one call of the head. They are computed together, as they may be views of each other."""

    def __init__(self, call: HeadCall) -> None:
        self.call, self.tracks_gradients = call, torch.is_grad_enabled()
        self.hooks: list[Callable[..., Any]] = []
        """FSDP's, which must run before the head's backward."""
        self.is_watched = False
        """Whether the user waits for the gradient of the logits."""
        self._waiting: list[weakref.ref[_Recipe]] = []

    def first(self) -> torch.Tensor | None:
        """The head's output. ``None`` if it has weights of others, or needs float16's loss scale in its backward."""
        hidden, weights = self.call.hidden, {name: weight.detach() for name, weight in self.call.weights.items()}
        sample = self.call.with_weights(weights, hidden.detach().flatten(0, -2)[:0])
        positions = torch.arange(hidden.shape[:-1].numel(), device=hidden.device).view(hidden.shape[:-1])
        return (
            None
            if sample.requires_grad or sample.dtype == torch.float16
            else self.add(_Recipe(self, positions, sample))
        )

    def add(self, recipe: _Recipe) -> torch.Tensor:
        self._waiting.append(weakref.ref(recipe))
        return _Deferring.apply(recipe, self.call.hidden, *self.call.weights.values())

    def compute(self) -> None:
        """Those that can still be reached. A checkpoint around their user must not count this as its own work."""
        recipes, self._waiting = [recipe for each in self._waiting if (recipe := each()) is not None], []
        own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        saving = own_hooks if has_saved_tensor_hooks() else contextlib.nullcontext()
        with torch.inference_mode(False), torch.set_grad_enabled(self.tracks_gradients), saving:
            for recipe in recipes:
                if recipe.parent is None:
                    recipe.whole = self.with_hooks(self.call(self.call.hidden))
                else:
                    recipe.whole = recipe.operations[-1](recipe.parent.computed())
                recipe.parent, recipe.version = None, version_of(recipe.whole)

    def check_unwatched(self, gradient: torch.Tensor) -> None:
        if self.is_watched:
            raise ConfigError(
                "The logits got a hook after their cross-entropy had run in chunks, so its gradient would miss it. Add "
                "the hook first, in loss=, and give the labels another key so that the model computes no loss."
            )

    def with_hooks(self, result: torch.Tensor) -> torch.Tensor:
        for hook in self.hooks if result.requires_grad else ():
            result.register_hook(hook)
        return result


class _Deferring(torch.autograd.Function):
    """Its backward runs only for what took the deferred tensor itself as an input, as an ``autograd.Function`` does."""

    @staticmethod
    def forward(context: Any, recipe: _Recipe, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        logits = tensor_without_data(DeferredLogits, hidden.device, recipe.shape, recipe.sample.dtype)
        context.recipe = logits.recipe = recipe
        return logits

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        family = context.recipe.family
        hidden, weights = family.call.hidden.detach().requires_grad_(), family.call.detached_weights()
        with torch.enable_grad():
            logits = family.call.with_weights(weights, hidden)
            for operation in context.recipe.operations:
                logits = operation(logits)
        for hook in family.hooks:
            hook(gradient)
        logits.backward(gradient)
        return None, hidden.grad, *(weight.grad for weight in weights.values())


class DeferredLogits(torch.Tensor):
    """It stays deferred through what models do between the head and the loss: scale, cap, cast, shift and flatten."""

    recipe: _Recipe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_answer)(func, args, kwargs or {})
        if _name(func) in _NEEDS_NO_DATA:
            return super().__torch_function__(func, types, args, kwargs)
        return _answer(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda logits: logits.recipe.computed().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _name(func: Any) -> str:
    return func.__self__.__name__ if func.__name__ == "__get__" else func.__name__


def _answer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    deferred = [each for each in tree_leaves((args, kwargs)) if isinstance(each, DeferredLogits)]
    if func in (torch.Tensor.register_hook, torch.Tensor.retain_grad):
        family = deferred[0].recipe.family
        is_fsdps = len(args) > 1 and str(getattr(args[1], "__module__", "")).startswith("torch.distributed.fsdp")
        if is_fsdps and deferred[0].recipe.whole is None:
            return family.hooks.append(args[1])
        family.is_watched |= not is_fsdps
    if func in (torch.Tensor.to, torch.Tensor.type_as) and not isinstance(args[0], DeferredLogits):
        args, kwargs = tree_map_only(DeferredLogits, lambda logits: logits.recipe.sample, (args, kwargs))
    elif len(deferred) == 1 and _can_wait(recipe := deferred[0].recipe):
        name, result = _name(func).strip("_"), None
        if func is nn.functional.cross_entropy:
            result = _cross_entropy(recipe, args, kwargs)
        elif name in _ELEMENTWISE and not _is_in_place(func):
            result = _elementwise(recipe, func, args, kwargs)
        elif args and args[0] is deferred[0] and (name in _RESHAPING or name == "getitem"):
            result = _rearranged(recipe, partial(_apply, func, 0, [None, *args[1:]], kwargs), name, args[1:])
        if result is not None:
            return result
    args, kwargs = tree_map_only(DeferredLogits, lambda logits: logits.recipe.computed(), (args, kwargs))
    return func(*args, **kwargs)


def _can_wait(recipe: _Recipe) -> bool:
    is_same_mode = recipe.family.tracks_gradients == torch.is_grad_enabled()
    return recipe.whole is None and is_same_mode and _is_plain_context()


def _is_plain_context() -> bool:
    return not (is_in_autograd_function() or has_saved_tensor_hooks())


def _is_in_place(func: Any) -> bool:
    return func.__name__.endswith("_") and not func.__name__.endswith("__")


def _apply(func: Any, place: int, args: list[Any], kwargs: dict[str, Any], logits: torch.Tensor) -> torch.Tensor:
    return func(*args[:place], logits, *args[place + 1 :], **kwargs)


def _elementwise(recipe: _Recipe, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Its other operands must be constants that are the same for every position, such as a scale or a bias."""
    if any(isinstance(each, torch.Tensor) for each in kwargs.values()):
        return None
    place, operands = 0, list(args)
    for number, operand in enumerate(args):
        if isinstance(operand, DeferredLogits):
            place, operands[number] = number, None
        elif isinstance(operand, torch.Tensor):
            is_shared = operand.shape[:-1].numel() == 1 and operand.ndim <= len(recipe.shape)
            if type(operand) is not torch.Tensor or operand.requires_grad or not is_shared:
                return None
            operands[number] = (operand.flatten() if operand.ndim else operand).clone()
    operation = partial(_apply, func, place, operands, kwargs)
    sample = operation(recipe.sample)
    if sample.device != recipe.sample.device or not sample.is_floating_point():
        return None
    changes = () if sample is recipe.sample else (operation,)
    return _derived(recipe, operation, sample=sample, elementwise=recipe.elementwise + changes)


def _rearranged(recipe: _Recipe, operation: Operation, name: str, others: Any) -> torch.Tensor | None:
    """Each position must keep all its logits, in the last dimension."""
    vocabulary, positions = recipe.shape[-1], recipe.positions
    if name in _RESHAPING:
        result = operation(torch.empty(recipe.shape, dtype=recipe.sample.dtype, device="meta"))
        if result.shape[-1] != vocabulary or result.dtype != recipe.sample.dtype:
            return None
        return _derived(recipe, operation, positions=positions.reshape(result.shape[:-1]))
    (index,) = others
    if type(index) is torch.Tensor and index.dtype == torch.bool and index.ndim <= positions.ndim:
        operation = partial(_apply, torch.Tensor.__getitem__, 0, [None, index.clone()], {})
        return _derived(recipe, operation, positions=positions[index])
    entries = index if isinstance(index, tuple) else (index,)
    if not all(each is ... or isinstance(each, slice) for each in entries):
        return None
    result = operation(positions[..., None].expand(recipe.shape))
    return _derived(recipe, operation, positions=result[..., 0]) if result.shape[-1] == vocabulary else None


def _derived(recipe: _Recipe, operation: Operation, **changes: Any) -> torch.Tensor:
    return recipe.family.add(replace(recipe, parent=recipe, operations=(*recipe.operations, operation), **changes))


def _cross_entropy(recipe: _Recipe, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    targets, smoothing = given["target"], given["label_smoothing"]
    has_class_indices = type(targets) is torch.Tensor and targets.dtype == torch.int64
    if not has_class_indices or recipe.positions.ndim != 1 or targets.shape != recipe.positions.shape:
        return None
    if given["reduction"] == "none" or any(given[name] is not None for name in ("weight", "size_average", "reduce")):
        return None
    dtype = nn.functional.cross_entropy(recipe.sample, targets[:0], reduction=given["reduction"]).dtype
    labelled = (targets != given["ignore_index"]).nonzero()[:, 0]
    family, count = recipe.family, len(labelled)
    mean = mean_cross_entropy(
        family.call, recipe.elementwise, recipe.positions[labelled], targets[labelled], smoothing, recipe.shape[-1]
    )
    if mean.requires_grad:
        mean.register_hook(family.check_unwatched)
    if given["reduction"] == "sum":
        return family.with_hooks((mean * count).to(dtype))
    return family.with_hooks((mean if count else mean + torch.nan).to(dtype))
