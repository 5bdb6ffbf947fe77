"""Every stage runs the code before its first module. What it cannot repeat there must not reach a result."""

import pytest
import torch
from torch import nn

from stagewise import LayoutError, plan_stages, split_model
from tests.unit.pipeline.models import HALVES, Plain, all_parts, assert_stages_match, from_transformers, tokens


def filled_in_place(x):
    mask = torch.empty(x.shape[:2])
    mask.uniform_()
    return mask


def filled_through_a_view(x):
    mask = torch.ones(x.shape[:2])
    mask[:, 1:].normal_()
    return mask


DRAWS = {
    "bernoulli_": lambda x: x.new_empty(x.shape[:2]).bernoulli_(0.5),
    "exponential_": lambda x: x.new_empty(x.shape[:2]).exponential_(),
    "uniform_": filled_in_place,
    "normal_": filled_through_a_view,
    "out": lambda x: (torch.rand(x.shape[:2], out=(mask := torch.empty(x.shape[:2]))), mask)[1],
    "randint_like": lambda x: torch.randint_like(torch.ones(x.shape[:2]), 5),
    "multinomial": lambda x: torch.multinomial(torch.ones(len(x), 9), x.shape[1], replacement=True),
    "dropout": lambda x: nn.functional.dropout(torch.ones(x.shape[:2])),
    "scalar": lambda x: torch.rand(()),
}


def masked_by(make, layers=range(4)):
    class Model(Plain):
        def forward(self, tokens):
            x = self.embed(tokens)
            mask = make(self, x)
            for depth, block in enumerate(self.blocks):
                x = block(x, mask if depth in layers else None)
            return self.head(self.norm(x))

    model = Model()
    return model, plan_stages(model, 2, modules=HALVES)


def assert_same_with_one_seed(model, parts):
    torch.manual_seed(0)
    expected = model(tokens())
    torch.manual_seed(0)
    assert torch.equal(parts[1](parts[0](tokens())), getattr(expected, "logits", expected))


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_of_any_kind_that_two_stages_use_is_refused_at_the_split(draw):
    with pytest.raises(LayoutError, match="a random draw is used after stage 0"):
        split_model(*masked_by(lambda self, x: DRAWS[draw](x)), 0)


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_that_only_training_makes_is_refused_once_a_model_split_in_eval_mode_trains(draw):
    model, layout = masked_by(lambda self, x: DRAWS[draw](x) if self.training else x.new_ones(x.shape[:2]))
    first, second = parts = all_parts(model.eval(), layout)
    assert_same_with_one_seed(model, parts)
    with pytest.raises(LayoutError, match=r"(?s)'blocks.2' needs a random draw.*forward=callable"):
        second.train()(first.train()(tokens()))


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_that_stays_on_its_stage_is_fine(draw):
    model, layout = masked_by(lambda self, x: DRAWS[draw](x), layers=[0, 1])
    assert_same_with_one_seed(model, all_parts(model, layout))


def test_a_tensor_computed_from_a_draw_is_sent_to_the_stage_that_is_passed_it():
    model, layout = masked_by(lambda self, x: x.new_empty(x.shape[:2]).bernoulli_(0.5) / 0.5)
    assert_same_with_one_seed(model, all_parts(model, layout))


def test_a_coin_that_each_stage_would_toss_for_itself_is_refused():
    with pytest.raises(LayoutError, match="reads the values of a random draw"):
        split_model(*masked_by(lambda self, x: torch.zeros(()) if torch.rand(()) < 0.5 else None), 0)


def test_layer_drop_that_is_switched_off_is_no_draw():
    model = from_transformers("opt", ffn_dim=16, word_embed_proj_dim=16, dropout=0.0).train()
    assert_same_with_one_seed(model, all_parts(model, plan_stages(model, 2)))


def test_dropout_that_is_switched_off_is_no_draw():
    model, layout = masked_by(lambda self, x: nn.functional.dropout(torch.ones(x.shape[:2]), training=self.training))
    parts = all_parts(model.eval(), layout)
    with torch.inference_mode():
        assert_same_with_one_seed(model, parts)


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, value: torch.full_like(x[..., 0], value),
        lambda x, value: torch.full_like(input=x[..., 0], fill_value=value),
        lambda x, value: x.new_full(x.shape[:2], value),
        lambda x, value: x.new_tensor([value]),
    ],
)
def test_a_tensor_filled_with_a_computed_value_has_that_value_on_every_stage(fill):
    model, layout = masked_by(lambda self, x: fill(x, x.detach().abs().mean()))
    assert_stages_match(model, layout, tokens())


def test_a_tensor_whose_size_is_a_computed_value_is_refused():
    with pytest.raises(LayoutError, match="reads the values of the output of 'embed'"):
        split_model(*masked_by(lambda self, x: x.new_ones((x > 0).sum()).sum()), 0)
