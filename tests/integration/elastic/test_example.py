"""The example's loop on changing numbers of ranks. `scripts/nightly/lost_nodes` runs it under torchrun, on hosts."""

import contextlib
import os
import runpy
from unittest import mock

import torch
import torch.distributed as dist

from tests.integration.training import jobs
from tests.integration.training.scenarios import TENSOR_TOLERANCE

EXAMPLE = str(jobs.ROOT / "examples" / "elastic_loop.py")


def run_example(folder, steps):
    with contextlib.chdir(folder), mock.patch.dict(os.environ, WORLD_SIZE=str(dist.get_world_size())):
        return runpy.run_path(EXAMPLE)["train"](steps, 2, f"node-{dist.get_rank()}", timeout=100)


def error_against_the_unsplit_model(folder, steps):
    example = runpy.run_path(EXAMPLE)
    model = example["build_model"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(1, steps + 1):
        tokens = example["batch_of"](step)
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = model.state_dict()
    for name, parameter in model.named_parameters():
        expected |= {f"optimizer.state.{name}.{slot}": value for slot, value in optimizer.state[parameter].items()}
    return jobs.largest_difference(jobs.read_checkpoint(folder / "outputs" / "elastic" / f"step-{steps}"), expected)


def test_the_loop_trains_as_the_unsplit_model_on_four_ranks_then_three(ranks, tmp_path):
    assert all(ranks(4).run(run_example, tmp_path, 1))
    assert all(ranks(3).run(run_example, tmp_path, 3))
    assert error_against_the_unsplit_model(tmp_path, 3) < TENSOR_TOLERANCE
