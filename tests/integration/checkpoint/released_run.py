"""The library's run in `fixtures/release-0.1.0`, which that release wrote with `train(folder, 3)` on two ranks."""

import torch
import torch.distributed as dist
from torch import nn

import stagewise

STAGES = [["embed", "blocks.0"], ["blocks.1", "head"]]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def take_step(model, optimizer, step):
    """Each tensor moves by itself, so a stage and the unsplit model get the same bits on any one machine."""
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * step + 0.5
    optimizer.step()
    for buffer in model.buffers():
        buffer += step


def train(folder, last_step):
    """Resume if there is a step, go on to `last_step` and save it. Returns what the resume gave besides tensors."""
    torch.manual_seed(last_step)
    model = Model()
    layout = stagewise.plan_stages(model, 2, modules=STAGES)
    (part,) = stagewise.split_model(model, layout, dist.get_rank())
    optimizer = torch.optim.AdamW(part.parameters(), lr=last_step / 100)
    with stagewise.Checkpointer(folder, model=part, optimizer=optimizer, layout=layout, keep=1) as checkpoints:
        report = checkpoints.resume()
        for step in range(report.step + 1 if report else 1, last_step + 1):
            take_step(part, optimizer, step)
        checkpoints.save(last_step, extra={"data": {"position": [last_step, 7]}}, per_rank={"seed": dist.get_rank()})
    return report and (report.step, report.extra, report.per_rank)
