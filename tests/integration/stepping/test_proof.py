"""Where a stage could compute something else than the model, the first batch is right or is refused."""

import copy
import logging
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from stagewise import LayoutError, Pipeline, plan_stages
from stagewise.training.lending import Lender
from tests.integration.stepping.oracle import assert_close, assert_same_gradients, padded, tiny
from tests.unit.pipeline.models import HALVES, WIDTH, Block, Plain, tokens
from tests.unit.pipeline.test_side_effects import Dense, Routed, build, logits
from tests.unit.training.test_replay import square


def pipeline(model, **options):
    return Pipeline(model, layout=plan_stages(model, 2, modules=HALVES), loss=square, microbatches=1, **options)


def draws_outside_torch():
    def forward(self, tokens):
        scale = random.random() + np.random.rand()
        return logits(self, tokens, scale) / scale

    def leave(self, aux, scale):
        self.scale = scale + 0 * random.random()

    pipe = pipeline(build(forward, leave, Dense))
    pipe.forward_backward(tokens=tokens())
    return next(filter(None, pipe.parts[0].blocks)).scale


def test_numbers_drawn_outside_torch_are_the_same_on_every_stage(ranks):
    first, second = ranks(2).run(draws_outside_torch)
    assert first == second


def through_a_class_attribute():
    def forward(self, tokens):
        Dense.total = 0
        return logits(self, tokens) + Dense.total

    def leave(self, aux):
        Dense.total = Dense.total + 1e-3 * aux

    return build(forward, leave, Dense), {}


def through_an_object_that_only_layers_hold():
    class Talking(Block):
        def forward(self, x):
            x = super().forward(x) + (0 if self.is_first else self.shared["last"])
            self.shared["last"] = x.mean((0, 1))
            return x

    model, shared = Plain(block=Talking), {"last": 0.0}
    for number, block in enumerate(model.blocks):
        block.shared, block.is_first = shared, number == 0
    return model, {}


def an_attribute_set_by_a_hook_and_read_under_a_keyword():
    def forward(self, tokens, balance=False):
        return logits(self, tokens) + (sum(block.aux for block in self.blocks) if balance else 0)

    model = build(forward, lambda self, aux: None, Dense, aux=float)
    for block in model.blocks:
        block.register_forward_hook(lambda module, args, output: setattr(module, "aux", output.square().mean()))
    return model, {"balance": True}


def a_shared_buffer_that_changes_in_training():
    def forward(self, tokens):
        x = self.embed(tokens)
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
        for block in self.blocks:
            x = block(x - self.mean)
        return self.head(self.norm(x))

    model = build(forward, lambda self, aux: None, Dense)
    model.register_buffer("mean", torch.zeros(WIDTH))
    return model, {}


def an_argument_changed_in_place():
    def forward(self, tokens):
        return logits(self, tokens, total := torch.zeros(())) + total

    return build(forward, lambda self, aux, total: total.add_(aux), Routed), {}


def the_presence_of_an_attribute():
    def forward(self, tokens):
        return logits(self, tokens) * sum(hasattr(block, "aux") for block in self.blocks)

    return build(forward, lambda self, aux: setattr(self, "aux", aux.detach()), Dense), {}


def first_batch(make):
    """Return the refusal, or None if the stages were right."""
    torch.manual_seed(0)
    model, keywords = make()
    pipe = pipeline(copy.deepcopy(model).eval()).train()
    try:
        with torch.inference_mode():
            predicted = pipe.predict(tokens=tokens(), **keywords)
        loss = pipe.forward_backward(tokens=tokens(), **keywords)
    except LayoutError as refusal:
        assert all(parameter.grad is None for parameter in pipe.parameters())
        return str(refusal)
    output = model(tokens(), **keywords)
    square(output, None).backward()
    assert_close(predicted, output.detach())
    assert_close(loss, square(output, None).detach())
    assert_same_gradients(pipe, model)
    return None


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (through_a_class_attribute, "do not compute what its forward computes in one process"),
        (through_an_object_that_only_layers_hold, "do not compute what its forward computes in one process"),
        (an_attribute_set_by_a_hook_and_read_under_a_keyword, None),
        (a_shared_buffer_that_changes_in_training, "'mean'"),
        (an_argument_changed_in_place, None),
        (the_presence_of_an_attribute, None),
    ],
)
def test_the_first_batch_is_right_or_refused_on_every_rank(ranks, make, refusal):
    for outcome in ranks(2).run(first_batch, make):
        assert outcome is None if refusal is None else refusal in outcome


def step_with_and_without_the_proof():
    outcomes, records = [], []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("stagewise").addHandler(handler)
    logging.getLogger("stagewise").setLevel(logging.INFO)
    for prove in (None, False):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()) for _ in range(4)))
        pipe = Pipeline(model, 2, loss=square, microbatches=2, prove=prove)
        losses = [pipe.forward_backward(input=torch.randn(6, 4)) for _ in range(2)]
        gradients = [parameter.grad.to_local() for parameter in pipe.parameters()]
        outcomes.append((losses, gradients, list(pipe.parts[0].buffers()), torch.get_rng_state()))
    logging.getLogger("stagewise").removeHandler(handler)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    return records


def test_the_proof_runs_once_logs_its_cost_and_changes_no_gradient_buffer_or_random_state(ranks):
    (line,), *_ = ranks(4).run(step_with_and_without_the_proof)
    assert "The proof took" in line


def most_weights_borrowed_at_once():
    alive, most, lend = set(), [0], Lender._lend

    def counting(self, name):
        if isinstance(tensor := lend(self, name), torch.Tensor):
            alive.add(name)
            weakref.finalize(tensor.untyped_storage(), alive.discard, name)
            most.append(len(alive))
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lender, "_lend", counting)
        Pipeline(tiny(layers=8), prove=True).evaluate(**padded([5, 3]))
    return max(most), len(most) - 1


def test_no_rank_holds_the_whole_model_for_the_proof(ranks):
    _, (most, borrowed) = ranks(2).run(most_weights_borrowed_at_once)
    assert most < 9 and borrowed >= 75  # A layer has 9 weights, and the model 75.
