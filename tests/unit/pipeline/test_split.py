"""Names and tensors survive any split of any module tree."""

import gc
import random
import weakref
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stagewise
from stagewise import LayoutError, TiedWeights, plan_stages, split_model
from stagewise.pipeline.planning import stage_units
from stagewise.pipeline.structure import keep_modules
from stagewise.pipeline.wrappers import canonical_names
from tests.unit.pipeline.models import Plain, all_parts, tokens


def random_tree(draw, depth=0):
    if depth == 3 or (depth and draw.random() < 0.5):
        return draw.choice([nn.Linear, nn.Embedding, nn.BatchNorm1d])(draw.randint(1, 3), 2)
    entries = [random_tree(draw, depth + 1) for _ in range(draw.choice([2, 3, 11] if depth == 0 else [1, 2, 3]))]
    parent = draw.choice([nn.ModuleList, nn.Sequential, nn.ModuleDict, nn.Module])()
    for number, entry in enumerate(entries):
        parent.add_module(f"child{number}" if type(parent) is nn.Module else str(number), entry)
    if draw.random() < 0.3:
        parent.scale = nn.Parameter(torch.randn(3, dtype=draw.choice([torch.float32, torch.bfloat16])))
    if draw.random() < 0.3:
        parent.register_buffer("table", torch.randint(1000, (2,)), persistent=draw.random() < 0.7)
    return parent


def random_model(seed):
    draw = random.Random(seed)
    model = nn.ModuleDict({"body": random_tree(draw)})
    holders = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)]
    for holder in draw.sample(holders, min(len(holders), draw.randint(0, 3))):
        holder.weight = holders[0].weight
    return model


def random_layout(model, draw):
    units = stage_units(model)
    count = draw.randint(1, min(6, len(units)))
    modules = [units[a:b] for a, b in pairwise([0, *sorted(draw.sample(range(1, len(units)), count - 1)), len(units)])]
    if count % 2 == 0 and draw.random() < 0.5:
        return plan_stages(model, count // 2, placement=draw.choice(["v", "loop"]), modules=modules)
    return plan_stages(model, count, modules=modules)


@pytest.mark.parametrize("seed", range(40))
def test_stages_partition_the_names_and_any_other_layout_loads_every_bit(seed, tmp_path):
    draw, model = random.Random(seed), random_model(seed)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape) * 100)
    whole = {key: value.clone() for key, value in model.state_dict().items()}
    layout = random_layout(model, draw)
    parts = all_parts(model, layout)
    assert sorted(key for part in parts for key in part.state_dict() if key not in layout.shared) == sorted(
        whole.keys() - set(layout.shared)
    )
    for stage, part in zip(layout.stages, parts, strict=True):
        assert set(part.state_dict()) == {key for key in whole if layout.owner(key) == stage} | set(layout.shared)
    assert list(model.state_dict()) == list(whole)

    stagewise.save(tmp_path / "checkpoint", model=parts, layout=layout)
    other = random_model(seed)
    loaded = all_parts(other, random_layout(other, draw))
    stagewise.load(tmp_path / "checkpoint", model=loaded)
    assert {key for part in loaded for key in part.state_dict()} == set(whole)
    assert all(torch.equal(value, whole[key]) for part in loaded for key, value in part.state_dict().items())


def test_a_part_holds_the_models_own_tensors_and_no_others():
    model = Plain()
    (part,) = split_model(model, plan_stages(model, 2), 1)
    assert all(parameter is model.get_parameter(name) for name, parameter in part.named_parameters())
    embedding = weakref.ref(model.embed.weight)
    del model
    gc.collect()
    assert embedding() is None


def test_a_kept_copy_shares_memory_until_it_is_emptied_and_never_changes_the_model():
    model = Plain()
    address = model.blocks[2].norm.weight.data_ptr()
    kept = keep_modules(model, ["blocks.2"])
    assert list(kept.state_dict()) == [key for key in model.state_dict() if key.startswith("blocks.2.")]
    assert kept.blocks[2].norm.weight.data_ptr() == address
    kept.to_empty(device="cpu")
    assert kept.blocks[2].norm.weight.data_ptr() != address == model.blocks[2].norm.weight.data_ptr()


def test_a_tie_is_one_parameter_within_a_stage_and_two_in_two_stages_of_a_rank():
    model = Plain(tied=True)
    (whole,) = split_model(model, plan_stages(model, 1), 0)
    assert whole.head.weight is whole.embed.weight
    layout = plan_stages(model, 1, placement="v")
    first, last = parts = split_model(model, layout, 0)
    assert last.head.weight.data_ptr() != first.embed.weight.data_ptr()
    ties = TiedWeights(parts, layout)
    last.head.weight = nn.Parameter(torch.zeros_like(last.head.weight))
    ties.broadcast()
    assert torch.equal(last.head.weight, model.embed.weight)
    assert [id(spare) for spare in ties.duplicates()] == [id(last.head.weight)]
    with pytest.raises(LayoutError, match="holds 1 of 2 stages"):
        TiedWeights([first], layout)


def test_wrapper_prefixes_are_dropped_in_any_order_but_a_child_called_module_is_not():
    model = nn.ModuleDict({"module": Plain()})
    names = list(model.state_dict())
    blocks = model["module"].blocks
    blocks[0] = torch.compile(checkpoint_wrapper(nn.DataParallel(blocks[0])), backend="eager")
    blocks[1] = checkpoint_wrapper(torch.compile(blocks[1], backend="eager"))
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    canonical = canonical_names(wrapped)
    assert [canonical(key) for key in wrapped.state_dict()] == names
    assert [canonical(key) for key, _ in wrapped.named_parameters()] == names


def test_parts_run_after_they_and_their_layers_are_wrapped():
    model = Plain()
    layout = plan_stages(model, 2)
    first, second = all_parts(model, layout)
    second.blocks[2] = checkpoint_wrapper(second.blocks[2])
    assert torch.equal(torch.compile(second, backend="eager")(first(tokens())), model(tokens()))
