"""Checkpoints of released formats must open, whole, for ever. Never write a fixture again.

`format-1` was saved on two ranks, one stage each: every weight of `Tiny` counts up from the sum of its name's bytes,
its momentum is its negative, and `extra` and `per_rank` are as asserted below.
"""

from pathlib import Path

import torch
from torch import nn

import stagewise
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3, 2)
        self.blocks = nn.ModuleList([nn.Linear(2, 2, bias=False, dtype=d) for d in (torch.float32, torch.float64)])
        self.head = nn.Linear(2, 3, bias=False)
        self.head.weight = self.embed.weight


def saved_value(name, like):
    first = sum(name.replace("head", "embed").encode())
    return torch.arange(first, first + like.numel()).reshape(like.shape).to(like.dtype)


def test_format_1_opens_whole():
    model = Tiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.1)
    report = stagewise.load(FORMAT_1, model=model, optimizer=optimizer)

    for name, parameter in model.named_parameters(remove_duplicate=False):
        assert torch.equal(parameter, saved_value(name, parameter))
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], -saved_value(name, parameter))
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.25, 0.9)
    assert (report.format_version, report.extra) == (1, {"step": 7, "data": {"position": [1, 2]}})
    assert [stage.modules for stage in report.layout.stages] == [("embed", "blocks.0"), ("blocks.1", "head")]
    assert report.layout.ties == (("embed.weight", "head.weight"),)
    with StoredCheckpoint(FORMAT_1) as stored:
        assert [stored.read(f"per_rank.{rank}.seed") for rank in (0, 1)] == [10, 11]
