"""Ways to spread the small model over live ranks."""

import math
from functools import cache

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from stagewise import plan_stages, split_model

WAYS = {
    "plain": {"none": 4},
    "ddp": {"ddp": 4},
    "tp": {"tp": 4},
    "fsdp": {"shard": 4},
    "hsdp": {"replicate": 2, "shard": 2},
    "fsdp x tp": {"shard": 2, "tp": 2},
    "pp x fsdp": {"pp": 2, "shard": 2},
    "pp x tp": {"pp": 2, "tp": 2},
}


@cache
def mesh_of(**degrees):
    assert math.prod(degrees.values()) == torch.distributed.get_world_size()
    return init_device_mesh("cpu", tuple(degrees.values()), mesh_dim_names=tuple(degrees))


def spread(model, way):
    """Return what this rank holds of ``model``, and the layout if there are stages."""
    degrees, layout = WAYS[way], None
    mesh = mesh_of(**degrees)
    if "pp" in degrees:
        layout = plan_stages(model, degrees["pp"])
        (model,) = split_model(model, layout, mesh["pp"].get_local_rank(), forward="own")
    layers = [layer for layer in model.layers if layer is not None]
    if "tp" in degrees:
        for layer in layers:
            parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if "shard" in degrees:
        for module in (*layers, model):
            fully_shard(module, mesh=mesh[tuple(name for name in degrees if name in ("replicate", "shard"))])
    return DistributedDataParallel(model) if "ddp" in degrees else model, layout


def pull(model, optimizer):
    """A step whose result does not depend on the layout: each weight is its own gradient."""
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()


def unwrapped(model):
    return model.module if isinstance(model, DistributedDataParallel) else model


def same_error(outcomes, kind):
    """The one message that every rank raised."""
    assert [type(outcome) for outcome in outcomes] == [kind] * len(outcomes), outcomes
    (message,) = {str(outcome) for outcome in outcomes}
    return message
