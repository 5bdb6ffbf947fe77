"""The shards of a model's weights that this rank holds, by their names in the unsplit model."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.format.subclasses.parts import flatten, is_wrapper
from stagewise.checkpoint.format.tensor_bytes import view_of_box
from stagewise.checkpoint.state.items import model_keys
from stagewise.checkpoint.state.shards import shards_of
from stagewise.checkpoint.state.subclasses import reads_as_its_inner_tensor
from stagewise.errors import ConfigError


class LocalWeight(NamedTuple):
    """One parameter or buffer: the shape and dtype of the whole, and the shards here, each with its offsets."""

    shape: Shape
    dtype: torch.dtype
    shards: list[tuple[Shape, torch.Tensor]]

    def copy_from(self, whole: torch.Tensor) -> None:
        """Fill the shards from the value of the whole tensor."""
        for offsets, local in self.shards:
            local.copy_(view_of_box(whole, offsets, tuple(local.shape)))


@torch.no_grad()
def local_weights(parts: Sequence[nn.Module], *, subclasses: bool = False) -> dict[str, LocalWeight]:
    """Every tensor in the parts' state dicts, without wrappers' prefixes. Writing to a shard changes the model.

    Args:
        subclasses: Whether to accept tensor subclasses, which the caller must touch through ``copy_from`` only.
    """
    keys = model_keys(parts)  # First, as state_dict() makes FSDP put its sharded parameters back.
    live = {id(tensor) for part in parts for tensor in chain(part.parameters(), part.buffers())}
    weights: dict[str, LocalWeight] = {}
    known_offsets: dict[object, list[Shape]] = {}
    for key in keys:
        name, value = key.name, key.value
        if not isinstance(value, torch.Tensor):
            continue
        if value.is_meta:
            raise ConfigError(f"{name} is on the meta device. Call materialize(parts, device) first.")
        shards = [(offsets, _unwrapped(local.detach())) for offsets, local in shards_of(name, value, known_offsets)]
        plain = all(type(local) is torch.Tensor for _, local in shards)
        if id(value) not in live or not (plain or subclasses):
            raise ConfigError(
                f"{name} is quantized, or is otherwise not a plain parameter or buffer, so safetensors files cannot "
                "stand for it. Load the weights before converting them, and keep them with save()."
            )
        weights.setdefault(name, LocalWeight(tuple(value.shape), value.dtype, [])).shards.extend(shards)
    return weights


def _unwrapped(local: torch.Tensor) -> torch.Tensor:
    """Float8 training wraps a weight that is plain inside."""
    if is_wrapper(local) and reads_as_its_inner_tensor(local):
        (inner,) = flatten(local).tensors.values()
        return inner.detach()
    return local
