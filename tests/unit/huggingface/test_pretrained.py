import json
import shutil

import fsspec
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import stagewise
from stagewise import ConfigError, IncompleteCheckpointError, load_pretrained, save_pretrained
from stagewise.checkpoint import open_store
from stagewise.checkpoint.format.safetensors_header import read_header
from stagewise.huggingface import SafetensorsFolder, build_on_meta, safetensors_files
from stagewise.tools import export_pretrained
from tests.integration.huggingface.models import (
    TOKENS,
    assert_identical,
    built,
    empty_stages,
    loaded,
    make_source,
    on_meta,
    stored_tensors,
)
from tests.unit.tools.samples import stock_save


def rewrite(folder, change):
    tensors = stored_tensors(folder)
    save_file(change(tensors) or tensors, folder / "model.safetensors")


def unsplit(source, lora=None, **options):
    model = on_meta(source, lora, **options)
    stagewise.materialize(model, "cpu")
    return model


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt2", "mixtral"])
def test_a_checkpoint_exports_whole_after_its_source_has_gone(source, tmp_path, family):
    original = make_source(source, family)
    parts, layout = empty_stages(source, 2, [0, 1])
    load_pretrained(source, model=parts, layout=layout)
    moved = source.rename(tmp_path / "moved")
    stagewise.save(tmp_path / "step", model=parts, layout=layout)
    for written in (
        export_pretrained(tmp_path / "step", tmp_path / "exported"),
        save_pretrained(tmp_path / "saved", model=parts, layout=layout),
    ):
        out = tmp_path / written.path
        assert_identical(stored_tensors(out), stored_tensors(moved))
        assert torch.equal(loaded(out)(TOKENS).logits, original(TOKENS).logits)
        assert loaded(out).generation_config.temperature == 0.6 and not written.notes
        assert (out / "tokenizer.json").read_bytes() == (moved / "tokenizer.json").read_bytes()


def test_a_model_that_transformers_loaded_is_recorded_too(source, tmp_path):
    model = make_source(source, "gpt2")
    model.generation_config.temperature = 0.3
    with stagewise.Checkpointer(tmp_path / "run", model=model, background=True) as checkpoints:
        checkpoints.save(1)
    shutil.rmtree(source)
    export_pretrained(tmp_path / "run" / "step-1", tmp_path / "out", dtype=torch.bfloat16)
    assert_identical(loaded(tmp_path / "out").state_dict(), model.bfloat16().state_dict())
    assert loaded(tmp_path / "out").generation_config.temperature == 0.3
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "</s>"


def test_a_checkpoint_from_elsewhere_needs_the_right_config(source, tmp_path):
    original = make_source(source, "gemma2")
    stock_save({"model": original.state_dict()}, tmp_path / "step")
    with pytest.raises(ConfigError, match="--config"):
        export_pretrained(tmp_path / "step", tmp_path / "out")
    export_pretrained(tmp_path / "step", tmp_path / "out", config=source / "config.json")
    assert_identical(stored_tensors(tmp_path / "out"), stored_tensors(source))
    make_source(tmp_path / "shallow", "gemma2", num_hidden_layers=1)
    with pytest.raises(IncompleteCheckpointError, match=r"layers\.1"):
        export_pretrained(tmp_path / "step", tmp_path / "half", config=tmp_path / "shallow")


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt2", lambda tensors: {key.removeprefix("transformer."): value for key, value in tensors.items()}),
        ("llama", lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")})),
        ("llama", lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})),
        ("llama", lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)})),
        ("mixtral", lambda tensors: {key: value.double() for key, value in tensors.items()}),
    ],
    ids=["no base prefix", "tie under its second name", "tie stored twice", "an old buffer", "another dtype"],
)
def test_the_spellings_that_transformers_accepts_load_alike(source, family, change):
    original = make_source(source, family)
    rewrite(source, change)
    parts, layout = empty_stages(source, 2, [0, 1])
    assert load_pretrained(source, model=parts, layout=layout).unexpected == ()
    assert_identical(parts[0].state_dict() | parts[1].state_dict(), original.state_dict())


def without(text):
    return lambda tensors: {key: value for key, value in tensors.items() if text not in key}


