"""What the ranks run. It imports little, so that they start fast."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stagewise
from tests.unit.tools import samples


def save_with_stock_dcp(state_files, path):
    dcp.save(torch.load(state_files[dist.get_rank()]), checkpoint_id=path)


def save_renumbered_stages(path, dealt, sharded):
    """Two pipeline ranks with two data-parallel ranks each. The audit refuses the save."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    stages = [stage for stage, _ in samples.stages_of(*samples.trained(8), dealt[mesh.get_local_rank("pp")])]
    for stage in stages if sharded else ():
        fully_shard(stage, mesh=mesh["dp"])
    try:
        stagewise.save(path, model=stages, extra={"step": 1}, per_rank={"rank": dist.get_rank()})
    except stagewise.KeyCollisionError:
        return "refused"
    return "saved"
