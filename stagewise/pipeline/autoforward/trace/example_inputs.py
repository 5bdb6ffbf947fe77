"""Getting a forward to run once when nobody has said what its input is."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import nn

from stagewise._torch import tree_map_only
from stagewise.errors import LayoutError
from stagewise.pipeline.autoforward.calling_convention import Convention
from stagewise.pipeline.autoforward.placeholder import ShapesNeeded, Unsplittable
from stagewise.pipeline.autoforward.trace.boundaries import Trace
from stagewise.pipeline.autoforward.trace.tracing import TracedForward, trace_forward
from stagewise.pipeline.units import has_forward

Example = torch.Tensor | Mapping[str, Any]

_BATCH, _LENGTH = 2, 5
_MOST_GUESSES = 16


class NoForward(Exception):
    """The model only holds modules: it cannot be called, split or not."""


def best_trace(model: nn.Module, units: Collection[str], example: Example | None) -> TracedForward:
    """Trace the forward in the way that suits its stages best.

    That is without shapes if the forward asks for none, since the stages then serve inputs of any form. A run
    with shapes is still tried, as only that can see a module return something other than one tensor.
    """
    if example is not None:
        return _with_example(model, units, example)
    bare = _without_shapes(model, units)
    try:
        shaped = _with_guesses(model, units)
    except ShapesNeeded:
        if bare is None:
            raise
        return bare
    return bare if bare is not None and shaped.is_simple else shaped


def quick_trace(model: nn.Module, units: Collection[str]) -> Trace | None:
    """The cheapest trace that can be had, if any."""
    with suppress(NoForward, Unsplittable):
        return (_without_shapes(model, units) or _with_guesses(model, units)).trace
    return None


def _without_shapes(model: nn.Module, units: Collection[str]) -> TracedForward | None:
    with suppress(ShapesNeeded):
        return _attempt(model, units, None, {})
    return None


def _with_example(model: nn.Module, units: Collection[str], example: Example) -> TracedForward:
    name = Convention.of(model.forward).input_name
    keywords = dict(example) if isinstance(example, Mapping) else {}
    first = keywords.pop(name, None) if isinstance(example, Mapping) else example  # type: ignore[arg-type]
    if not isinstance(first, torch.Tensor):
        raise LayoutError(
            f"example must be the model's input tensor, or a dict of its forward's arguments with a tensor as {name!r}."
        )
    return _attempt(model, units, first, tree_map_only(torch.Tensor, torch.Tensor.cpu, keywords))


def _with_guesses(model: nn.Module, units: Collection[str]) -> TracedForward:
    failures = []
    for guess in islice(_guesses(model), _MOST_GUESSES):
        try:
            return _attempt(model, units, guess, {})
        except ShapesNeeded as failure:
            failures.append(failure)
    raise failures[0] if failures else ShapesNeeded("its input cannot be guessed from its modules")


def _attempt(
    model: nn.Module, units: Collection[str], example: torch.Tensor | None, keywords: Mapping[str, Any]
) -> TracedForward:
    if not has_forward(model):
        raise NoForward
    try:
        return trace_forward(model, units, example, keywords)
    except Unsplittable:
        raise
    except Exception as error:  # The model's own code may fail in any way on an input that does not suit it.
        if isinstance(error, NotImplementedError) and 'missing the required "forward"' in str(error):
            raise NoForward from error
        form = "unknown shape" if example is None else f"shape {tuple(example.shape)} and {example.dtype}"
        reason = str(error).partition("\n")[0]
        raise ShapesNeeded(f"a trial run on an input of {form} ended in {type(error).__name__}: {reason}") from error


def _guesses(model: nn.Module) -> Iterator[torch.Tensor]:
    """Inputs that suit the model's first modules; then the same with the lengths that its own tables have."""
    leaves = [module for module in model.modules() if isinstance(getattr(module, "weight", None), torch.Tensor)]
    embeddings = [module for module in leaves if isinstance(module, nn.Embedding)]
    takes_tokens = Convention.of(model.forward).input_name == "input_ids"
    entries = dict.fromkeys([*(embeddings if takes_tokens else ()), *leaves[:1], *embeddings, *leaves[1:]])
    tables = [*model.parameters(recurse=False), *model.buffers(recurse=False)]
    lengths = dict.fromkeys([_LENGTH, *(table.shape[-2] for table in tables if table.ndim > 1), 3])
    seen = set()
    for module in entries:
        for length in lengths:
            for form in _inputs_of(module, length, getattr(getattr(model, "config", None), "image_size", None)):
                if form not in seen:
                    seen.add(form)
                    yield torch.empty((_BATCH, *form[0]), dtype=form[1], device="meta")


def _inputs_of(module: Any, length: int, image_size: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes, less the batch, and dtypes that ``module`` may take."""
    dtype = module.weight.dtype
    if isinstance(module, nn.Embedding):
        return [((length,), torch.int64)]
    if isinstance(module, nn.Linear):
        return [((length, module.in_features), dtype), ((module.in_features,), dtype)]
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        sides = [image_size] if isinstance(image_size, int) else [32, 28, 224]
        return [((module.in_channels, *[side] * len(module.kernel_size)), dtype) for side in sides]
    return []
