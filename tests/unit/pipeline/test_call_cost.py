"""What a call costs follows the stage's own layers. The work is counted, not timed."""

import sys

import pytest
import torch

from stagewise import LayoutError, plan_stages
from stagewise.pipeline import stage_units
from tests.unit.pipeline.models import Plain, all_parts, assert_stages_match, from_transformers, tokens


def thin_ends(model):
    """Three stages, of which the first and the last have two layers each."""
    units = stage_units(model)
    return plan_stages(model, 3, modules=[units[:3], units[3:-4], units[-4:]])


def python_calls(part, *inputs):
    part(*inputs)
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(None) if event == "call" else None)
    try:
        part(*inputs)
    finally:
        sys.setprofile(None)
    return len(calls)


def calls_at_the_ends(model):
    first, middle, last = all_parts(model, thin_ends(model))
    return python_calls(first, tokens()), python_calls(last, middle(first(tokens())))


@pytest.mark.parametrize("build", [Plain, lambda depth: from_transformers("llama", num_hidden_layers=depth)])
def test_a_later_layer_costs_a_stage_nothing_and_an_earlier_one_a_lookup(build):
    (first, last), (deep_first, deep_last) = calls_at_the_ends(build(8)), calls_at_the_ends(build(28))
    assert deep_first <= first
    assert deep_last <= last + 20 * 2  # The proxy, and the lookup.


class Tapped(Plain):
    def forward(self, tokens, tap=None, feed=None):
        outputs = [self.embed(tokens)]
        for depth, block in enumerate(self.blocks):
            outputs.append(block(outputs[feed if feed and depth == 6 else -1]))
        return self.head(self.norm(outputs[-1] + (0 if tap is None else outputs[tap])))


def test_the_output_of_one_skipped_layer_never_passes_for_that_of_another():
    model = Tapped(layers=8)
    first, middle, last = all_parts(model, thin_ends(model))
    sent = middle(first(tokens()))
    with pytest.raises(LayoutError, match="which is on another stage"):
        last(sent, tap=4)
    sent = middle(first(tokens(), feed=4), feed=4)
    assert torch.equal(last(sent, feed=4), model(tokens(), feed=4))
    with pytest.raises(LayoutError, match=r"needs the output of 'blocks\.4', which is on another stage"):
        last(sent, feed=4, tap=5)


def test_a_shape_that_is_changed_in_place_between_layers_is_followed():
    class Transposing(Plain):
        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = block(x).transpose_(0, 1)
            return self.head(self.norm(x)) * len(x)

    model = Transposing(layers=9)
    assert_stages_match(model, thin_ends(model), tokens())
