"""Initial weights that depend on the seed and on a tensor's name, and not on the layout.

Each layer is built whole, alone, by the model's own ``init_weights`` under a seed of its own. A rank keeps its
shard and frees the rest, so it never holds more than one unsharded layer.
"""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagewise.pipeline.layout import Layout
from stagewise.pipeline.planning import stage_units
from stagewise.pipeline.split import keep_modules
from stagewise.pipeline.wrappers import canonical_names
from torchtitan.stagewise.models.seeds import reseed


class InitialWeights:
    """``model`` is an unsplit model on the meta device that nothing else changes."""

    def __init__(self, model: nn.Module, layout: Layout, seed: int, device: torch.device) -> None:
        self._model = model
        self._units = stage_units(model)
        self._seed = seed
        self._device = device
        # A tie starts as its last name would: as the head, whose scale also suits an embedding. The reverse does not.
        self._drawn_as = {name: tie[-1] for tie in layout.ties for name in tie}

    @torch.no_grad()
    def fill(self, part: nn.Module, buffer_device: torch.device | None = None) -> None:
        """Initialize a part that is sharded and wrapped already."""
        canonical = canonical_names(part)
        parameters: dict[str, list[torch.Tensor]] = {}
        for name, parameter in part.named_parameters(remove_duplicate=False):
            parameters.setdefault(self._drawn_as.get(canonical(name), canonical(name)), []).append(parameter)
        buffers = {canonical(name): name for name, _ in part.named_buffers(remove_duplicate=False)}
        wanted = [*parameters, *buffers]
        for unit in self._units:
            if not any(f"{name}.".startswith(f"{unit}.") for name in wanted):
                continue
            whole = self._build(unit)
            for name, value in whole.named_parameters(remove_duplicate=False):
                for target in parameters.get(name, ()):
                    copy_own_shard(target, value)
            for name, buffer in whole.named_buffers(remove_duplicate=False):
                if name in buffers:
                    owner, _, attribute = buffers[name].rpartition(".")
                    module = part.get_submodule(owner)
                    setattr(module, attribute, buffer.to(buffer_device or getattr(module, attribute).device))

    def _build(self, unit: str) -> nn.Module:
        whole = keep_modules(self._model, [unit]).to_empty(device=self._device)
        if hasattr(whole, "enable_weight_tying"):  # Qwen3 would insist on having both ends of the tie.
            whole.enable_weight_tying = False  # type: ignore[assignment]
        reseed(self._seed, unit)
        whole.init_weights(buffer_device=self._device)  # type: ignore[operator]
        return whole


def copy_own_shard(target: torch.Tensor, whole: torch.Tensor) -> None:
    """Fill a tensor, or this rank's shard of a DTensor, from the whole tensor. No rank talks to another."""
    if not isinstance(target, DTensor):
        target.copy_(whole)
        return
    (chunk,) = target.__create_chunk_list__()
    box = tuple(slice(low, low + size) for low, size in zip(chunk.offsets, chunk.sizes, strict=True))
    target.to_local().copy_(whole[box])
