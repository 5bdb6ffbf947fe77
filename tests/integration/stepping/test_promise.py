"""Whatever the schedule, the layout and the batch, a pipeline gets the loss and the gradients of the unsplit model.

STAGEWISE_CASES=500 runs the nightly number of cases.
"""

import os
import random

import pytest
import torch

from tests.integration.stepping.oracle import assert_close, assert_same_gradients, padded, scored, tiny, with_oracle

SCHEDULES = ["1F1B", "GPipe", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"]
CASES = int(os.environ.get("STAGEWISE_CASES", "42"))


def draw_batch(draw, side, is_packed):
    lengths = [draw.randint(1, 12) for _ in range(draw.randint(1, 7))]
    batch = padded(lengths, draw.randrange(2**31), side)
    for row in batch["labels"]:  # Prompts, and rows that are nothing else.
        row[: draw.choice([0, 0, 2, 12])] = -100
    if is_packed:
        del batch["attention_mask"]
        width = max(lengths)
        starts = [draw.randint(1, width) for _ in lengths]
        batch["position_ids"] = torch.stack([torch.cat([torch.arange(n), torch.arange(width - n)]) for n in starts])
        batch["labels"][batch["position_ids"] == 0] = -100
    return batch


def run_case(seed, pp_degree):
    draw = random.Random(seed)
    model = tiny(layers=8, tie_word_embeddings=draw.random() < 0.5, seed=seed)
    for layer in model.model.layers[: draw.choice([0, 0, 0, 5])]:
        model.model.embed_tokens.requires_grad_(False)
        layer.requires_grad_(False)
    options = {"microbatches": draw.choice([None, 1, 2, 3, 5]), "activation_checkpointing": draw.random() < 0.25}
    pipe, model = with_oracle(model, pp_degree, schedule=SCHEDULES[seed % len(SCHEDULES)], **options)
    side, is_packed = draw.choice(["left", "right"]), draw.random() < 0.3
    calls = [[draw_batch(draw, side, is_packed) for _ in range(pipe.dp_degree)] for _ in range(draw.randint(1, 3))]
    while not scored(calls[0][0]):  # The unsplit model's loss would be NaN.
        calls[0][0] = draw_batch(draw, side, is_packed)
    total = sum(scored(batch) for call in calls for batch in call)
    accumulation = {"num_items_in_batch": total} if len(calls) > 1 else {}
    for call in calls:
        expected = sum(model(**batch, num_items_in_batch=total, use_cache=False).loss for batch in call)
        expected.backward()
        assert_close(pipe.forward_backward(**call[pipe.dp_rank], **accumulation), expected.detach())
    assert_same_gradients(pipe, model)
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    assert_close(pipe.clip_grad_norm_(0.1), torch.nn.utils.get_total_norm(gradients), name="the norm")
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert_same_gradients(pipe, model)


@pytest.mark.parametrize("seed", range(CASES))
def test_loss_and_every_gradient_are_the_unsplit_models(ranks, seed):
    stages, replicas = [(2, 1), (3, 1), (2, 2), (4, 1), (1, 2), (2, 2)][seed % 6]
    ranks(stages * replicas).run(run_case, seed, stages)
