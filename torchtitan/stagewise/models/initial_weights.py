"""Initial weights that depend on the seed and on a tensor's name, and not on the layout.

Each layer is built whole, alone, by the model's own initialization under a seed of its own. A rank keeps its
shard and frees the rest, so it never holds more than one unsharded layer.
"""

from operator import attrgetter

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagewise.pipeline import Layout, canonical_names, is_transformers_model, keep_modules, stage_units
from torchtitan.stagewise.models.seeds import reseed


class InitialWeights:
    """``model`` is an unsplit model on the meta device that nothing else changes."""

    def __init__(self, model: nn.Module, layout: Layout, seed: int, device: torch.device) -> None:
        self._model, self._layout = model, layout
        self._units = stage_units(model)
        self._seed = seed
        self._device = device
        # A tied weight is initialized as the head, whose scale also suits an embedding. The reverse does not hold.
        self._initialized_as = {name: tie[-1] for tie in layout.ties for name in tie}

    @torch.no_grad()
    def fill(self, part: nn.Module, buffer_device: torch.device | None = None) -> None:
        """Initialize a part that is sharded and wrapped already."""
        canonical = canonical_names(part)
        parameters: dict[str, list[torch.Tensor]] = {}
        for name, parameter in part.named_parameters(remove_duplicate=False):
            parameters.setdefault(self._initialized_as.get(canonical(name), canonical(name)), []).append(parameter)
        buffers = {canonical(name): name for name, _ in part.named_buffers(remove_duplicate=False)}
        wanted = [*parameters, *buffers]
        for unit in self._units:
            if not any(_lies_in(name, unit) for name in wanted):
                continue
            whole = self._build(unit)
            for name, value in whole.named_parameters(remove_duplicate=False):
                for target in () if value.is_meta else parameters.get(name, ()):
                    copy_own_shard(target, value)
            for name, buffer in whole.named_buffers(remove_duplicate=False):
                if name in buffers and not buffer.is_meta:
                    owner, _, attribute = buffers[name].rpartition(".")
                    module = part.get_submodule(owner)
                    setattr(module, attribute, buffer.to(buffer_device or getattr(module, attribute).device))

    def _build(self, unit: str) -> nn.Module:
        reseed(self._seed, unit)
        if is_transformers_model(self._model):
            return self._build_in_transformers(unit)
        whole = keep_modules(self._model, [unit]).to_empty(device=self._device)
        if hasattr(whole, "enable_weight_tying"):  # Qwen3 would insist on having both ends of the tie.
            whole.enable_weight_tying = False  # type: ignore[assignment]
        whole.init_weights(buffer_device=self._device)  # type: ignore[operator]
        return whole

    def _build_in_transformers(self, unit: str) -> nn.Module:
        """A parent may initialize any of its children, so the other units stay in the model, on the meta device."""
        whole = keep_modules(self._model, self._units)
        for other in set(self._units) - {unit}:
            if isinstance(module := attrgetter(other)(whole), nn.Module):
                for inner in module.modules():
                    inner._is_hf_initialized = True  # type: ignore[assignment]
        for name, tensor in whole.state_dict(keep_vars=True).items():
            if _lies_in(name, unit) or self._layout.owner(name) is None:
                owner, _, attribute = name.rpartition(".")
                module = whole.get_submodule(owner)
                module._is_hf_initialized = False  # type: ignore[assignment]
                zeros = torch.zeros_like(tensor, device=self._device)
                setattr(module, attribute, nn.Parameter(zeros) if isinstance(tensor, nn.Parameter) else zeros)
        whole.initialize_weights()  # type: ignore[operator]
        return whole


def _lies_in(name: str, unit: str) -> bool:
    return f"{name}.".startswith(f"{unit}.")


def copy_own_shard(target: torch.Tensor, whole: torch.Tensor) -> None:
    """Fill a tensor, or this rank's shard of a DTensor, from the whole tensor. No rank talks to another."""
    if not isinstance(target, DTensor):
        target.copy_(whole)
        return
    (chunk,) = target.__create_chunk_list__()
    box = tuple(slice(low, low + size) for low, size in zip(chunk.offsets, chunk.sizes, strict=True))
    target.to_local().copy_(whole[box])
