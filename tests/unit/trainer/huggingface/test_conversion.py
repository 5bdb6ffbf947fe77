import base64
import dataclasses
import json

import fsspec
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchtitan.components.optimizer import build_optimizers_with_moe_load_balancing
from torchtitan.protocols import train_spec

import stagewise
from stagewise.errors import ConfigError, CorruptCheckpointError, IncompleteCheckpointError
from stagewise.huggingface.model_config import read_model_config
from stagewise.tools.reference_model import ReferenceModel
from stagewise.tools.verify import verify_checkpoint
from tests.unit.tools.samples import assert_same, flip_a_bit_of, stock_read, stock_save
from tests.unit.trainer.data.jobs import word_tokenizer
from torchtitan.stagewise.config import JobConfig, load_config
from torchtitan.stagewise.convert.assets import tokenizer_details
from torchtitan.stagewise.convert.from_hf import import_from_hf, load_hf_weights
from torchtitan.stagewise.convert.to_hf import export_to_hf
from torchtitan.stagewise.data import build_tokenizer
from torchtitan.stagewise.launch import preflight
from torchtitan.stagewise.models.from_hf_config import model_from_hf
from torchtitan.stagewise.models.registry import model_from_record, model_record

TOKENS = torch.arange(48).reshape(2, 24)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
MODELS = {
    "tied llama": ("llama", {"tie_word_embeddings": True}),
    "llama 3.1": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": None}),
    "tied qwen3": ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
}


def ours(folder):
    name, args = model_from_hf(folder)
    spec, args = model_from_record(model_record(name, "pretrained", args))
    return spec.model_cls(args), spec, args


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_weights(folder, change):
    weights = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")


def reloaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_computes_the_same_after_import_and_is_the_same_after_export(pretrained, tmp_path, kind):
    original = pretrained(MODELS[kind][0], **MODELS[kind][1])
    import_from_hf(tmp_path / "hf", tmp_path / "step")
    model = ours(tmp_path / "hf")[0]
    model.load_state_dict(stock_read(tmp_path / "step"))
    torch.testing.assert_close(model(TOKENS), original(TOKENS).logits, rtol=0, atol=1e-4)
    export_to_hf(tmp_path / "step", tmp_path / "out", shard_bytes=6000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert_same(reloaded(tmp_path / "out").state_dict(), original.state_dict())
    assert torch.equal(reloaded(tmp_path / "out")(TOKENS).logits, original(TOKENS).logits)
    against = ReferenceModel.from_config(read_model_config(tmp_path / "hf"))
    for checkpoint in (tmp_path / "step", stock_save(original.state_dict(), tmp_path / "stock")):
        result = verify_checkpoint(checkpoint, against)
        assert result.ok and "names and shapes" in result.checked[-1]


def test_experts_are_stacked_on_import_and_split_on_export(pretrained, tmp_path, monkeypatch):
    original = pretrained("qwen3_moe", **EXPERTS)
    import_from_hf(tmp_path / "hf", tmp_path / "step")
    model = ours(tmp_path / "hf")[0]
    model.load_state_dict(stock_read(tmp_path / "step"))
    # On the CPU, histc takes no integers, and upstream's grouped product computes in bfloat16.
    histc = torch.histc
    monkeypatch.setattr(torch, "histc", lambda values, **bins: histc(values.double(), **bins).to(values.dtype))
    for layer in model.layers.values():
        layer.moe.experts.use_grouped_mm = False
    torch.testing.assert_close(model(TOKENS), original(TOKENS).logits, rtol=0, atol=1e-4)
    export_to_hf(tmp_path / "step", tmp_path / "out")
    assert torch.equal(reloaded(tmp_path / "out")(TOKENS).logits, original(TOKENS).logits)


def test_each_stage_loads_its_own_weights_and_its_copy_of_a_tie(pretrained, tmp_path):
    original = pretrained(tie_word_embeddings=True)
    hidden = TOKENS
    for rank in (0, 1):
        model, spec, args = ours(tmp_path / "hf")
        layout = stagewise.plan_stages(model, 2)
        (part,) = stagewise.split_model(model, layout, rank, forward="own")
        load_hf_weights([checkpoint_wrapper(part)], layout, spec, args, tmp_path / "hf", False)
        hidden = part(hidden)
    torch.testing.assert_close(hidden, original(TOKENS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda weights: weights.update({"score.weight": torch.ones(1)}), "has no score.weight"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(1)}), r"is \[1\], not \[16\]"),
        (lambda weights: weights.update({"lm_head.weight": torch.ones(64, 16)}), "holds different values"),
    ],
)
def test_weights_that_are_not_the_models_are_refused(pretrained, tmp_path, change, named):
    pretrained(tie_word_embeddings=True)
    edit_weights(tmp_path / "hf", change)
    with pytest.raises(IncompleteCheckpointError, match=named):
        import_from_hf(tmp_path / "hf", tmp_path / "step")
    assert not (tmp_path / "step").exists()


