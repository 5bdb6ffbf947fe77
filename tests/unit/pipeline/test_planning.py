from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from stagewise import LayoutError, plan_stages, split_model
from stagewise.pipeline.balance import balance
from stagewise.pipeline.planning import stage_layers, stage_sizes, stage_units
from tests.unit.pipeline.models import WIDTH, Plain, all_parts
from tests.unit.pipeline.test_running import TwoStacks, WithPositions


def test_llama3_8b_splits_into_halves_that_keep_their_layer_numbers():
    pytest.importorskip("torchtitan.models")  # The library's tests also run where it is installed alone.
    from torchtitan.models.llama3 import Transformer, llama3_args

    with torch.device("meta"):
        model = Transformer(llama3_args["8B"])
    layout = plan_stages(model, 2)
    assert layout.stages[1].modules == (*(f"layers.{n}" for n in range(16, 32)), "norm", "output")
    modules = [*all_parts(model, layout), model]
    *halves, whole = (sum(tensor.nbytes for tensor in module.state_dict().values()) for module in modules)
    assert [size.bytes for size in stage_sizes(model, layout)] == halves
    assert sum(halves) == whole
    assert halves == pytest.approx([whole / 2] * 2, rel=0.01)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.data())
def test_no_other_cut_has_a_lighter_heaviest_stage(costs, data):
    count = data.draw(st.integers(1, len(costs)))
    runs = balance(costs, count)
    assert all(runs)
    assert [position for run in runs for position in run] == list(range(len(costs)))
    others = (pairwise([0, *cuts, len(costs)]) for cuts in combinations(range(1, len(costs)), count - 1))
    best = min(max(sum(costs[start:end]) for start, end in other) for other in others)
    assert max(sum(costs[position] for position in run) for run in runs) == best


def test_a_heavy_embedding_leaves_its_stage_one_layer():
    model = Plain(layers=12)
    model.embed = nn.Embedding(10_000, WIDTH)
    first, second = plan_stages(model, 2).stages
    assert first.modules == ("embed", "blocks.0")
    assert second.modules == (*(f"blocks.{n}" for n in range(1, 12)), "norm", "head")


def test_units_come_in_forward_order_whatever_their_order_of_registration():
    layers = [f"{stack}.{number}" for number in range(4) for stack in ("gates", "blocks")]
    assert stage_units(TwoStacks()) == ["embed", *layers, "head"]
    units = stage_units(WithPositions())
    assert (units[:2], units[-2:]) == (["embed", "positions"], ["head", "temperature"])


def test_a_model_with_no_stack_splits_by_its_children_and_keeps_norm_and_head_together():
    model = nn.Module()
    model.embed, model.norm, model.head = nn.Embedding(2, 2), nn.LayerNorm(2), nn.Linear(2, 100)
    assert [stage.modules for stage in plan_stages(model, 2).stages] == [("embed",), ("norm", "head")]


@pytest.mark.parametrize(("placement", "expected"), [("loop", [0, 1, 0, 1]), ("v", [0, 1, 1, 0])])
def test_virtual_stages_are_dealt_to_ranks(placement, expected):
    assert [stage.rank for stage in plan_stages(Plain(), 2, num_stages=4, placement=placement).stages] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp_degree": 5}, "5 stages are more than the 4 layers of Plain. Use at most 4"),
        ({"pp_degree": 0}, "give 1 or more"),
        ({"num_stages": 3}, "Use a multiple of 2"),
        ({"num_stages": 2, "placement": "v"}, "need 4 stages"),
        ({"placement": "w"}, "Use 'loop' or 'v'"),
        ({"modules": ["embed", "head"]}, "one list of names per stage"),
        ({"modules": [["embed"], [3]]}, "3, which is no name"),
        ({"modules": [["embed"], ["head"]], "num_stages": 4}, "modules lists 2 stages"),
        ({"modules": [["embed", "blocks", "norm", "head"], []]}, "Stage 1 holds nothing"),
        ({"modules": [["embed", "block.0"], ["head"]]}, "'block.0'. Did you mean 'blocks.0'"),
        ({"modules": [["embed", "norm"], ["norm"]]}, "'norm' is named twice, by stage 0 and by stage 1"),
        ({"modules": [["blocks"], ["blocks.3"]]}, "'blocks.3' is named twice.*part of 'blocks'"),
        ({"modules": [["embed", "blocks"], ["head"]]}, "No stage holds norm.bias, norm.weight.*Add norm "),
        ({"modules": [["embed", "count"], ["head"]]}, "'count' is a buffer"),
        ({"modules": [["embed._orig_mod"], ["head"]]}, "Split the plain model, then wrap"),
    ],
)
def test_a_layout_that_cannot_be_names_its_fault(options, message):
    model = Plain()
    model.register_buffer("count", torch.zeros(()))
    with pytest.raises(LayoutError, match=message):
        plan_stages(model, **{"pp_degree": 2, **options})


@pytest.mark.parametrize(("model", "message"), [(nn.ReLU(), "nothing to split"), (nn.LazyLinear(2), "no shape yet")])
def test_a_model_without_weights_cannot_be_planned(model, message):
    with pytest.raises(LayoutError, match=message):
        plan_stages(model, 1)


def test_the_split_refuses_another_model_rank_or_kind_of_forward():
    layout = plan_stages(Plain(), 2)
    with pytest.raises(LayoutError, match="planned for another model"):
        split_model(Plain(tied=True), layout, 0)
    with pytest.raises(LayoutError, match="ranks 0 to 1, and pp_rank is 2"):
        split_model(Plain(), layout, 2)
    with pytest.raises(LayoutError, match="pass 'own' or a callable"):
        split_model(Plain(), layout, 0, forward="auto")


def test_the_layers_are_the_entries_of_the_stack():
    assert stage_layers(Plain(layers=2)) == ["blocks.0", "blocks.1"]
