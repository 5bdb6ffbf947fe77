"""A plain FSDP2 loop that calls DCP itself, with Stagewise's writer, reader and audit in place of the stock ones.

torchrun --nproc-per-node 2 fsdp2_loop.py    # again, on any number of ranks, to go on
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from stagewise import AtomicStorageWriter, AuditedSavePlanner, VerifiedStorageReader

FOLDER = "outputs/latest"

dist.init_process_group()
torch.manual_seed(0)
model = fully_shard(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def state(step):
    weights, optimizer_state = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": optimizer_state, "step": step}


done = 0
if os.path.exists(f"{FOLDER}/stagewise.json"):  # Writing this file is the commit.
    dcp.load(loaded := state(0), storage_reader=VerifiedStorageReader(FOLDER))
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    done = loaded["step"]

for step in range(done + 1, done + 4):
    batch = torch.randn(8, 8, generator=torch.Generator().manual_seed(step))
    model(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    # Saving over the only checkpoint is safe: the old one stays until the new one is committed.
    dcp.save(state(step), storage_writer=AtomicStorageWriter(FOLDER), planner=AuditedSavePlanner())

dist.destroy_process_group()
