"""A pattern in names or values may warn. It fails no whole checkpoint, and hides no key."""

import json

import pytest
import torch
import transformers
from torch import nn

import stagewise
from tests.unit.tools.samples import Block, Toy, assert_same, full_state, stock_save, trained


def with_buffers(**buffers):
    model = nn.ModuleDict({"mix": nn.Linear(4, 4)})
    for name, tensor in buffers.items():
        model.register_buffer(name, tensor)
    return model


WHOLE_MODELS = {
    "activation after a norm": lambda: nn.ModuleDict(
        {"layers": nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4))}
    ),
    "pruned block": lambda: nn.ModuleDict({"blocks": nn.ModuleList([Block(), nn.Identity(), Block()])}),
    "causal mask": lambda: with_buffers(mask=torch.full((4, 4), -torch.inf).triu(1)),
    "fresh observer": lambda: nn.Sequential(torch.ao.quantization.MinMaxObserver()),
    "module called pp1_pool": lambda: nn.ModuleDict({"pp1_pool": nn.Linear(4, 4), "mix": nn.Linear(4, 4)}),
    "module called optim": lambda: nn.ModuleDict({"optim": nn.Linear(4, 4), "dataloader": nn.Linear(4, 4)}),
}


@pytest.mark.parametrize("writer", ["stagewise", "stock DCP"])
@pytest.mark.parametrize("kind", WHOLE_MODELS)
def test_a_whole_model_passes_every_command(run, tmp_path, kind, writer):
    model, step = WHOLE_MODELS[kind](), tmp_path / "run" / "step-1"
    if writer == "stagewise":
        stagewise.save(step, model=model)
    else:
        stock_save(model.state_dict(), step)
    assert run("verify", step).status == 0
    assert "problem" not in run("inspect", step).out
    assert json.loads(run("inspect", step.parent, "--json").out)["resume"] == 1
    assert run("export", step, tmp_path / "out.pt").status == 0
    assert_same(torch.load(tmp_path / "out.pt"), model.state_dict())


def test_activations_in_a_sequential_get_no_warning_either(run, tmp_path):
    stagewise.save(tmp_path, model=WHOLE_MODELS["activation after a norm"]())
    assert json.loads(run("verify", tmp_path, "--json").out)["warnings"] == []


def test_a_guess_says_that_it_is_one_and_an_export_passes_it_on(run, tmp_path):
    state = {name: tensor for name, tensor in Toy().state_dict().items() if not name.startswith("layers.1.")}
    step = stock_save(state | {"step": torch.tensor(3)}, tmp_path / "step")
    for command in (("verify", step), ("inspect", step), ("export", step, tmp_path / "out.pt")):
        result = run(*command)
        assert result.status == 0 and "no layers.1," in result.out and "guess" in result.out
    assert "left out: step" in result.out


def test_nan_fails_in_a_trained_weight_and_warns_in_what_no_optimizer_trains(run, tmp_path):
    model, optimizer = trained()
    model.register_buffer("best_loss", torch.tensor(torch.nan))
    stagewise.save(tmp_path / "sentinel", model=model, optimizer=optimizer)
    stock_save({"model": Toy().state_dict(), "best_loss": torch.tensor(torch.nan)}, tmp_path / "beside")
    model.head.weight.data[0, 0] = torch.nan
    stagewise.save(tmp_path / "diverged", model=model, optimizer=optimizer)
    assert [run("verify", tmp_path / name).status for name in ("sentinel", "beside", "diverged")] == [0, 0, 1]


def test_optimizer_state_of_a_parameter_outside_the_model_only_warns(run, tmp_path):
    state = full_state(*trained())
    state["optimizer"]["state"]["temperature"] = {"exp_avg": torch.ones(1)}
    result = run("verify", stock_save(state, tmp_path))
    assert result.status == 0 and "temperature" in result.out


def clip(text_layers, vision_layers):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    text = {"num_hidden_layers": text_layers, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 1, **sizes}
    vision = {"num_hidden_layers": vision_layers, "image_size": 4, "patch_size": 2, **sizes}
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))


def t5(encoder_layers, decoder_layers):
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2}
    config = transformers.T5Config(num_layers=encoder_layers, num_decoder_layers=decoder_layers, **sizes)
    return transformers.T5Model(config)


@pytest.mark.parametrize(
    ("build", "depths", "lost"),
    [
        (clip, (2, 4), "text_model.encoder.layers.1"),
        (clip, (4, 4), "vision_model.encoder.layers.3"),
        (t5, (4, 3), "decoder.block.2"),
        (t5, (2, 4), "encoder.block.1"),
    ],
)
def test_two_towers_pass_their_config_and_a_lost_layer_in_either_is_named(run, tmp_path, build, depths, lost):
    model = build(*depths)
    model.config.save_pretrained(tmp_path)
    whole = run("verify", stock_save(model.state_dict(), tmp_path / "whole"), "--against", tmp_path)
    assert whole.status == 0 and "warning" not in whole.out
    state = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(f"{lost}.")}
    result = run("verify", stock_save(state, tmp_path / "lost"), "--against", tmp_path, "--json")
    assert (result.status, [finding["names"] for finding in json.loads(result.out)["findings"]]) == (1, [[lost]])


BESIDE_THE_MODEL = {
    "DCP's recipe": lambda weights: {"app": {"model": weights, "rng": torch.ones(2)}},
    "torchtitan's": lambda weights: {**weights, "rng": {"cpu": torch.ones(2)}},
    "an average": lambda weights: {"state_dict": weights, "ema": dict(list(weights.items())[:4])},
    "a frozen twin": lambda weights: {f"{tower}.{n}": t for tower in ("policy", "ref") for n, t in weights.items()},
}


@pytest.mark.parametrize("arrangement", BESIDE_THE_MODEL)
def test_what_was_saved_beside_the_model_does_not_fail_it_against_its_config(run, tmp_path, arrangement):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    model.config.save_pretrained(tmp_path)
    step = stock_save(BESIDE_THE_MODEL[arrangement](model.state_dict()), tmp_path / "step")
    result = run("verify", step, "--against", tmp_path)
    assert result.status == 0 and "names and shapes against" in result.out


def test_diff_hides_no_key_when_it_looks_for_the_model_under_a_prefix(run, tmp_path):
    weights = {"x": torch.ones(1), "y": torch.ones(1)}
    a = stock_save({"x": torch.zeros(1), "model": weights}, tmp_path / "a")
    assert run("diff", a, stock_save(weights, tmp_path / "b")).status == 1
