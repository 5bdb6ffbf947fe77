"""After to_empty, a load leaves computed buffers right or refuses. The oracle is the model built on the CPU."""

import copy

import pytest
import torch
from torch import nn

from stagewise import Checkpointer, ConfigError, load, materialize, plan_stages, save
from tests.unit.pipeline.models import WIDTH, Plain, all_parts, from_transformers, run_in_turn, tokens
from tests.unit.pipeline.test_materialize import on_meta


def llama():
    return from_transformers("llama")


def parts_of(model):
    return all_parts(model, plan_stages(model, 2))


@pytest.mark.parametrize("start", [lambda: on_meta(llama), llama])
def test_a_load_restores_what_to_empty_emptied(tmp_path, start):
    whole = llama()
    save(tmp_path / "step", model=whole)
    parts = [copy.deepcopy(part).to_empty(device="cpu").double().float() for part in parts_of(start())]
    load(tmp_path / "step", model=parts)
    assert torch.equal(run_in_turn(parts, tokens()), whole(tokens(), use_cache=False).logits)


def test_a_resume_restores_them_too(tmp_path):
    whole = llama()
    with Checkpointer(tmp_path, model=whole) as checkpoints:
        checkpoints.save(1)
    parts = [part.to_empty(device="cpu") for part in parts_of(on_meta(llama))]
    with Checkpointer(tmp_path, model=parts) as checkpoints:
        checkpoints.resume()
    assert torch.equal(parts[1].model.rotary_emb.inv_freq, whole.model.rotary_emb.inv_freq)


class Rotary(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.width, self.mix = width, nn.Linear(width, width)
        self.register_buffer("inv_freq", 0.5 ** torch.arange(width), persistent=False)


@pytest.mark.parametrize("garbage", [0.0, torch.nan, -0.3, 1e30, 0.01])
@pytest.mark.parametrize("build", [llama, Rotary])
def test_an_unsplit_model_that_was_emptied_is_refused_whatever_its_memory_held(tmp_path, build, garbage):
    whole = build()
    save(tmp_path, model=whole)
    model = on_meta(build).to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.data.fill_(garbage)
    with pytest.raises(ConfigError, match=r"inv_freq.* call stagewise.materialize\(\) instead"):
        load(tmp_path, model=model)

    model = on_meta(build)
    materialize(model, "cpu")
    load(tmp_path, model=model)
    torch.testing.assert_close(list(model.buffers()), list(whole.buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("factor", [8, 5000])
def test_frequencies_that_the_user_rescaled_are_left_so(tmp_path, factor):
    model = llama()
    save(tmp_path / "step", model=model)
    model.model.rotary_emb.inv_freq = (scaled := model.model.rotary_emb.inv_freq / factor).clone()
    load(tmp_path / "step", model=model)
    assert torch.equal(model.model.rotary_emb.inv_freq, scaled)


def test_any_change_stays_that_was_made_in_place_or_after_materialize(tmp_path):
    in_place, materialized = llama(), on_meta(llama)
    save(tmp_path, model=in_place)
    in_place.model.rotary_emb.inv_freq.zero_()
    materialize(materialized, "cpu")
    materialized.model.rotary_emb.inv_freq = materialized.model.rotary_emb.inv_freq * 0
    for model in (in_place, materialized):
        load(tmp_path, model=model)
        assert not model.model.rotary_emb.inv_freq.any()


def test_a_model_that_was_built_with_values_may_keep_any_state_in_its_buffers(tmp_path):
    model = Rotary()
    save(tmp_path, model=model)
    model.inv_freq = -model.inv_freq
    load(tmp_path, model=model)
    assert torch.equal(model.inv_freq, -Rotary().inv_freq)


class Shifted(Plain):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("shift", torch.arange(WIDTH).to(dtype), persistent=False)

    def forward(self, tokens):
        return super().forward(tokens) + self.shift.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize(
    "fill", [lambda part, value: setattr(part, "shift", value), lambda part, value: part.shift.data.copy_(value)]
)
def test_a_buffer_that_nothing_computes_is_refused_until_the_program_fills_it(tmp_path, dtype, fill):
    whole = Shifted(dtype)
    save(tmp_path / "step", model=whole)
    parts = parts_of(on_meta(lambda: Shifted(dtype)))
    nn.ModuleList(parts).to_empty(device="cpu")
    with pytest.raises(ConfigError, match=r"no values in shift.*materialize"):
        load(tmp_path / "step", model=parts)
    for part in parts:
        fill(part, whole.shift)
    load(tmp_path / "step", model=parts)
    assert torch.equal(run_in_turn(parts, tokens()), whole(tokens()))
