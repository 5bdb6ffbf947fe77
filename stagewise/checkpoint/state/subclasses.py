"""A live tensor subclass as items that are plain tensors and values, or a refusal that names it."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from stagewise.checkpoint.format.index import EXTRA_STATE, Box
from stagewise.checkpoint.format.subclasses.context import SubclassError
from stagewise.checkpoint.format.subclasses.entries import BOXES_SUFFIX, describe, shard_suffix
from stagewise.checkpoint.format.subclasses.parts import flatten, is_subclass, is_wrapper, unflatten
from stagewise.checkpoint.state.checkpointable import is_checkpointable
from stagewise.checkpoint.state.items import MODEL_KINDS, Item, Kind
from stagewise.errors import ConfigError
from stagewise.names import printable


@torch.no_grad()
def local_tensor(value: Any) -> Any:
    """A DTensor's shard, and anything else as it is."""
    return value.to_local() if isinstance(value, DTensor) else value


def must_be_taken_apart(item: Item) -> bool:
    """A weight is loaded into the tensor that the module built, so its class matters only if it changes the values."""
    local = local_tensor(item.value)
    if item.subclass_elsewhere:
        return True
    if not is_subclass(local) or is_checkpointable(local):
        return False
    if item.kind in MODEL_KINDS and not item.name.endswith(EXTRA_STATE):
        if is_wrapper(local):
            return not reads_as_its_inner_tensor(local)
        return any(isinstance(attribute, float | torch.Tensor) for attribute in vars(local).values())  # As a scale.
    return True


def items_of_parts(item: Item, box: Box) -> list[Item]:
    """The entries of ``format.subclasses.entries`` for this rank's shard, which lies at ``box``."""
    tensor, local = item.value, local_tensor(item.value)
    what = printable(f"{item.name} is a {type(local).__name__}")
    if item.kind is Kind.EXTRA and local.shape != tensor.shape:
        raise ConfigError(f"{what} in shards, which might not join when extra comes back whole. Put it in per_rank.")
    try:
        record, tensors = flatten(local)
        if item.kind not in MODEL_KINDS:  # Nothing will be there to load it into.
            _require_rebuildable(record, tensors)
    except SubclassError as error:
        raise ConfigError(
            f"{what}, a tensor subclass that cannot be saved: {error}. Convert it to a plain tensor, or give it a "
            "__tensor_flatten__ that returns tensors and plain data."
        ) from error
    number, boxes = _place_among_shards(tensor, box)
    values = {
        "": describe(item.subclass_elsewhere or type(local), tensor.dtype, tuple(tensor.shape)),
        BOXES_SUFFIX: boxes,
    }
    values[shard_suffix(number)] = record
    for name, inner in tensors.items():
        values[f"{shard_suffix(number)}.{name}"] = inner
    items = []
    for suffix, value in values.items():
        path = (*item.path[:-1], f"{item.path[-1]}{suffix}") if item.path else ()
        items.append(item._replace(name=item.name + suffix, value=value, path=path, subclass_elsewhere=None))
    return items


def _require_rebuildable(record: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    if any(isinstance(inner, DTensor) for inner in tensors.values()):
        raise SubclassError("it has a DTensor inside, which only a module's own tensor may have")
    unflatten(record, tensors)


def _place_among_shards(tensor: torch.Tensor, box: Box) -> tuple[int, torch.Tensor]:
    """This shard's number, and the table of all shards' boxes.

    The table is sharded as the tensor is, so the audit shows that every rank gave its shard.
    """
    own = torch.tensor([box], dtype=torch.int64, device="cpu")
    if not isinstance(tensor, DTensor):
        return 0, own
    mesh, number = tensor.device_mesh, 0
    placements: list[Any] = []
    for placement, position, size in zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=True):
        placements.append(Replicate() if placement.is_replicate() else Shard(0))
        if not placement.is_replicate():
            number = number * size + position
    return number, DTensor.from_local(own, mesh, placements)


def reads_as_its_inner_tensor(wrapper: Any) -> bool:
    """Such as the weights of float8 training, which a plain model must be able to load."""
    try:
        (inner,) = flatten(wrapper.detach()).tensors.values()  # Detached, as in a state_dict(): that drops caches.
        if (inner.dtype, inner.shape) != (wrapper.dtype, wrapper.shape):
            return False
        return torch.allclose(torch.empty_like(inner).copy_(wrapper), inner, rtol=0, atol=0, equal_nan=True)
    except Exception:  # It has several inner tensors, or lacks one of these operators.
        return False
