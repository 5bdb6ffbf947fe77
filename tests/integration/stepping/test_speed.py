"""What makes a step fast, on real ranks: it changes no gradient, and it can be seen."""

import time
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from stagewise import Pipeline, plan_stages
from stagewise.pipeline.planning import stage_units
from stagewise.training.logits import cross_entropy
from tests.integration.stepping.oracle import assert_close, assert_same_gradients, padded, scored, tiny, with_oracle


def shard_and_reshard(part):
    for module in (*part.model.layers, getattr(part, "lm_head", None), part):
        if module is not None:
            fully_shard(module, reshard_after_forward=True)


def scaled(output, batch):
    return torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1) / 2, batch["labels"][:, 1:].flatten())


def chunked_steps(pp_degree, options):
    pipe, model = with_oracle(tiny(), pp_degree, **options)
    batches = [padded([12, 4, 9, 7], seed) for seed in range(pipe.dp_degree)]
    loss = options.get("loss", lambda output, _: output.loss)
    with mock.patch.object(cross_entropy, "positions_in_a_chunk", return_value=3) as chunking:
        for _ in range(2):
            expected = sum(loss(model(**batch), batch) for batch in batches) / len(batches)
            expected.backward()
            assert_close(pipe.evaluate(**batches[pipe.dp_rank]), expected.detach())
            assert_close(pipe.forward_backward(**batches[pipe.dp_rank]), expected.detach())
    assert_same_gradients(pipe, model)
    assert len(set(map(scored, batches))) == 1
    return chunking.called


@pytest.mark.parametrize(
    ("pp_degree", "options"),
    [
        (2, {}),
        (2, {"schedule": "ZBVZeroBubble"}),
        (2, {"schedule": "GPipe", "loss": scaled}),
        (1, {"loss": scaled}),
        (1, {"parallelize": shard_and_reshard}),
        (1, {"parallelize": shard_and_reshard, "loss": scaled}),
    ],
)
def test_the_loss_in_chunks_gives_the_unsplit_gradients(ranks, pp_degree, options):
    assert any(ranks(2).run(chunked_steps, pp_degree, options))


def profiled_step():
    model = tiny()
    units = stage_units(model)
    for name in units[:3]:
        model.get_submodule(name).requires_grad_(False)
    pipe = Pipeline(model, layout=plan_stages(model, 2, modules=[units[:3], units[3:]]), microbatches=2)
    with torch.profiler.profile() as profile:
        pipe.forward_backward(**padded([5, 5]))
    return {event.name for event in profile.events()}


def test_a_trace_names_stage_and_microbatch_and_a_frozen_first_stage_has_no_backward(ranks):
    first, last = ranks(2).run(profiled_step)
    assert "stage 0 forward microbatch 1" in first and "stage 1 backward microbatch 0" in last
    assert [any("MmBackward" in name for name in names) for names in (first, last)] == [False, True]


def shares_beside_a_slow_head():
    model = tiny()
    model.model.norm.register_forward_hook(lambda *_: time.sleep(0.1))
    pipe = Pipeline(model, prove=False)
    pipe.forward_backward(**padded([5]))
    pipe.busy_shares()
    pipe.forward_backward(**padded([5] * 4))
    return pipe.busy_shares(), pipe.busy_shares()


def test_the_busy_shares_show_which_stage_holds_the_others_up(ranks):
    (shares, afterwards), others = ranks(2).run(shares_beside_a_slow_head)
    assert 0 < shares[0] < shares[1] <= 1 and afterwards == [0, 0] and others[0] == shares


def notes_of_any_length():
    links = Pipeline(tiny())._links
    return all(links.share(b"x" * size, 0) == b"x" * size for size in (0, *range(65300, 65540, 7), 200_000, 1))


def test_a_message_arrives_whole_whatever_the_length_of_its_header(ranks):
    assert all(ranks(2).run(notes_of_any_length))
