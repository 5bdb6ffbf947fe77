"""Parameters that are views of one memory, as peft's ``ensure_weight_tying`` makes them."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import stagewise
from stagewise import Layout, LayoutError, TiedWeights, plan_stages, split_model
from tests.integration.huggingface.models import TOKENS, built, loaded, make_source, state_of

LORA = peft.LoraConfig(r=4, target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)


def descend(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.data -= 0.05 * parameter.grad
            parameter.grad = None


def loss_of(logits):
    return nn.functional.cross_entropy(logits.flatten(0, 1), TOKENS.flatten().flip(0))


@pytest.mark.parametrize("pp_degree", [1, 2])
@pytest.mark.parametrize("from_meta", [False, True])
def test_an_adapter_that_peft_ties_trains_as_in_the_unsplit_model(tmp_path, pp_degree, from_meta):
    whole = peft.get_peft_model(make_source(tmp_path).double(), copy.deepcopy(LORA))
    if from_meta:
        parts, layout = built(tmp_path, pp_degree, forward=None, peft_config=LORA)
    else:
        model = peft.get_peft_model(loaded(tmp_path), copy.deepcopy(LORA))
        layout = plan_stages(model, pp_degree)
        parts = [part for rank in range(pp_degree) for part in split_model(model, layout, rank)]
    assert Layout.from_json(layout.to_json()) == layout
    for part in parts:
        part.double()
    whole.load_state_dict(state_of(parts))
    for _ in range(7):
        loss_of(whole(TOKENS).logits).backward()
        descend(whole.parameters())
        values = (TOKENS,)
        for part in parts:
            values = part(*values)
            values = values if isinstance(values, tuple) else (values,)
        loss_of(values[0] if isinstance(values[0], torch.Tensor) else values[0].logits).backward()
        TiedWeights(parts, layout).sum_gradients()
        descend(parameter for part in parts for parameter in part.parameters())
    torch.testing.assert_close(state_of(parts), dict(whole.state_dict()))


def autoencoder(view):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 3, bias=False), nn.Linear(3, 5, bias=False))
    model[1].weight = nn.Parameter(view(model[0].weight.detach()))
    return model


def summed_gradient(shard):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    model, stage = autoencoder(torch.t), mesh["pp"].get_local_rank()
    layout = plan_stages(model, 2)
    (part,) = split_model(model, layout, stage)
    if shard:
        fully_shard(part, mesh=mesh["dp"])
    (weight,) = part.parameters()
    weight.detach().add_(stage)
    gradient = torch.arange(15.0).reshape(weight.shape)
    weight.grad = distribute_tensor(gradient, mesh["dp"], weight.placements) if shard else gradient
    ties = TiedWeights(part, layout, mesh["pp"].get_group())
    ties.broadcast()
    ties.sum_gradients()
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in (weight.detach(), weight.grad)]
    return [(each.T if stage else each).tolist() for each in whole], len(ties.duplicates()) == stage


@pytest.mark.parametrize("world_size", [2, 4])
def test_a_transposed_tie_is_kept_between_ranks_and_their_shards(ranks, world_size):
    total = torch.arange(15.0).reshape(3, 5) + torch.arange(15.0).reshape(5, 3).T
    expected = [autoencoder(torch.t)[0].weight.tolist(), total.tolist()]
    assert ranks(world_size).run(summed_gradient, world_size == 4) == [(expected, True)] * world_size


def test_two_parameters_of_one_memory_are_a_tie_and_another_overlap_is_refused(tmp_path):
    model = autoencoder(lambda weight: weight)
    layout = plan_stages(model, 1)
    assert layout.ties == (("0.weight", "1.weight"),)
    stagewise.save(tmp_path / "step", model=split_model(model, layout, 0, forward="own"), layout=layout)
    with pytest.raises(LayoutError, match="share memory"):
        plan_stages(autoencoder(lambda weight: weight.reshape(5, 3)), 2)
    fused = torch.zeros(30)
    model[0].weight, model[1].weight = (nn.Parameter(half.view(3, 5)) for half in fused.chunk(2))
    assert plan_stages(model, 2).ties == ()


def test_materialize_keeps_a_transposed_tie_of_an_unsplit_model():
    with torch.device("meta"):
        model = autoencoder(torch.t)
    stagewise.materialize(model, "cpu")
    model[0].weight.data.copy_(torch.arange(15.0).reshape(3, 5))
    assert torch.equal(model[1].weight, model[0].weight.T)
