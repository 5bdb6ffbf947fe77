"""An Accelerate loop with Stagewise's writer, reader and audit in place of `save_state` and `load_state`.

accelerate launch --num_processes 2 accelerate_loop.py    # again, on any number of ranks, to go on
"""

import os

import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from stagewise import AtomicStorageWriter, AuditedSavePlanner, VerifiedStorageReader

FOLDER = "outputs/latest"

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
inner = optimizer.optimizer  # Accelerate's wrapper has no state of its own.


def state(step):
    weights, optimizer_state = get_state_dict(model, inner)
    return {"model": weights, "optimizer": optimizer_state, "step": step}


done = 0
if os.path.exists(f"{FOLDER}/stagewise.json"):  # Writing this file is the commit.
    dcp.load(loaded := state(0), storage_reader=VerifiedStorageReader(FOLDER))
    set_state_dict(model, inner, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    done = loaded["step"]

for step in range(done + 1, done + 4):
    batch = torch.randn(8, 8, generator=torch.Generator().manual_seed(step)).to(accelerator.device)
    accelerator.backward(model(batch.chunk(accelerator.num_processes)[accelerator.process_index]).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    # The audit refuses the save if the replicas have drifted apart.
    dcp.save(state(step), storage_writer=AtomicStorageWriter(FOLDER), planner=AuditedSavePlanner())

accelerator.end_training()
