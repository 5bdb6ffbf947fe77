"""Metrics, reading and averaging, for checkpoints that live ranks sharded in different ways."""

import pytest
import torch.distributed as dist

from stagewise import Checkpointer, ConfigError, KeepBest, open_checkpoint
from stagewise.tools import average_checkpoints
from tests.integration.checkpoint.parallel import same_error, spread
from tests.unit.checkpoint.models import Net, assert_same, tensors_of

WAYS = ["pp x tp", "fsdp x tp", "hsdp"]


def save_in_each_way(folder):
    for step, way in enumerate(WAYS):
        model, layout = spread(Net(step), way)
        with Checkpointer(folder, model=model, layout=layout) as run:
            run.resume(exclude=["model"])
            run.save(step)


def test_sharded_tensors_are_read_whole_and_averaged_across_layouts(ranks, tmp_path):
    ranks(4).run(save_in_each_way, tmp_path / "run")
    steps, models = sorted(tmp_path.glob("run/step-*")), [tensors_of(Net(step)) for step in range(3)]
    for step, expected in zip(steps, models, strict=True):
        assert_same(dict(open_checkpoint(step)), expected)
    average_checkpoints(steps, tmp_path / "mean")
    mean = {key: (sum(model[key].double() for model in models) / 3).float() for key in models[0]}
    assert_same(dict(open_checkpoint(tmp_path / "mean")), mean)


def save_with_losses(folder, on_every_rank):
    with Checkpointer(folder, model=Net(), keep=1, keep_best=KeepBest("loss")) as run:
        for step, loss in enumerate([3, 1, 2, 4]):
            knows = dist.get_rank() == 1 or on_every_rank
            run.save(step, metrics={"loss": loss + dist.get_rank()} if knows else None)
        return run.steps()


@pytest.mark.parametrize("on_every_rank", [False, True])
def test_the_last_stage_alone_may_know_the_loss_but_ranks_may_not_disagree(ranks, tmp_path, on_every_rank):
    outcomes = ranks(2).outcomes(save_with_losses, tmp_path, on_every_rank)
    if on_every_rank:
        assert "Reduce it over the ranks" in same_error(outcomes, ConfigError)
    else:
        assert outcomes == [[1, 3]] * 2
