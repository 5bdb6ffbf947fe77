"""What the ranks run. It imports little, so that they start fast."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import stagewise
from tests.unit.tools import samples


def save_with_stock_dcp(state_files, path):
    dcp.save(torch.load(state_files[dist.get_rank()]), checkpoint_id=path)


def save_sharded_with(writer, path):
    """The toy model on all ranks: its matrices sharded, its norms replicated."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {}
    for name, tensor in samples.trained()[0].state_dict().items():
        state[name] = distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) if tensor.ndim == 2 else tensor
    if writer == "no collectives":
        dcp.save(state | {"step": 3, "rng": torch.tensor([dist.get_rank()])}, checkpoint_id=path, use_collectives=False)
    elif writer == "safetensors":
        files = dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS)
        dcp.save(state | {"step": 3}, storage_writer=files)
    else:
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(path), save_distributed=True))


def save_stages_without_collectives(path):
    stage, _ = samples.stages_of(*samples.trained(), [[0, 1], [2, 3]])[dist.get_rank()]
    dcp.save(stage.state_dict(), checkpoint_id=path, use_collectives=False)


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
