"""The default layout: the fastest of those that fit."""

from itertools import combinations, pairwise

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stagewise import plan_stages
from stagewise.pipeline.balance import balance
from stagewise.pipeline.costs import Workload
from stagewise.training.balancing import default_layout, estimate_time
from stagewise.training.schedules import Schedule

GIB = 2**30


def llama(**sizes):
    defaults = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16, "num_attention_heads": 4}
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**(defaults | sizes)))


def layers_on_stages(model, schedule="1F1B", microbatches=8, **workload):
    layout = default_layout(model, Schedule(schedule, 2), microbatches, Workload(**workload))
    return [sum(".layers." in name for name in stage.modules) for stage in layout.stages]


def test_an_embedding_costs_no_time_and_a_head_a_great_deal():
    model = llama(vocab_size=32768)
    assert layers_on_stages(model) in ([11, 5], [12, 4])
    assert layers_on_stages(llama(vocab_size=512)) == [8, 8]
    assert plan_stages(model, 2).stages[1].modules[0] == "model.layers.8"


def test_layers_with_no_backward_cost_a_third():
    model = llama(vocab_size=512)
    for module in (model.model.embed_tokens, *model.model.layers[:12]):
        module.requires_grad_(False)
    assert layers_on_stages(model) == [12, 4]


def test_the_fastest_layout_gives_way_to_one_that_fits():
    model = llama(vocab_size=262144, hidden_size=2048, intermediate_size=8192, num_attention_heads=16)
    fastest, tight = (layers_on_stages(model, recomputes=True, device_bytes=size * GIB) for size in (80, 23))
    assert fastest == [11, 5] and tight == [10, 6]
    assert layers_on_stages(model, recomputes=True, device_bytes=GIB) == [9, 7]  # The head has a second gradient.


def test_microbatches_in_flight_count_as_memory():
    model, workload = llama(vocab_size=32768), {"tokens": 65536, "device_bytes": 150 * GIB}
    assert layers_on_stages(model, "GPipe", **workload)[0] < layers_on_stages(model, "1F1B", **workload)[0]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 9)), min_size=2, max_size=7), st.data())
def test_no_cut_that_fits_has_a_faster_slowest_stage(items, data):
    costs, sizes = zip(*items, strict=True)
    count, capacity = data.draw(st.integers(1, len(items))), data.draw(st.integers(0, 40))

    def excess_and_time(runs):
        most = max(sum(sizes[start:end]) for start, end in runs)
        return max(most, capacity), max(sum(costs[start:end]) for start, end in runs)

    cuts = (list(pairwise([0, *each, len(costs)])) for each in combinations(range(1, len(costs)), count - 1))
    chosen = [(run.start, run.stop) for run in balance(costs, count, [sizes] * count, capacity)]
    assert excess_and_time(chosen) == min(map(excess_and_time, cuts))


@pytest.mark.parametrize(("schedule", "bubble"), [("1F1B", 1 / 9), ("GPipe", 1 / 9), ("Interleaved1F1B", 1 / 17)])
def test_the_bubble_of_equal_stages_is_the_schedules_own(schedule, bubble):
    model, schedule = llama(vocab_size=8), Schedule(schedule, 2)
    layout = default_layout(model, schedule, 8, Workload())
    estimate = estimate_time(model, layout, schedule.order(schedule.stage_count, 8), Workload())
    assert estimate.shares == pytest.approx([1 / schedule.stage_count] * schedule.stage_count, abs=1e-3)
    assert estimate.bubble == pytest.approx(bubble, abs=1e-3)


def test_a_schedule_from_a_file_decides_the_placement(tmp_path):
    (tmp_path / "v.csv").write_text("0F0,3F0,3B0,0B0\n1F0,2F0,2B0,1B0\n")
    layout = default_layout(llama(), Schedule(tmp_path / "v.csv", 2), 8, Workload())
    assert [stage.rank for stage in layout.stages] == [0, 1, 1, 0]