def with_tensor(key, value):
    return lambda tensors: tensors | {key: value}


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", without("model.norm"), "lacks model.norm.weight"),
        ("mixtral", without("1.block_sparse_moe.experts.2."), r"gate_up_proj.* have other shapes"),
        ("mixtral", without("1.block_sparse_moe.experts.1.w3"), "do not fit together"),
        ("llama", with_tensor("model.norm.weight", torch.ones(1)), r"is \[1\], not \[16\]"),
        ("llama", with_tensor("lm_head.weight", torch.ones(61, 16)), "holds different values"),
        ("llama", with_tensor("model.norm.weight", torch.ones(16).to(torch.float8_e4m3fn)), "quantized"),
        ("llama", with_tensor("norm.weight", torch.ones(16)), "all stand for model.norm.weight"),
    ],
)
def test_weights_that_are_not_the_models_are_refused(source, family, change, named):
    make_source(source, family)
    rewrite(source, change)
    with pytest.raises(stagewise.StagewiseError, match=named):
        load_pretrained(source, model=unsplit(source))


def test_without_strict_a_new_head_is_reported_but_a_load_of_nothing_is_still_an_error(source, caplog):
    original = make_source(source, "qwen2")
    model = transformers.AutoModelForSequenceClassification.from_config(original.config)
    report = load_pretrained(source, model=model, strict=False)
    assert (report.missing, report.unexpected) == (("score.weight",), ("lm_head.weight",))
    assert "lm_head.weight" in caplog.text
    assert_identical(model.model.state_dict(), original.model.state_dict())
    rewrite(source, lambda tensors: {"other": torch.ones(1)})
    with pytest.raises(IncompleteCheckpointError, match="none of the model's tensors"):
        load_pretrained(source, model=model, strict=False)


def test_a_model_that_was_not_materialized_is_refused(source):
    make_source(source)
    with pytest.raises(ConfigError, match="materialize"):
        load_pretrained(source, model=on_meta(source))


def test_a_conversion_that_is_no_stack_of_boxes_is_transformers_own(source, tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers import core_model_loading as ops

    fused = ops.WeightConverter(
        "mlp.fused.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [ops.Transpose(0, 1), ops.Chunk(0)]
    )
    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "llama", [fused])
    original = make_source(source)
    assert stored_tensors(source)["model.layers.1.mlp.fused.weight"].shape == (16, 44)
    parts, layout = empty_stages(source, 2, [0, 1])
    load_pretrained(source, model=parts, layout=layout)
    assert_identical(parts[0].state_dict() | parts[1].state_dict(), original.state_dict())
    save_pretrained(tmp_path / "out", model=parts, layout=layout)
    assert_identical(stored_tensors(tmp_path / "out"), stored_tensors(source))


def test_an_export_replaces_an_earlier_model_and_keeps_other_files(source, tmp_path):
    model, out = make_source(source), tmp_path / "out"
    make_source(out, "gpt2").save_pretrained(out)
    (out / "notes.txt").write_text("mine")
    written = save_pretrained(out, model=model)
    assert {file.name for file in out.iterdir()} == {*written.files, "notes.txt"}
    assert_identical(loaded(out).state_dict(), model.state_dict())


def test_both_directions_work_on_urls(source, tmp_path):
    original, memory, url = make_source(source, "mixtral"), fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(str(source), f"{url}/source", recursive=True)
    model = unsplit(source)
    load_pretrained(f"{url}/source", model=model)
    save_pretrained(f"{url}/out", model=model, shard_bytes=6000)
    memory.get(f"{url}/out", str(tmp_path / "out"), recursive=True)
    assert_identical(loaded(tmp_path / "out").state_dict(), original.state_dict())
    with pytest.raises(ConfigError, match="holds a model"):
        save_pretrained(f"{url}/out", model=model)


def test_an_exported_config_also_has_the_keys_that_transformers_4_reads(source, tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0}
    original = make_source(source, "qwen3_moe", rope_parameters=scaling | {"rope_theta": 500.0})
    save_pretrained(tmp_path / "out", model=original, dtype=torch.float16)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"], config["torch_dtype"]) == (500.0, scaling, "float16")
    assert config["num_experts"] == 3
    assert loaded(tmp_path / "out").config.rope_parameters == original.config.rope_parameters


