"""Whatever a forward carries along crosses a pipeline's stages with its gradient, or is refused. One process."""

import copy
import gc
import weakref

import pytest
import torch

from stagewise import LayoutError, Pipeline, plan_stages
from stagewise.pipeline.autoforward.replay.run import Run
from tests.integration.stepping.oracle import assert_close, assert_same_gradients, padded, tiny
from tests.unit.pipeline import test_refusals as forwards
from tests.unit.pipeline import test_side_effects as effects
from tests.unit.pipeline.models import WIDTH, Block, Plain, tokens
from tests.unit.pipeline.test_randomness import DRAWS, masked_by
from tests.unit.pipeline.test_running import MODELS
from tests.unit.pipeline.test_shared_state import PerLayerInputs, SharesKeys

THIRDS = [["embed", "blocks.0"], ["blocks.1", "blocks.2"], ["blocks.3", "norm", "head"]]


def square(output, microbatch):
    return (output[0] if isinstance(output, tuple) else output).square().mean()


def in_stages(model, modules=None, **options):
    layout = plan_stages(model, 1, modules=modules, num_stages=None if modules else 3)
    options = {"schedule": "Interleaved1F1B", "microbatches": 1, "loss": square} | options
    return Pipeline(copy.deepcopy(model), layout=layout, **options)


def assert_trains_alike(model, modules=None, key="tokens", **options):
    pipe = in_stages(model, modules, **options)
    for shape in ((3, 7), (2, 4)):
        expected = square(model(tokens(*shape)), None)
        expected.backward()
        assert_close(pipe.forward_backward(**{key: tokens(*shape)}), expected.detach())
    assert_same_gradients(pipe, model)


@pytest.mark.parametrize("build", [*MODELS, SharesKeys, PerLayerInputs])
@pytest.mark.parametrize("schedule", ["Interleaved1F1B", "InterleavedZeroBubble"])
def test_models_written_with_no_thought_of_a_pipeline_train_alike(build, schedule):
    model = build()
    assert_trains_alike(model, key="input" if isinstance(model, torch.nn.Sequential) else "tokens", schedule=schedule)


def left_on_the_stack(self, tokens):
    return self.head(self.embed(tokens) * forwards.body(self, self.embed(tokens.flip(1))))


def branch_on_a_layers_output(self, tokens):
    x = self.embed(tokens)
    for block in self.blocks:
        x = block(x) * (2 if x.sum() > 0 else 0.5)
    return self.head(self.norm(x)[x[..., 0] > 0])


def weight_taken_early(self, tokens):
    table = self.embed.weight
    return forwards.body(self, self.embed(tokens)) @ table.T + self.head.weight.sum()


@pytest.mark.parametrize(
    "forward",
    [
        forwards.skip_connection,
        forwards.rare_token_masks_the_output,
        forwards.branch_on_the_input,
        forwards.sum_over_layers,
        forwards.only_the_first_half,
        forwards.penalties_in_attributes,
        forwards.penalties_in_an_argument,
        left_on_the_stack,
        branch_on_a_layers_output,
        weight_taken_early,
    ],
)
def test_what_the_forward_carries_along_crosses_with_its_gradient(forward):
    model = forwards.with_forward(forward)
    del model.listed
    assert_trains_alike(model, THIRDS)


@pytest.mark.parametrize("leave", [effects.assign, effects.assign_number])
@pytest.mark.parametrize("read", [lambda block: block.aux, lambda block: block.loss])
def test_an_attribute_that_a_layer_assigns_reaches_the_later_stages(leave, read):
    def forward(self, tokens):
        return effects.logits(self, tokens) + sum(block.aux for block in self.blocks) + read(self.blocks[0])

    assert_trains_alike(effects.build(forward, leave, aux=float), THIRDS)


class Balanced(Block):
    def forward(self, x):
        x = super().forward(x)
        return x, x.square().mean()


