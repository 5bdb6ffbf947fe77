"""Background saves on live ranks."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from stagewise import Checkpointer, load
from tests.integration.checkpoint.parallel import mesh_of
from tests.unit.checkpoint.models import Net, assert_same, tensors_of

CHANGES = {
    "whole": lambda weight: weight.add_(1),
    "shard": lambda weight: weight.to_local().data.add_(1),
    "foreach": lambda weight: torch._foreach_add_([weight], 1),
}


@torch.no_grad()
def change_before_the_write(folder, how):
    model, changed, run = fully_shard(Net(), mesh=mesh_of(shard=2)), threading.Event(), threading.Thread.run
    with (
        mock.patch.object(threading.Thread, "run", lambda thread: (changed.wait(60), run(thread))),
        Checkpointer(folder, model=model, optimizer=torch.optim.SGD(model.parameters()), background=True) as saves,
    ):
        saves.save(1)
        CHANGES[how](model.head.weight)
        changed.set()


@pytest.mark.parametrize("how", CHANGES)
def test_a_sharded_weight_is_saved_as_it_was_at_the_call(ranks, tmp_path, how):
    ranks(2).run(change_before_the_write, tmp_path, how)
    model = Net(seed=1)
    load(tmp_path / "step-1", model=model)
    assert_same(tensors_of(model), tensors_of(Net()))


def list_steps_on_one_rank(folder, background):
    seen = []
    on_saved = (lambda *_: seen.append(saves.steps())) if dist.get_rank() else None
    with Checkpointer(folder, model=Net(), background=background, on_saved=on_saved) as saves:
        saves.save(1)
    return seen


@pytest.mark.parametrize("background", [False, True])
def test_one_rank_alone_may_list_the_steps_in_on_saved(ranks, tmp_path, background):
    assert ranks(2).run(list_steps_on_one_rank, tmp_path, background) == [[], [[1]]]