@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens", "lm_head"]])
def test_lora_weights_from_the_meta_device_start_as_pefts_and_others_are_kept(source, tmp_path, targets):
    original, lora = make_source(source, "qwen2"), peft.LoraConfig(r=8, target_modules=targets)
    model = unsplit(source, lora)
    load_pretrained(source, model=model)
    assert torch.equal(model(TOKENS).logits, original(TOKENS).logits)
    for name, theirs in peft.get_peft_model(original, lora).named_parameters():
        torch.testing.assert_close(model.get_parameter(name).std(), theirs.std(), rtol=0.3, atol=0)
        model.get_parameter(name).data += theirs.requires_grad
    trained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_pretrained(tmp_path / "adapter", model=model)
    fresh = unsplit(source, lora)
    for place, target in ((source, model), (source, fresh), (tmp_path / "adapter", fresh)):
        load_pretrained(place, model=target)
    assert_identical(model.state_dict(), trained)
    assert_identical(fresh.state_dict(), trained)


def test_an_adapter_whose_start_changes_the_base_weights_is_refused(source):
    make_source(source)
    with pytest.raises(ConfigError, match="pissa"):
        build_on_meta(source, peft_config=peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"))


@pytest.mark.parametrize("shape", [(), (50,), (9, 40), (3, 5, 7), (2, 30, 40)])
def test_any_box_of_a_stored_tensor_is_read_into_any_dtype(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(safetensors_files, "_SLAB_BYTES", 400)
    monkeypatch.setattr(safetensors_files, "_PAGE_BYTES", 40)
    torch.manual_seed(0)
    whole = torch.randn(shape)
    save_file({"a": torch.ones(3), "b": whole}, tmp_path / "model.safetensors")
    files = SafetensorsFolder(open_store(tmp_path))
    for dtype in (torch.float32, torch.float64) * 10:
        bounds = [sorted(torch.randint(-2, size + 3, (2,)).clamp(0, size).tolist()) for size in shape]
        expected = whole[tuple(slice(*each) for each in bounds)].to(dtype)
        files.read_into("b", tuple(low for low, _ in bounds), box := torch.empty(expected.shape, dtype=dtype))
        assert torch.equal(box, expected)


def test_quantized_weights_are_refused_unless_only_an_adapter_is_written(source, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = make_source(source, "qwen2")
    quantize_(model, Int8WeightOnlyConfig(), lambda _, name: name.endswith("up_proj"))
    stagewise.save(tmp_path / "step", model=model)
    for attempt in (
        lambda: load_pretrained(source, model=model),
        lambda: save_pretrained(tmp_path / "out", model=model),
        lambda: export_pretrained(tmp_path / "step", tmp_path / "out"),
    ):
        with pytest.raises(ConfigError, match="quantized"):
            attempt()
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    save_pretrained(tmp_path / "out", model=adapted)
    assert_identical(stored_tensors(tmp_path / "out"), peft.get_peft_model_state_dict(adapted))


def test_what_transformers_keeps_in_float32_is_not_rounded_in_silence(source, tmp_path, monkeypatch):
    original = make_source(source)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["model.norm"])
    save_pretrained(tmp_path / "out", model=original, dtype=torch.bfloat16)
    dtypes = {key: tensor.dtype for key, tensor in stored_tensors(tmp_path / "out").items()}
    assert dtypes.pop("model.norm.weight") == torch.float32 and set(dtypes.values()) == {torch.bfloat16}
    with pytest.raises(ConfigError, match=r"model\.norm\.weight in float32"):
        load_pretrained(source, model=unsplit(source, dtype=torch.bfloat16))
    (part,), _ = built(source, dtype=torch.bfloat16)
    assert_identical(part.state_dict(), loaded(source, dtype=torch.bfloat16).state_dict())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_amds_float8_types_are_read_and_a_file_that_is_cut_short_is_not(tmp_path, dtype):
    save_file({"a": torch.arange(4.0).to(dtype)}, file := tmp_path / "model.safetensors")
    assert SafetensorsFolder(open_store(tmp_path)).read("a").tolist() == [0, 1, 2, 3]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(stagewise.CorruptCheckpointError, match="cut short"):
        read_header(open_store(tmp_path), file.name)
