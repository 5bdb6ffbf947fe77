"""A background save of sharded weights that are changed while it copies them."""

import threading
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from stagewise import Checkpointer, StagewiseError
from stagewise.checkpoint.save.staging import Snapshot
from tests.integration.checkpoint.parallel import mesh_of, same_error
from tests.unit.checkpoint.models import Net

CHANGES = {"whole": lambda weight: weight.add_(1), "shard": lambda weight: weight.to_local().add_(1)}


@torch.no_grad()
def change_before_the_copy(folder, how):
    model, changed, take = fully_shard(Net(), mesh=mesh_of(shard=2)), threading.Event(), Snapshot.take
    with (
        mock.patch.object(Snapshot, "take", lambda *arguments: (changed.wait(60), take(*arguments))[1]),
        Checkpointer(folder, model=model, optimizer=torch.optim.SGD(model.parameters()), background=True) as run,
    ):
        run.save(1)
        CHANGES[how](model.head.weight)
        changed.set()


@pytest.mark.parametrize("how", CHANGES)
def test_a_sharded_weight_changed_behind_the_snapshot_is_not_committed(ranks, tmp_path, how):
    assert "head.weight changed" in same_error(ranks(2).outcomes(change_before_the_copy, tmp_path, how), StagewiseError)
    assert not list(tmp_path.glob("step-*"))