class RunningSum(Plain):
    def __init__(self):
        super().__init__(layers=8, block=Balanced)

    def forward(self, tokens):
        x, aux = self.embed(tokens), 0
        for block in self.blocks:
            x, a = block(x)
            aux = aux + a
        return self.head(self.norm(x)) + aux


def test_a_running_sum_does_not_unbalance_the_stages():
    model = RunningSum()
    pipe = Pipeline(copy.deepcopy(model), schedule="Interleaved1F1B", loss=square)
    assert [sum("blocks" in name for name in stage.modules) for stage in pipe.layout.stages] == [4, 4]
    assert_trains_alike(model, [stage.modules for stage in pipe.layout.stages])


def clears_a_view(self, tokens):
    x = self.embed(tokens)
    first = x[:, 0]
    y = forwards.body(self, x.clone())
    x.mul_(2)
    return self.head(y + first[:, None])


def writes_through_a_view(self, tokens):
    total = torch.zeros(2, *tokens.shape, WIDTH)
    total[0].add_(self.embed(tokens))
    return self.head(forwards.body(self, total.sum(0)))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (forwards.weight_of_a_child, "needs 'embed.weight' of stage 0"),
        (forwards.two_passes, "calls 'blocks.0' of stage 0 in the midst of stage 2"),
        (forwards.counts_its_calls, "changes the buffer 'calls'"),
        (forwards.through_a_plain_list, "through a plain list"),
        (clears_a_view, "whose views were sent"),
        (writes_through_a_view, "into a tensor that has views"),
        (forwards.reentrant, "use_reentrant=False"),
    ],
)
def test_what_stages_cannot_do_is_refused_before_any_gradient_changes(forward, reason):
    pipe = in_stages(forwards.with_forward(forward), THIRDS)
    with pytest.raises(LayoutError, match=reason):
        pipe.forward_backward(tokens=tokens())
    assert all(parameter.grad is None for parameter in pipe.parameters())


@pytest.mark.parametrize("draw", DRAWS)
def test_random_draws_do_not_depend_on_the_layout(draw):
    model, _ = masked_by(lambda self, x: DRAWS[draw](torch.nn.functional.dropout(x)))
    for block in model.blocks:
        block.mlp.append(torch.nn.Dropout())
    split, whole = in_stages(model, THIRDS), Pipeline(model, loss=square)
    losses = []
    for pipe in (split, whole):
        torch.manual_seed(0)
        losses.append([float(pipe.forward_backward(tokens=tokens())) for _ in range(2)])
    assert losses[0] == losses[1] and losses[0][0] != losses[0][1]
    assert_same_gradients(split, model)


def test_one_hidden_state_is_all_that_crosses_in_a_llama(monkeypatch):
    sent = []

    def recording(run, crossing=Run.crossing):
        sent.append(crossing(run))
        return sent[-1]

    monkeypatch.setattr(Run, "crossing", recording)
    in_stages(tiny(), loss=None, prove=False).forward_backward(**padded([5, 3]))
    assert [[tensor.shape for tensor in tensors] for tensors in sent] == [[(2, 5, 16)]] * 2


def test_no_activation_waits_for_the_collector_of_cycles():
    pipe, outputs = in_stages(tiny(), loss=None, microbatches=2, prove=False), []
    for part in pipe.parts:
        for layer in filter(None, part.model.layers):
            layer.register_forward_hook(
                lambda module, args, output: outputs.append(weakref.ref(output.untyped_storage()))
            )
    gc.disable()
    try:
        pipe.forward_backward(**padded([5, 3]))
        pipe.evaluate(**padded([5, 3]))
        assert len(outputs) == 16 and not any(output() is not None for output in outputs)
    finally:
        gc.enable()


def test_a_part_of_a_pipeline_does_not_run_alone():
    with pytest.raises(LayoutError, match="forward_backward"):
        in_stages(Plain()).parts[0](tokens())