def test_a_cut_shard_is_named(pretrained, tmp_path):
    pretrained()
    shard = max((tmp_path / "hf").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(CorruptCheckpointError, match=shard.name):
        import_from_hf(tmp_path / "hf", tmp_path / "step")


def test_float8_blocks_are_scaled_on_request(pretrained, tmp_path):
    pretrained()
    name, scales = "model.layers.0.mlp.up_proj.weight", torch.rand(3, 2)
    small = torch.randn(22, 16).to(torch.float8_e4m3fn)
    edit_weights(tmp_path / "hf", lambda weights: weights.update({name: small, f"{name}_scale_inv": scales}))
    edit_config(tmp_path / "hf", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    model, spec, args = ours(tmp_path / "hf")
    job = [model], stagewise.plan_stages(model, 1), spec, args, tmp_path / "hf"
    with pytest.raises(ConfigError, match="initial_load_in_hf_quantized"):
        load_hf_weights(*job, False)
    load_hf_weights(*job, True)
    assert torch.equal(model.layers["0"].feed_forward.w3.weight, small.float() * scales.kron(torch.ones(8, 8))[:22])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"head_dim": 8}, "heads of size 8"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, "yarn"),
        ({"model_type": "mistral", "sliding_window": 8}, "sliding-window"),
        ({"hidden_size": "16"}, "positive whole number"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(pretrained, tmp_path, changes, named):
    pretrained()
    edit_config(tmp_path / "hf", **changes)
    with pytest.raises(ConfigError, match=named):
        model_from_hf(tmp_path / "hf")


def test_experts_that_ask_for_a_balancing_loss_are_not_converted(pretrained, tmp_path):
    pretrained("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, output_router_logits=True)
    with pytest.raises(ConfigError, match="balancing loss"):
        model_from_hf(tmp_path / "hf")
    edit_config(tmp_path / "hf", output_router_logits=False)
    assert model_from_hf(tmp_path / "hf")[0] == "qwen3"


def test_a_config_is_read_as_editors_and_older_versions_write_it(pretrained, tmp_path):
    pretrained(rope_parameters=LLAMA3_ROPE)
    expected = model_from_hf(tmp_path / "hf")
    edit_config(tmp_path / "hf", rope_parameters=None, rope_scaling=LLAMA3_ROPE, hidden_size=16.0, eos_token_id=[2.0])
    (tmp_path / "other.json").write_text((tmp_path / "hf" / "config.json").read_text(), encoding="utf-8-sig")
    assert model_from_hf(tmp_path / "other.json") == expected


def test_a_checkpoint_from_elsewhere_is_exported_with_a_config(pretrained, tmp_path):
    original = pretrained()
    stock_save({"model": original.state_dict()}, tmp_path / "step")
    with pytest.raises(ConfigError, match="--config"):
        export_to_hf(tmp_path / "step", tmp_path / "out")
    export_to_hf(tmp_path / "step", tmp_path / "out", config=tmp_path / "hf" / "config.json", dtype=torch.bfloat16)
    assert_same(reloaded(tmp_path / "out").state_dict(), original.bfloat16().state_dict())
    edit_config(tmp_path / "hf", num_hidden_layers=4)
    with pytest.raises(IncompleteCheckpointError, match=r"layers\.\{2\.\.3\}"):
        export_to_hf(tmp_path / "step", tmp_path / "half", config=tmp_path / "hf")


def test_a_failed_export_leaves_nothing(pretrained, tmp_path):
    original = pretrained()
    import_from_hf(tmp_path / "hf", tmp_path / "step")
    flip_a_bit_of(original.lm_head.weight, tmp_path / "step")
    with pytest.raises(CorruptCheckpointError):
        export_to_hf(tmp_path / "step", tmp_path / "out", shard_bytes=6000)
    assert not (tmp_path / "out").exists()


def test_both_directions_work_on_urls(pretrained, tmp_path):
    original, memory, url = pretrained(), fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(str(tmp_path / "hf"), f"{url}/hf", recursive=True)
    import_from_hf(f"{url}/hf", f"{url}/step")
    export_to_hf(f"{url}/step", f"{url}/out")
    memory.get(f"{url}/out", str(tmp_path / "out"), recursive=True)
    assert_same(reloaded(tmp_path / "out").state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", ["tiktoken", "bare tokenizer.json"])
def test_an_exported_tokenizer_begins_and_ends_a_text_as_the_trainers_did(pretrained, tmp_path, kind):
    pretrained(vocab_size=600)
    (file := tmp_path / "words" / ("tokenizer.model" if kind == "tiktoken" else "tokenizer.json")).parent.mkdir()
    if kind == "tiktoken":
        tokens = [*(bytes([byte]) for byte in range(256)), b"st", b"ag", b"stag"]
        file.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)))
    else:
        word_tokenizer(["<unk>", "stage", "<s>", "</s>"]).save(str(file))
    import_from_hf(tmp_path / "hf", tmp_path / "step")
    export_to_hf(tmp_path / "step", tmp_path / "out", tokenizer=str(file))
    job = JobConfig()
    job.model.hf_assets_path = str(file)
    trained, exported = build_tokenizer(job), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = trained.bos_id, trained.eos_id
    generation = reloaded(tmp_path / "out").generation_config
    assert (exported.bos_token_id, exported.eos_token_id) == ids == (generation.bos_token_id, generation.eos_token_id)
    assert None not in ids
    assert exported("stage 1234").input_ids == trained.encode("stage 1234", add_bos=kind == "tiktoken")


