"""Checkpoints of released formats must open, whole, for ever. Never write a fixture again.

Each was saved on two ranks, one stage each: every weight of `Tiny` counts up from the sum of its name's bytes,
its momentum is its negative, and `extra` and `per_rank` are as asserted below.
"""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import stagewise
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.tools.diff import diff_checkpoints
from stagewise.tools.verify import verify_checkpoint
from tests.unit.reliability.runs import assert_tidy, damage, visible

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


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


@pytest.mark.parametrize(("version", "fixture"), [(1, FORMAT_1), (2, FORMAT_2)])
def test_each_format_opens_whole(version, fixture):
    model = Tiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.1)
    report = stagewise.load(fixture, model=model, optimizer=optimizer)

    for name, parameter in model.named_parameters(remove_duplicate=False):
        assert torch.equal(parameter, saved_value(name, parameter))
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], -saved_value(name, parameter))
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.25, 0.9)
    assert (report.format_version, report.extra) == (version, {"step": 7, "data": {"position": [1, 2]}})
    assert [stage.modules for stage in report.layout.stages] == [("embed", "blocks.0"), ("blocks.1", "head")]
    assert report.layout.ties == (("embed.weight", "head.weight"),)
    with StoredCheckpoint(fixture) as stored:
        assert [stored.read(f"per_rank.{rank}.seed") for rank in (0, 1)] == [10, 11]
    assert verify_checkpoint(fixture).ok


def test_the_same_state_compares_equal_across_formats():
    assert diff_checkpoints(FORMAT_1, FORMAT_2).equal


@pytest.mark.parametrize("file", ["data", ".metadata", "manifest"])
def test_a_run_holds_both_formats_and_falls_back_from_one_to_the_other(tmp_path, file):
    for step, fixture in enumerate([FORMAT_1, FORMAT_2, FORMAT_1], 1):
        shutil.copytree(fixture, tmp_path / f"step-{step}")
    damage(tmp_path / "step-3", file, "cut")
    model = Tiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.1)
    with stagewise.Checkpointer(tmp_path, model=model, optimizer=optimizer, keep=1) as checkpoints:
        report = checkpoints.resume()
        assert report.format_version == 2
        checkpoints.save(3, extra=report.extra, per_rank={"seed": 10})
    assert visible(tmp_path) == ["step-3", "step_3.damaged"]


def test_a_save_over_format_1_leaves_none_of_its_files(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    stagewise.save(tmp_path, model=Tiny())
    assert_tidy(tmp_path)
    assert stagewise.load(tmp_path, model=Tiny()).format_version == 2
