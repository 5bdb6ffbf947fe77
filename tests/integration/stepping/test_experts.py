"""A mixture of experts trains with its balancing loss, which takes the router logits of every stage."""

import copy

import pytest

from tests.integration.stepping.oracle import assert_close, assert_same_gradients, padded, scored, tiny, with_oracle

EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8},
}


def step_with_balancing_loss(family, microbatches, options):
    settings = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = tiny(family, **settings, **EXPERTS[family])
    unbalanced = copy.deepcopy(model)
    pipe, model = with_oracle(model, microbatches=microbatches, **options)
    batch = padded([9, 4, 7, 3, 8, 5])
    pieces = [
        {name: rows.chunk(microbatches)[number] for name, rows in batch.items()} for number in range(microbatches)
    ]

    expected = sum(model(**piece).loss * scored(piece) / scored(batch) for piece in pieces)
    expected.backward()
    assert_close(pipe.forward_backward(**batch), expected.detach())
    assert_same_gradients(pipe, model)

    unbalanced(**batch, output_router_logits=False).loss.backward()
    routers = {name: weight for name, weight in pipe.named_parameters() if name.endswith("mlp.gate.weight")}
    assert routers
    for name, router in routers.items():
        without = unbalanced.get_parameter(name).grad
        assert (router.grad - without).abs().max() > 0.01 * without.abs().max(), f"{name} is not balanced"


@pytest.mark.parametrize("family", EXPERTS)
@pytest.mark.parametrize(
    ("stages", "microbatches", "options"),
    [(2, 1, {}), (3, 3, {}), (2, 2, {"activation_checkpointing": True}), (2, 3, {"schedule": "ZBVZeroBubble"})],
)
def test_the_balancing_loss_reaches_the_routers_of_every_stage(ranks, family, stages, microbatches, options):
    ranks(stages).run(step_with_balancing_loss, family, microbatches, options)