def test_a_mistral_config_that_is_silent_on_key_value_heads_has_eight(pretrained, tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 16, "num_key_value_heads": 8}
    original = pretrained("mistral", sliding_window=None, **sizes)
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    del config["num_key_value_heads"]
    (tmp_path / "hf" / "config.json").write_text(json.dumps(config))
    against = ReferenceModel.from_config(read_model_config(tmp_path / "hf"))
    assert verify_checkpoint(stock_save(original.state_dict(), tmp_path / "stock"), against).ok
    assert model_from_hf(tmp_path / "hf")[1].n_kv_heads == 8


def test_an_export_has_every_chat_template_and_never_a_tokenizer_that_has_changed(pretrained, tmp_path):
    pretrained()
    templates = {"default": "say", "tool_use": "call"}
    words = word_tokenizer(["<unk>", "stage", "<s>", "</s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=templates)
    tokenizer.save_pretrained(tmp_path / "hf")
    import_from_hf(tmp_path / "hf", tmp_path / "step")
    export_to_hf(tmp_path / "step", tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates
    word_tokenizer(["<unk>", "other", "<s>", "</s>"]).save(str(tmp_path / "hf" / "tokenizer.json"))
    with pytest.raises(stagewise.ConfigError, match=r"has changed.*--tokenizer"):
        export_to_hf(tmp_path / "step", tmp_path / "again")


def test_a_routing_bias_that_transformers_has_no_place_for_is_refused(pretrained, tmp_path):
    pretrained("qwen3_moe", **EXPERTS)
    _, spec, args = ours(tmp_path / "hf")
    args.moe_args.load_balance_coeff = 1e-3
    model = spec.model_cls(args)
    for weight in model.parameters():
        weight.detach().zero_()
    model.layers["1"].moe.expert_bias[0] = 0.5
    stagewise.save(tmp_path / "step", model=model, details={"model": model_record("qwen3", "pretrained", args)})
    with pytest.raises(stagewise.ConfigError, match="expert_bias"):
        export_to_hf(tmp_path / "step", tmp_path / "out")


def test_a_job_whose_last_export_would_lack_its_routing_bias_is_refused_before_the_launch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    spec = train_spec.get_train_spec("qwen3")
    balancing = dataclasses.replace(spec, build_optimizers_fn=build_optimizers_with_moe_load_balancing)
    monkeypatch.setitem(train_spec._extra_train_specs, "balanced", balancing)
    monkeypatch.setattr(preflight, "prepare_data", lambda *arguments: None)

    def check(name, *flags):
        model = [
            "--model.name",
            name,
            "--model.flavor",
            "debugmodel_moe",
            "--parallelism.pipeline_parallel_degree",
            "1",
        ]
        saves = ["--checkpoint.enable", "--checkpoint.last_save_model_only"]
        preflight.check_job(load_config([*model, *saves, *flags]), 1, 1)

    with pytest.raises(stagewise.ConfigError, match=r"expert_bias.*last_save_in_hf"):
        check("balanced", "--checkpoint.last_save_in_hf")
    check("balanced")
    check("qwen3", "--checkpoint.last_save_in_hf")  # Its optimizer leaves the bias at zero.


def test_a_tokenizer_at_a_url_is_recorded_as_its_local_copy_is(tmp_path):
    word_tokenizer(["<unk>", "stage", "<s>", "</s>"]).save(str(tmp_path / "tokenizer.json"))
    fsspec.filesystem("memory").put(str(tmp_path), url := f"memory://{tmp_path.name}", recursive=True)
    assert tokenizer_details(url)["tokenizer_ids"] == tokenizer_details(str(tmp_path))["tokenizer_ids"]
