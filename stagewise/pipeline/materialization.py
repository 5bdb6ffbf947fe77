"""Giving memory to a model that was built on the meta device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagewise.errors import ConfigError
from stagewise.names import summarize_names
from stagewise.pipeline.computed_buffers import compute_values, computed_buffers, laid_out_as
from stagewise.pipeline.emptied_buffers import restore_computed_buffers
from stagewise.pipeline.shared_memory import shared_memory
from stagewise.pipeline.structure import like
from stagewise.pipeline.wrappers import canonical_names

Device = torch.device | str | int


@torch.no_grad()
def materialize(parts: nn.Module | Sequence[nn.Module], device: Device, *, buffer_device: Device | None = None) -> None:
    """Move ``parts`` from the meta device to ``device``, in place. Use it instead of ``to_empty``.

    Parameters and persistent buffers get memory, filled with NaN: load or initialize them next. They stay the objects
    that they were, so ties hold, and so does FSDP's sharding. Buffers that no checkpoint holds, such as ``inv_freq``,
    get the values that the model's own code computes. A tensor that has values already keeps them. No rank talks to
    another.

    Args:
        parts: What ``split_model`` returned, or any module; sharded and wrapped, or not.
        device: Where the tensors go.
        buffer_device: Where the buffers go instead, as under FSDP's CPU offload.

    Raises:
        ConfigError: The value of a computed buffer cannot be known. Nothing has changed then.
    """
    modules = [parts] if isinstance(parts, nn.Module) else list(parts)
    values: dict[int, torch.Tensor] = {}
    for part in modules:
        values |= _values_of(part, {name: t for name, t in computed_buffers(part).items() if _is_computed(name, t)})
    restore_computed_buffers(modules)
    tensors = {id(t): t for part in modules for t in (*part.parameters(), *part.buffers())}
    tensors |= {id(t): t for part in modules for t in computed_buffers(part).values() if t.is_meta}
    memory = shared_memory(tensor for tensor in tensors.values() if tensor.is_meta)
    originals = {id(view): original for original, view in (*memory.aliases, *memory.transposes)}
    transposed = {id(view) for _, view in memory.transposes}
    placed: dict[int, torch.Tensor] = {}
    for key, tensor in tensors.items():
        target = device if buffer_device is None or isinstance(tensor, nn.Parameter) else buffer_device
        if key in values:
            new = laid_out_as(tensor, values[key].to(target))
        elif key in originals:
            new = placed[id(originals[key])].detach()
            new = new.T if key in transposed else new
        else:
            new = _uninitialized(tensor, target) if tensor.is_meta else tensor.to(target)
        if any(tensor is original for original in originals.values()):
            placed[key] = new
        if new is not tensor:
            _put_in_place(tensor, like(tensor, new), modules)
    for part in modules:
        part._apply(lambda tensor: tensor)  # FSDP and nn.RNN keep views of their parameters, and renew them here.


def _is_computed(name: str, buffer: torch.Tensor) -> bool:
    """peft keeps a copy of the embedding's rows that it trains, for ``unmerge``. ``load_pretrained`` fills that."""
    return buffer.is_meta and ".trainable_tokens_original." not in name


def _values_of(part: nn.Module, buffers: dict[str, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The value of each buffer, by its ``id``."""
    values = {id(buffers[name]): value for name, value in compute_values(part, buffers).items()}
    values |= {id(buffer): torch.empty_like(buffer, device="cpu") for buffer in buffers.values() if not buffer.numel()}
    if unknown := [name for name, buffer in buffers.items() if id(buffer) not in values]:
        raise ConfigError(
            f"No checkpoint holds {summarize_names(map(canonical_names(part), unknown))}, and materialize() finds no "
            f"code in {type(part).__name__} that computes it again. Give the module a reset_parameters() that fills "
            "it, create it with device='cpu' in the constructor, or assign its value before materialize()."
        )
    return values


def _uninitialized(tensor: torch.Tensor, device: Device) -> torch.Tensor:
    """NaN where the dtype has one, so that a weight which nobody fills shows in the first loss."""
    empty = torch.empty_like(tensor, device=device)
    local = empty.to_local() if isinstance(empty, DTensor) else empty
    if type(local) is torch.Tensor and not local.is_sparse and local.is_floating_point() and local.itemsize > 1:
        local.fill_(torch.nan)
    return empty


def _put_in_place(old: torch.Tensor, new: torch.Tensor, parts: Sequence[nn.Module]) -> None:
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # A view or a weak reference holds on to it. Its names at least stay one tensor.
        for module in (module for part in parts for module in part.modules()):
            tables: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
            for table in tables:
                table.update({name: new for name, value in table.items() if value is old})
