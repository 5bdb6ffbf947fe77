"""The oracle is the same model, built on the CPU."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from stagewise import ConfigError, materialize, plan_stages
from tests.unit.pipeline.models import Plain, all_parts, from_transformers, run_in_turn, tokens


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("gemma3_text", {"sliding_window": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("gptj", {"rotary_dim": 4, "n_positions": 32}),
    ],
)
def test_stages_of_a_meta_model_compute_what_the_cpu_model_does(family, settings):
    whole = from_transformers(family, **settings)
    model = on_meta(lambda: from_transformers(family, **settings))
    parts = all_parts(model, plan_stages(model, 2))
    materialize(parts, "cpu")
    for part in parts:
        part.load_state_dict(whole.state_dict(), strict=False)
    assert torch.equal(run_in_turn(parts, tokens()), whole(tokens(), use_cache=False).logits)


def test_parameters_stay_the_objects_that_they_were():
    model = on_meta(lambda: Plain(tied=True))
    model.norm.weight.requires_grad_(False).note = "kept"
    before = list(model.parameters())
    materialize(model, "cpu")
    assert all(old is new and new.is_cpu for old, new in zip(before, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight
    assert all(parameter.isnan().all() for parameter in before)
    assert (model.norm.weight.requires_grad, model.norm.weight.note) == (False, "kept")


def test_a_tie_holds_though_a_view_pins_the_meta_tensor():
    model = on_meta(lambda: Plain(tied=True))
    view = model.head.weight[0]
    materialize(model, "cpu")
    assert view.is_meta and model.head.weight.is_cpu and model.head.weight is model.embed.weight


class Resets(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.log_base = float(base) ** 0.5
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("table", torch.empty(3), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.weight)
        self.table.copy_(torch.arange(3) * self.log_base)


class KeepsArguments(nn.Module):
    def __init__(self, size, base=2.0):
        super().__init__()
        self.size, self.base = size, base
        self.register_buffer("table", base ** torch.arange(size), persistent=False)
        self.mask = torch.ones(size, size, dtype=torch.bool).tril()


class Forgets(nn.Module):
    def __init__(self, base=2.0, device=None):
        super().__init__()
        self.register_buffer("table", base ** torch.arange(3, device=device), persistent=False)


class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.linear, self.inner = nn.Linear(2, 2), Forgets(config.base)


class ChangesArgument(KeepsArguments):
    def __init__(self, size, base):
        super().__init__(size, base)
        self.base = base / 2


class ChangesChild(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.inner = KeepsArguments(3)
        self.inner.table = self.inner.table * factor


class Draws(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(3), persistent=False)


class ResetsHalf(Forgets):
    def reset_parameters(self):
        self.table[0] = 1.0


@pytest.mark.parametrize(
    "build",
    [
        lambda: Resets(9),
        lambda: KeepsArguments(4, base=3.0),
        lambda: KeepsArguments(4).to(torch.bfloat16),
        lambda: Configured(SimpleNamespace(base=5.0)),
        lambda: checkpoint_wrapper(Configured(SimpleNamespace(base=5.0))),
        lambda: Forgets(7.0, device="cpu"),
    ],
)
def test_buffers_of_ordinary_modules_get_their_values_and_no_random_number_is_drawn(build):
    expected, model, state = build(), on_meta(build), torch.get_rng_state()
    materialize(nn.Sequential(model), "cpu")
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    assert not hasattr(model, "mask") or torch.equal(model.mask, expected.mask)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "build", [lambda: Forgets(3.0), lambda: ChangesArgument(3, 8.0), lambda: ChangesChild(2), Draws, ResetsHalf]
)
def test_a_buffer_whose_value_cannot_be_known_is_refused_by_name_and_nothing_changes(build):
    model = on_meta(lambda: nn.ModuleDict({"first": nn.Linear(2, 2), "second": build()}))
    with pytest.raises(ConfigError, match=r"second\.(inner\.)?table.*reset_parameters"):
        materialize(model, "cpu")
    assert model["first"].weight.is_meta
