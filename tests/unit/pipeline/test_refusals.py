"""A forward that stages cannot reproduce is refused; it never runs and computes something else."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagewise import LayoutError, plan_stages, split_model
from tests.unit.pipeline.models import HALVES, VOCAB, WIDTH, Block, Plain, all_parts, assert_stages_match, tokens


def body(self, x, *extra):
    for block in self.blocks:
        x = block(x, *extra)
    return self.norm(x)


def skip_connection(self, tokens):
    x = self.embed(tokens)
    return self.head(body(self, x) + x)


def weight_of_a_child(self, tokens):
    return body(self, self.embed(tokens)) @ self.embed.weight.T


def rare_token_masks_the_output(self, tokens):
    return self.head(body(self, self.embed(tokens))).masked_fill((tokens == VOCAB - 1).unsqueeze(-1), 0)


def branch_on_the_input(self, tokens):
    scale = 2 if (tokens == VOCAB - 1).any() else 1
    return self.head(body(self, self.embed(tokens))) * scale


def sum_over_layers(self, tokens):
    x = self.embed(tokens)
    total = torch.zeros_like(x)
    for block in self.blocks:
        total += (x := block(x))
    return self.head(self.norm(total))


def two_passes(self, tokens):
    return self.head(body(self, body(self, self.embed(tokens))))


def one_draw_for_all_layers(self, tokens):
    return self.head(body(self, self.embed(tokens), torch.rand(tokens.shape)))


def reentrant(self, tokens):
    x = self.embed(tokens)
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=True)
    return self.head(self.norm(x))


def counts_its_calls(self, tokens):
    self.calls += 1
    return self.head(body(self, self.embed(tokens)))


def through_a_plain_list(self, tokens):
    x = self.embed(tokens)
    for block in self.listed:
        x = block(x)
    return self.head(self.norm(x))


def only_the_first_half(self, tokens):
    return self.blocks[0](self.embed(tokens))


class Remembering(Block):
    def forward(self, x, notes=None):
        self.penalty = x.square().mean()
        if notes is not None:
            notes.append(self.penalty)
        return super().forward(x)


def penalties_in_attributes(self, tokens):
    return self.head(body(self, self.embed(tokens))) + sum(block.penalty for block in self.blocks)


def penalties_in_an_argument(self, tokens):
    return self.head(body(self, self.embed(tokens), notes := [])) + sum(notes)


def with_forward(forward):
    model = type("Model", (Plain,), {"forward": forward})(block=Remembering if "penalties" in str(forward) else Block)
    model.register_buffer("calls", torch.zeros(()))
    model.listed = list(model.blocks)
    return model


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (skip_connection, "the output of 'embed' is used after stage 0"),
        (weight_of_a_child, "uses 'embed.weight' of stage 0 directly"),
        (rare_token_masks_the_output, "the input is used after stage 0"),
        (branch_on_the_input, "reads the values of the input"),
        (sum_over_layers, "writes, into a tensor that it made itself, the output of 'blocks.0'"),
        (two_passes, "calls 'blocks.0' of stage 0 after 'norm' of stage 1"),
        (one_draw_for_all_layers, "a random draw is used after stage 0"),
        (reentrant, "use_reentrant=False"),
        (counts_its_calls, "changes the buffer 'calls'"),
        (through_a_plain_list, "through a plain list"),
        (only_the_first_half, "calls no module of stage 1"),
        (penalties_in_attributes, "uses 'blocks.0.penalty' of stage 0"),
        (penalties_in_an_argument, "'blocks.0' leaves a result in one of its arguments"),
    ],
)
def test_every_rank_refuses_at_the_split_and_shows_the_way_out(forward, reason):
    model = with_forward(forward)
    layout = plan_stages(model, 2, modules=HALVES)
    for rank in range(2):
        with pytest.raises(LayoutError, match=reason) as refusal:
            split_model(model, layout, rank)
        assert "forward=callable(part, stage, *inputs)" in str(refusal.value)
    assert model.calls == 0


def test_a_refused_model_runs_with_the_forward_that_its_user_supplies():
    def forward(part, stage, x, embedded=None):
        if stage.index == 0:
            x = embedded = part.embed(x)
        for block in part.blocks:
            x = x if block is None else block(x)
        return (x, embedded) if stage.index == 0 else part.head(part.norm(x) + embedded)

    model = with_forward(skip_connection)
    assert_stages_match(model, plan_stages(model, 2), tokens(), forward=forward)


def test_what_cannot_cross_a_boundary_is_fine_within_a_stage():
    def forward(self, tokens):
        x = self.blocks[1](self.blocks[0](embedded := self.embed(tokens))) + embedded
        logits = self.norm(self.blocks[3](self.blocks[2](x))) @ self.head.weight.T
        return logits * (2 if logits.sum() > 0 else 3)

    model = with_forward(forward)
    assert_stages_match(model, plan_stages(model, 2, modules=HALVES), tokens())


def test_a_skip_connection_that_only_a_keyword_switches_on_fails_at_the_call():
    def forward(self, tokens, skip=False):
        x = self.embed(tokens)
        return self.head(body(self, x) + (x if skip else 0))

    model = with_forward(forward)
    first, second = all_parts(model, plan_stages(model, 2))
    with pytest.raises(LayoutError, match="'head' needs the output of 'embed', which is on another stage"):
        second(first(tokens(), skip=True), skip=True)
    assert torch.equal(second(first(tokens())), model(tokens()))


def test_a_layer_that_is_skipped_only_at_run_time_fails_at_the_call():
    def forward(self, tokens, depth=4):
        x = self.embed(tokens)
        for block in self.blocks[:depth]:
            x = block(x)
        return self.head(self.norm(x))

    model = with_forward(forward)
    first, _ = all_parts(model, plan_stages(model, 2))
    with pytest.raises(LayoutError, match="calls 'norm' at another point"):
        first(tokens(), depth=2)


def test_a_second_positional_argument_is_refused_since_later_stages_would_not_get_it():
    model = with_forward(lambda self, tokens, mask=None: self.head(body(self, self.embed(tokens), mask)))
    layout = plan_stages(model, 2)
    first, second = all_parts(model, layout)
    with pytest.raises(LayoutError, match="by keyword, on every rank"):
        first(tokens(), torch.rand(3, 7))
    with pytest.raises(LayoutError, match="given 2 positional arguments"):
        second(first(tokens()), torch.rand(3, 7))
    assert_stages_match(model, layout, tokens(), {"mask": torch.rand(3, 7)})


def test_a_forward_whose_input_cannot_be_guessed_asks_for_an_example():
    model = with_forward(lambda self, tokens: self.head(body(self, self.embed(tokens.view(len(tokens), 11)))))
    layout = plan_stages(model, 2)
    with pytest.raises(LayoutError, match=r"(?s)a trial run .* example=tensor"):
        split_model(model, layout, 0)
    with pytest.raises(LayoutError, match="with a tensor as 'tokens'"):
        split_model(model, layout, 0, example={"token": tokens(2, 11)})
    assert_stages_match(model, layout, tokens(3, 11), example=tokens(2, 11))


def test_a_hook_on_the_whole_model_is_not_run_once_per_stage():
    model = Plain()
    model.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(LayoutError, match="it has a hook"):
        split_model(model, plan_stages(model, 2), 0)


@pytest.mark.parametrize("wrap", [lambda tree: tree, nn.Sequential])
def test_a_tree_with_no_forward_splits_but_does_not_run(wrap):
    model = wrap(nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)]))
    parts = all_parts(model, plan_stages(model, 2))
    assert [key for part in parts for key in part.state_dict()] == list(model.state_dict())
    with pytest.raises(LayoutError, match="has no forward"):
        parts[0](torch.ones(WIDTH))
