"""Tied weights on real ranks, plain and sharded."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from stagewise import LayoutError, TiedWeights, plan_stages, split_model
from tests.unit.pipeline.models import Plain, tokens

NAMES = ["embed", "head"]


def seeded(seed, like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


def exchange_shards(placements):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
    rank, model = mesh["pp"].get_local_rank(), Plain(tied=True)
    layout = plan_stages(model, 2)
    (part,) = split_model(model, layout, rank)
    ties = TiedWeights([part], layout, mesh["pp"].get_group())
    holder, like = part.get_submodule(NAMES[rank]), model.head.weight
    holder.weight = nn.Parameter(distribute_tensor(seeded(rank, like), mesh["tp"], [placements[rank]]))
    holder.weight.grad = distribute_tensor(seeded(10 + rank, like), mesh["tp"], [placements[rank]])
    ties.broadcast()
    ties.sum_gradients()
    total = seeded(10, like) + seeded(11, like)
    assert torch.equal(holder.weight.full_tensor(), seeded(0, like))
    assert torch.equal(holder.weight.grad.full_tensor(), total)
    torch.testing.assert_close(ties.clip_grad_norm_(1.0), total.norm())
    torch.testing.assert_close(holder.weight.grad.full_tensor(), total / total.norm())


@pytest.mark.parametrize("placements", [(Shard(0), Shard(0)), (Shard(1), Shard(0)), (Replicate(), Shard(0))])
def test_sharded_copies_become_equal_and_count_once(ranks, placements):
    ranks(4).run(exchange_shards, placements)


def train_under_fsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    rank, group = mesh["pp"].get_local_rank(), mesh["pp"].get_group()
    torch.manual_seed(0)
    whole = copy.deepcopy(model := Plain(tied=True))
    whole(tokens(4)).square().mean().backward()
    layout = plan_stages(model, 2)
    (part,) = split_model(model, layout, rank)
    ties = TiedWeights([part], layout, group)
    for module in [*filter(None, part.blocks), part]:
        fully_shard(module, mesh=mesh["dp"]).set_force_sum_reduction_for_comms(True)
    stage = PipelineStage(part, rank, 2, torch.device("cpu"), group=group)
    mine = tokens(4).chunk(2)[mesh["dp"].get_local_rank()]
    ScheduleGPipe(stage, 1, loss_fn=lambda y, _: y.square().mean()).step(*[mine] * (rank == 0), target=mine)
    ties.sum_gradients()
    torch.testing.assert_close(ties.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
    for name, parameter in part.named_parameters():
        torch.testing.assert_close(parameter.grad.full_tensor(), whole.get_parameter(name).grad)


def test_parts_sharded_by_fsdp_get_the_unsplit_models_gradients(ranks):
    ranks(4).run(train_under_fsdp)


def sum_over_four_ranks():
    model, rank = nn.ModuleList([nn.Linear(5, 5, bias=False)] * 4), dist.get_rank()
    layout = plan_stages(model, 4)
    (part,) = split_model(model, layout, rank)
    weight = part[rank].weight
    weight.grad = None if rank == 2 else seeded(rank, weight)
    TiedWeights([part], layout).sum_gradients()
    assert torch.equal(weight.grad, seeded(0, weight) + seeded(1, weight) + seeded(3, weight))


def test_every_holder_gets_the_same_bits_even_one_with_no_gradient(ranks):
    ranks(4).run(sum_over_four_ranks)


def freeze(frozen_ranks):
    model, rank = Plain(tied=True), dist.get_rank()
    layout = plan_stages(model, 2)
    parts = split_model(model, layout, rank)
    model.head.weight.requires_grad_(rank not in frozen_ranks)
    TiedWeights(parts, layout).sum_gradients()
    return model.head.weight.grad


def test_a_frozen_tie_gets_no_gradient(ranks):
    assert ranks(2).run(freeze, {0, 1}) == [None, None]


def test_a_tie_frozen_on_one_rank_only_is_an_error_on_both(ranks):
    for outcome in ranks(2).outcomes(freeze, {0}):
        assert isinstance(outcome, LayoutError)
        assert "requires_grad" in str(outcome)


def tie_with_wrong_rank():
    model = Plain(tied=True)
    layout = plan_stages(model, 2)
    TiedWeights(split_model(model, layout, 1 - dist.get_rank() % 2), layout)


@pytest.mark.parametrize(("size", "message"), [(2, "no part here holds it"), (4, "the process group has 4")])
def test_the_wrong_parts_or_the_wrong_group_are_refused(ranks, size, message):
    assert all(message in str(outcome) for outcome in ranks(size).outcomes(tie_with_wrong_rank))
