"""Computed buffers after ``to_empty``, which leaves in them whatever the memory held and which no load refills.

Nothing about a tensor says that it was emptied. So the modules of a part notice ``to_empty`` themselves, and fill the
buffer with a pattern that stays until somebody initializes it. In any other model only the contents can hint at it.
"""

import logging
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagewise._torch import is_to_empty, version_of
from stagewise.errors import ConfigError
from stagewise.names import summarize_names
from stagewise.pipeline.computed_buffers import (
    Values,
    compute_values,
    computed_buffers,
    from_initializers,
    is_transformers_model,
    laid_out_as,
)
from stagewise.pipeline.wrappers import canonical_names

logger = logging.getLogger("stagewise")

_EMPTIED = "_emptied_buffers"
_NAN_BYTE, _OTHER_BYTE = 0xFF, 0xA5
_BEYOND_ANY_SCALING = 1e3


@torch.no_grad()
def restore_computed_buffers(parts: nn.Module | Sequence[nn.Module]) -> None:
    """Give their values back to the non-persistent buffers that ``to_empty`` emptied and nobody has filled since.

    Every load calls this. Call it yourself if you fill the weights in another way. No rank talks to another.

    Raises:
        ConfigError: Such a buffer's value cannot be known.
    """
    for part in [parts] if isinstance(parts, nn.Module) else parts:
        buffers = {name: buffer for name, buffer in computed_buffers(part).items() if not buffer.is_meta}
        emptied = [name for name, buffer in buffers.items() if _is_emptied(part, name, buffer)]
        values = compute_values(part, emptied)
        if unknown := [name for name in emptied if name not in values]:
            raise ConfigError(
                f"to_empty() left no values in {summarize_names(map(canonical_names(part), unknown))}, which no "
                f"checkpoint holds and no code in {type(part).__name__} computes again. Fill it before the load, or "
                "create it with device='cpu' in the constructor and call stagewise.materialize() instead of to_empty()."
            )
        if any(map(is_transformers_model, part.modules())):
            values |= _evidently_emptied(part, {name: buffers[name] for name in buffers.keys() - values.keys()})
        for name, value in values.items():
            buffers[name].copy_(laid_out_as(buffers[name], value.to(buffers[name].device)))


def notice_to_empty(part: nn.Module) -> None:
    for module in part.modules():
        if module._non_persistent_buffers_set:
            vars(module)["_apply"] = MethodType(_apply, module)


def _apply(module: nn.Module, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> nn.Module:
    """Takes the place of the module's method of this name, through which a parent's ``to_empty`` reaches it."""
    before = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    result = type(module)._apply(module, fn, *args, **kwargs)
    if is_to_empty(fn):
        for name, old in before.items():
            new = module._buffers.get(name)
            if old is None or new is None or new.is_meta or new.is_sparse or not new.numel():
                continue
            if old.is_meta:
                memory: Any = _local(new).untyped_storage()
                memory.fill_(_NAN_BYTE if _has_nan(new) else _OTHER_BYTE)
                vars(module)[_EMPTIED] = {*vars(module).get(_EMPTIED, ()), name}
            else:
                new.detach().copy_(old)
    return result


def _is_emptied(part: nn.Module, name: str, buffer: torch.Tensor) -> bool:
    path, _, leaf = name.rpartition(".")
    if leaf not in vars(part.get_submodule(path)).get(_EMPTIED, ()):
        return False
    local = _local(buffer).contiguous().view(-1)
    return bool((local.isnan() if _has_nan(local) else local.view(torch.uint8) == _OTHER_BYTE).all())


def _evidently_emptied(model: nn.Module, buffers: Values) -> Values:
    """For a transformers model that was emptied with no part watching: unsplit, or before the split."""
    untouched = {name: _local(b) for name, b in buffers.items() if version_of(b) == 0 and not b.is_inference()}
    emptied, doubtful = {}, []
    for name, value in from_initializers(model, untouched).items():
        actual, expected = untouched[name].cpu(), value
        if actual.shape != expected.shape or _nearly_equal(actual, expected):
            continue
        ratio = actual.double() / expected.double()
        is_scaled = ((ratio > 1 / _BEYOND_ANY_SCALING) & (ratio < _BEYOND_ANY_SCALING)).all()
        # Users do rescale frequencies and open up masks. Nobody turns a scale into zero or NaN, or flips its sign.
        if expected.is_floating_point() and expected.all() and not is_scaled:
            emptied[name] = value
        else:
            doubtful.append(name)
    advice = "Use stagewise.materialize() instead of to_empty()."
    if emptied:
        logger.warning("%s held uninitialized memory, and is computed again. %s", summarize_names(emptied), advice)
    if doubtful:
        names = summarize_names(doubtful)
        logger.warning("%s is not what the config gives, and is left so. Did to_empty() empty it? %s", names, advice)
    return emptied


def _nearly_equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """As near as a cast to 16 bits and back leaves it."""
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    return torch.allclose(actual.float(), expected.float(), rtol=1e-2, atol=1e-7, equal_nan=True)


def _has_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
