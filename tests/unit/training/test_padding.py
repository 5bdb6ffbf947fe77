"""Rows are grouped by length and trimmed where that changes nothing, and only there."""

from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.neftune import activate_neftune

from scripts.nightly.model_sweep.tasks import TASKS
from stagewise import Pipeline
from stagewise.training.grouping import group_by_length, microbatch_count
from tests.integration.stepping.oracle import assert_same_step, padded, tiny, with_oracle

LENGTHS = [40, 5, 21, 6, 20, 4]


def shapes_seen(pipe):
    shapes = []
    pipe.parts[0].get_input_embeddings().register_forward_hook(lambda _, args, out: shapes.append(args[0].shape))
    return shapes


def chats(side):
    batch = padded(LENGTHS, side=side, width=48)
    batch["labels"][batch["attention_mask"].cumsum(1) <= 2] = -100
    return batch


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("build", [tiny, lambda: TASKS["causal-lm"].build("gpt2", "cpu")], ids=["rotary", "learned"])
def test_rows_of_like_length_go_together_and_lose_their_padding(build, side):
    pipe, model = with_oracle(build(), microbatches=3)
    shapes = shapes_seen(pipe)
    assert_same_step(pipe, model, chats(side))
    assert sorted(shapes) == [(1, 40), (2, 21), (3, 6)]


def test_microbatches_that_the_user_cut_are_trimmed_and_stay_as_they_are():
    pipe = Pipeline(tiny())
    shapes = shapes_seen(pipe)
    pipe.forward_backward(padded([3, 9], width=20), padded([9, 5], width=20))
    assert shapes == [(2, 9), (2, 9)]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_row_whose_labels_score_its_padding_keeps_it(side, attention):
    pipe, model = with_oracle(tiny("mistral", sliding_window=4, attn_implementation=attention), microbatches=6)
    batch = padded(LENGTHS, side=side, width=48)
    batch["labels"][1] = batch["input_ids"][1] + 1
    assert_same_step(pipe, model, batch)


@pytest.mark.parametrize("rope", ["dynamic", "longrope"])
def test_a_rotation_that_follows_the_length_is_not_trimmed(rope):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 16}
    settings = {"rope_type": rope, "factor": 2.0, "rope_theta": 100.0} | (factors if rope == "longrope" else {})
    pipe, model = with_oracle(tiny(rope_parameters=settings, max_position_embeddings=32), microbatches=3)
    assert_same_step(pipe, model, chats("right"))


def with_neftune():
    model = tiny()
    activate_neftune(model, 5.0)
    return model


@pytest.mark.parametrize(
    ("build", "options", "more"),
    [
        (tiny, {"trim_padding": False}, {}),
        (tiny, {"loss": lambda output, _: output.loss}, {}),
        (tiny, {}, {"logits_to_keep": 0, "is_causal": False}),
        (with_neftune, {}, {}),
        (lambda: TASKS["causal-lm"].build("doge", "cpu"), {}, {}),
        (lambda: tiny("mixtral", output_router_logits=True), {}, {}),
    ],
)
def test_what_may_read_the_padding_gets_it(build, options, more):
    pipe = Pipeline(build(), microbatches=3, **options)
    shapes = shapes_seen(pipe)
    pipe.forward_backward(**chats("right"), **more)
    assert shapes == [(2, 48)] * 3


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 12), st.booleans())
def test_every_row_is_in_one_group_and_no_group_is_dearer_than_an_even_cuts(lengths, count, is_a_limit):
    groups = group_by_length(lengths, count, 64, count if is_a_limit else len(lengths))
    assert sorted(chain(*groups)) == list(range(len(lengths)))
    assert len(groups) <= count or not is_a_limit
    dearest = max(len(group) * max(lengths[row] for row in group) for group in groups)
    assert dearest <= -(-len(lengths) // count) * max(lengths)


def test_a_larger_batch_gets_more_microbatches():
    assert [microbatch_count(positions, 2, 64) for positions in (100, 4096, 65536)] == [8, 8, 32]
    assert microbatch_count(65536, 1, 64) == 1


def test_compiled_layers_take_new_lengths_without_compiling_for_each():
    graphs = []

    def compile_layers(part):
        for layer in part.model.layers:
            layer.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)

    torch.compiler.reset()
    pipe, model = with_oracle(tiny(layers=2), microbatches=2, parallelize=compile_layers)
    for step in range(12):
        if step == 4:
            graphs.clear()
        assert_same_step(pipe, model, padded([20 + 2 * step, 19 + step, 9 + step, 4 + step // 2], seed=step))
    assert not graphs
