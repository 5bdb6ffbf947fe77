"""Computed buffers after ``to_empty``, which leaves in them whatever the memory held and which no load refills.

Nothing about a tensor says that it was emptied. So the modules of a part notice ``to_empty`` themselves, and fill the
buffer with a pattern that stays until somebody initializes it. In any other model, a buffer that is not
what the model's code gives may have been emptied, or changed on purpose. No guess is safe, so it is refused.
"""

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
    is_transformers_model,
    laid_out_as,
    tensor_at,
)
from stagewise.pipeline.wrappers import canonical_names

_EMPTIED = "_emptied_buffers"
_SEEN_ON_META = "_buffers_seen_on_meta"
"""These got their first values from ``materialize``, or from a ``to_empty`` that was noticed."""
_NAN_BYTE, _OTHER_BYTE = 0xFF, 0xA5


@torch.no_grad()
def restore_computed_buffers(parts: nn.Module | Sequence[nn.Module]) -> None:
    """Give their values back to the non-persistent buffers that ``to_empty`` emptied and nobody has filled since.

    Every load calls this. Call it yourself if you fill the weights in another way. No rank talks to another.

    Raises:
        ConfigError: Such a buffer's value cannot be known, or a model of transformers may have been emptied unnoticed.
    """
    for part in [parts] if isinstance(parts, nn.Module) else parts:
        _note_meta_buffers(part)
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
            refuse_unexplained(part, _unwatched_buffers(part))
        for name, value in values.items():
            buffers[name].copy_(laid_out_as(buffers[name], value.to(buffers[name].device)))


def possibly_emptied(model: nn.Module) -> Values:
    """The buffers to give to ``refuse_unexplained`` after a load, for a model that is not of transformers.

    Such a model may keep changing state in its buffers. So they count only while no weight has ever been written,
    as after ``to_empty``. Call this before the load.
    """
    buffers = _unwatched_buffers(model)
    if not buffers or any(map(is_transformers_model, model.modules())) or any(map(version_of, model.parameters())):
        return {}
    return buffers


@torch.no_grad()
def refuse_unexplained(model: nn.Module, buffers: Values) -> None:
    """Raise unless each of ``buffers`` is what the model's code gives, or is known to have been set on purpose."""
    unwritten = {
        name for name, buffer in buffers.items() if tensor_at(model, name) is buffer and not version_of(buffer)
    }
    owners_of_right, wrong = set(), {}
    for name, expected in compute_values(model, buffers if unwritten else ()).items():
        actual = _local(buffers[name]).cpu()
        if actual.shape != expected.shape:
            continue
        if _nearly_equal(actual, expected):
            owners_of_right.add(name.rpartition(".")[0])
        elif name in unwritten:
            wrong[name] = _is_rescaled(actual, expected)
    # to_empty takes all of a module's buffers, while a program that rescales inv_freq leaves original_inv_freq.
    unexplained = [name for name in wrong if not (wrong[name] and name.rpartition(".")[0] in owners_of_right)]
    if unexplained:
        raise ConfigError(
            f"{summarize_names(map(canonical_names(model), unexplained))} is not what {type(model).__name__} computes, "
            "and no checkpoint holds it. If to_empty() emptied it, call stagewise.materialize() instead of to_empty(). "
            "If you changed it on purpose, do that in place, as with copy_(), or after the load."
        )


def notice_to_empty(part: nn.Module) -> None:
    _note_meta_buffers(part)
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


def _note_meta_buffers(model: nn.Module) -> None:
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None and buffer.is_meta:
                vars(module)[_SEEN_ON_META] = {*vars(module).get(_SEEN_ON_META, ()), name}


def _unwatched_buffers(model: nn.Module) -> Values:
    """The non-persistent buffers that ``to_empty`` may have reached with no part watching."""
    found = {}
    for path, module in model.named_modules():
        for name in module._non_persistent_buffers_set - vars(module).get(_SEEN_ON_META, set()):
            buffer = module._buffers.get(name)
            if buffer is not None and not (buffer.is_meta or buffer.is_sparse or buffer.is_inference()):
                found[f"{path}.{name}" if path else name] = buffer
    return found


def _is_rescaled(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return False
    factors = actual.double() / expected.double()
    return bool((factors.isfinite() & (factors > 0)).all())


def _nearly_equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """As near as a cast to 16 bits and back leaves it."""
    if not _has_nan(expected):
        return torch.equal(actual, expected)
    wide = torch.complex128 if expected.is_complex() else torch.float64
    return torch.allclose(actual.to(wide), expected.to(wide), rtol=1e-2, atol=1e-7, equal_nan=True)


def _has_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
