import dataclasses

import pytest
import torch
import transformers
from torchtitan.protocols import train_spec

from stagewise import ConfigError, materialize, plan_stages, split_model
from stagewise.names import fold_names
from tests.tiny_causal_lms import job_flags, save_tiny
from torchtitan.stagewise.config import load_config, ranks_needed
from torchtitan.stagewise.launch.preflight import check_job
from torchtitan.stagewise.models.initial_weights import InitialWeights
from torchtitan.stagewise.models.registry import build_on_meta, model_record, resolve_model, transformers_spec
from torchtitan.stagewise.parallel.stage_layout import layout_for


def job(folder, flags=""):
    return load_config(f"{job_flags(folder)} {flags}".split())


@pytest.mark.parametrize(
    ("model_type", "changes", "flags", "message"),
    [
        ("llama", {}, "--parallelism.tensor_parallel_degree 2", "tensor_parallel_degree above 1"),
        ("llama", {}, "--parallelism.context_parallel_degree 2", "context_parallel_degree above 1 needs one of"),
        ("mixtral", {}, "--parallelism.expert_parallel_degree 2", "expert_parallel_degree above 1"),
        ("llama", {}, "--model.dropout 0.1", "Set the dropout in its config.json"),
        ("llama", {}, "--model.flavor 8B", "Choose from: pretrained"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "", "quantized model"),
        ("gpt2", {}, "--training.seq_len 128", "above the 64 positions"),
        ("bert", {}, "", "would see the tokens"),
    ],
)
def test_what_it_cannot_do_is_refused_before_the_launch(tmp_path, model_type, changes, flags, message):
    save_tiny(tmp_path, model_type, **changes)
    config = job(tmp_path, flags)
    with pytest.raises(ConfigError, match=message):
        check_job(config, ranks_needed(config), 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "t5"}', "no causal language model"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "transformers cannot read"),
        ("{", "config.json"),
    ],
)
def test_a_config_that_gives_no_causal_lm_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        resolve_model(job(tmp_path))


@pytest.mark.parametrize(
    "flags",
    ["pipeline_parallel_split_points transformer.h.3", "pipeline_parallel_last_stage_less_layers 3"],
)
def test_the_parallelism_settings_decide_the_stages_under_the_models_own_names(tmp_path, flags):
    save_tiny(tmp_path, "gpt2")
    config = job(tmp_path, f"--parallelism.{flags}")
    layout = layout_for(build_on_meta(*resolve_model(config)), config)
    assert fold_names(layout.stages[1].modules) == ["transformer.h.3", "transformer.ln_f", "lm_head"]


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_initial_weights_are_drawn_as_transformers_draws_them_and_do_not_depend_on_the_stages(tmp_path, model_type):
    reference = save_tiny(tmp_path, model_type).state_dict()
    spec, model_args = resolve_model(job(tmp_path))
    states = []
    for degree in (1, 3):
        model, state = build_on_meta(spec, model_args), {}
        layout = plan_stages(model, degree)
        weights = InitialWeights(build_on_meta(spec, model_args), layout, 7, torch.device("cpu"))
        for part in [part for rank in range(degree) for part in split_model(model, layout, rank)]:
            materialize(part, "cpu")
            weights.fill(part)
            state |= part.state_dict()
        states.append(state)
    torch.testing.assert_close(*states, rtol=0, atol=0)
    for name, tensor in reference.items():
        assert states[0][name].norm() == pytest.approx(tensor.norm(), rel=0.25), name


def own_loss(config, **options):
    return torch.nn.functional.mse_loss


@pytest.fixture
def register(monkeypatch):
    return lambda name, spec, **changes: monkeypatch.setitem(
        train_spec._extra_train_specs, name, dataclasses.replace(spec, **changes)
    )


@pytest.mark.parametrize("name", ["mine", "llama3"])
def test_a_custom_spec_keeps_its_parts_with_a_pretrained_model(tmp_path, register, name):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    register(name, train_spec.get_train_spec("llama3"), build_loss_fn=own_loss)
    config = job(tmp_path, f"--model.name {name}")
    for _ in range(2):  # As the preflight does, and then the trainer.
        spec, model_args = resolve_model(config)
        assert spec.build_loss_fn is own_loss
    model = build_on_meta(spec, model_args)
    assert model.output.weight is model.tok_embeddings.weight and model.output.weight.shape == (264, 32)
    assert model_record(name, "pretrained", model_args)["name"] == "llama3"


def test_a_custom_spec_may_build_on_transformers(tmp_path, register):
    save_tiny(tmp_path, "gpt2")
    register("mine", transformers_spec(), build_loss_fn=own_loss)
    spec, model_args = resolve_model(job(tmp_path, "--model.name mine"))
    assert spec.build_loss_fn is own_loss and type(build_on_meta(spec, model_args)) is transformers.GPT2LMHeadModel


def test_a_custom_model_class_is_never_replaced_by_the_pretrained_one(tmp_path, register):
    save_tiny(tmp_path, "llama")
    upstream = train_spec.get_train_spec("llama3")
    register("mine", upstream, model_cls=type("Mine", (upstream.model_cls,), {}))
    with pytest.raises(ConfigError, match="TrainSpec 'mine' builds a Mine"):
        resolve_model(job(tmp_path, "--model.name mine"))
