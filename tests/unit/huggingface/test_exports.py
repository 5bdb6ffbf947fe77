"""An export is the model that was trained: transformers and peft give its logits and chats, with the source gone."""

import copy
import json
import shutil

import fsspec
import peft
import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

import stagewise
from stagewise import ConfigError, IncompleteCheckpointError, StagewiseError, load_pretrained, save_pretrained
from stagewise.cli import app
from stagewise.tools import export_pretrained
from stagewise.tools.export import export_to_file
from tests.integration.huggingface.models import (
    LLAMA,
    TOKENS,
    assert_identical,
    built,
    loaded,
    make_source,
    on_meta,
    state_of,
    stored_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}
GROWN = torch.arange(39, 63).reshape(2, 12)


def lora(**settings):
    return peft.LoraConfig(r=4, **{"target_modules": ["q_proj", "down_proj"], **settings})


@torch.no_grad()
def train(parts, layout):
    """Changes every trainable weight, and returns the unsplit model's state."""
    for part in parts:
        for weight in part.parameters():
            weight += 0.2 * torch.randn_like(weight) * weight.requires_grad
    stagewise.TiedWeights(parts, layout).broadcast()
    return state_of(parts)


def logits_in_peft(base, config, state, tokens=TOKENS):
    model = peft.get_peft_model(base, copy.deepcopy(config)).eval()
    model.load_state_dict(state)
    return model(tokens).logits


def both_exports(tmp_path, parts, layout, **options):
    stagewise.save(tmp_path / "step", model=parts, layout=layout)
    save_pretrained(tmp_path / "saved", model=parts, layout=layout, **options)
    export_pretrained(tmp_path / "step", tmp_path / "exported", **options)
    assert_identical(stored_tensors(tmp_path / "saved"), stored_tensors(tmp_path / "exported"))
    return tmp_path / "saved", tmp_path / "exported"


@pytest.mark.parametrize(
    ("family", "settings", "tied"),
    [
        ("llama", {"use_rslora": True, "alpha_pattern": {"down_proj": 3}, "modules_to_save": ["norm"]}, True),
        ("llama", TIED, True),
        ("llama", {"target_modules": ["embed_tokens"]}, False),
        ("llama", {"target_modules": ["q_proj", "lm_head", "embed_tokens"], "use_dora": True}, False),
        ("llama", {"modules_to_save": ["lm_head"]}, False),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("llama", {"trainable_token_indices": [7, 3]}, True),
        ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True, "bias": "all"}, False),
        ("gpt2", {"target_modules": ["c_attn"]}, True),
        ("gemma2", TIED, True),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}, False),
    ],
)
def test_an_adapter_merged_or_alone_gives_the_trained_logits(source, tmp_path, family, settings, tied):
    base, config = make_source(source, family), lora(**settings)
    parts, layout = built(source, 2, peft_config=config)
    shutil.rmtree(source)
    state = copy.deepcopy(train(parts, layout))
    trained = logits_in_peft(copy.deepcopy(base), config, state)
    assert (trained - base(TOKENS).logits).abs().max() > 0.1
    for out in both_exports(tmp_path / "merged", parts, layout, merge=True):
        merged = loaded(out)
        torch.testing.assert_close(merged(TOKENS).logits, trained, rtol=0, atol=1e-4)
        assert (merged.get_input_embeddings().weight is merged.get_output_embeddings().weight) == tied
    assert_identical(state_of(parts), state)
    for out in both_exports(tmp_path / "alone", parts, layout):
        torch.testing.assert_close(peft.PeftModel.from_pretrained(copy.deepcopy(base), out)(TOKENS).logits, trained)


@pytest.mark.parametrize("merge", [False, True])
def test_a_tied_adapter_whose_copies_drifted_apart_is_refused(source, tmp_path, merge):
    make_source(source)
    parts, layout = built(source, 2, peft_config=lora(**TIED))
    parts[1].base_model.model.lm_head.lora_A["default"].weight.data += 1
    stagewise.save(tmp_path / "step", model=parts, layout=layout)
    with pytest.raises(StagewiseError, match="TiedWeights"):
        save_pretrained(tmp_path / "out", model=parts, layout=layout, merge=merge)
    with pytest.raises(StagewiseError, match="differ"):
        export_pretrained(tmp_path / "step", tmp_path / "out", merge=merge)


def test_a_tied_adapter_that_a_fused_optimizer_rounded_apart_is_exported(source, tmp_path):
    base = make_source(source)
    config = peft.LoraConfig(r=3, **TIED)
    pipe = stagewise.Pipeline.from_pretrained(source, peft_config=config, schedule="Interleaved1F1B")
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-2, fused=True)
    for _ in range(7):
        pipe.forward_backward(input_ids=TOKENS, labels=TOKENS)
        optimizer.step()
        optimizer.zero_grad()
    first, second = pipe.layout.transposes[0]
    weights = dict(pipe.named_parameters())
    with torch.no_grad():  # Where the kernel's vectors end, which depends on the CPU, the last bit differs.
        weights[second].copy_(weights[second].nextafter(torch.tensor(1.0)))
    assert not torch.equal(weights[first].T, weights[second])
    for out in both_exports(tmp_path, pipe.parts, pipe.layout):
        exported = peft.PeftModel.from_pretrained(copy.deepcopy(base), out)
        torch.testing.assert_close(exported(TOKENS).logits, pipe.predict(input_ids=TOKENS).logits)


def test_a_float32_adapter_over_a_bfloat16_base_resumes_and_is_merged_in_float32(source, tmp_path):
    make_source(source)
    config = lora(modules_to_save=["norm"])
    parts, layout = built(source, 2, peft_config=config, dtype=torch.bfloat16)
    state = train(parts, layout)
    exact, _ = both_exports(tmp_path / "exact", parts, layout, merge=True, dtype=torch.float32)
    trained = logits_in_peft(loaded(source), config, state)
    torch.testing.assert_close(loaded(exact)(TOKENS).logits, trained, rtol=0, atol=1e-4)
    rounded, _ = both_exports(tmp_path / "rounded", parts, layout, merge=True)
    assert_identical(stored_tensors(rounded), {key: each.bfloat16() for key, each in stored_tensors(exact).items()})
    resumed, layout = built(source, 1, peft_config=config, dtype=torch.bfloat16)
    stagewise.load(tmp_path / "exact" / "step", model=resumed, layout=layout)
    assert_identical(state_of(resumed), state)


def test_every_chat_template_is_exported_and_none_of_an_earlier_export_stays(source, tmp_path):
    make_source(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = {"default": "say {{ messages[0].content }}", "tool_use": "call {{ tools[0].name }}"}
    tokenizer.save_pretrained(source)
    parts, layout = built(source, 2)
    shutil.rmtree(source)
    save_pretrained(f"memory://{tmp_path.name}", model=parts, layout=layout, tokenizer=tokenizer)
    fsspec.filesystem("memory").get(f"memory://{tmp_path.name}", str(tmp_path / "fetched"), recursive=True)
    for out in (*both_exports(tmp_path, parts, layout), tmp_path / "fetched"):
        render, chat = AutoTokenizer.from_pretrained(out).apply_chat_template, [{"role": "user", "content": "hi"}]
        assert render(chat, tokenize=False) == "say hi"
        assert render(chat, tools=[{"name": "clock"}], tokenize=False) == "call clock"
    tokenizer.chat_template = "only"
    save_pretrained(tmp_path / "saved", model=parts, layout=layout, tokenizer=tokenizer)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == "only"


def test_gemma_3_keeps_its_processor_when_it_is_given_another_tokenizer(source, tmp_path):
    make_source(source)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=LLAMA | {"head_dim": 8}, vision_config=vision | {"image_size": 16, "patch_size": 8}
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(source)
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    (source / "processor_config.json").write_text(json.dumps(processor))
    (source / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 16, "width": 16}}))
    parts, layout = built(source, model_class=transformers.AutoModelForImageTextToText)
    moved = source.rename(tmp_path / "moved")
    make_source(tmp_path / "other")
    for out in both_exports(tmp_path, parts, layout, tokenizer=str(tmp_path / "other")):
        for name in ("processor_config.json", "preprocessor_config.json", "tokenizer.json"):
            assert (out / name).read_bytes() == (moved / name).read_bytes()


def with_added_tokens(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<tool>", "</tool>"])
    return tokenizer


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("settings", [{}, {"trainable_token_indices": [61, 62]}, TIED])
def test_added_tokens_are_exported_with_their_rows_and_their_tokenizer(source, tmp_path, family, settings):
    base, config, tokenizer = make_source(source, family), lora(**settings), with_added_tokens(source)
    parts, layout = built(source, 2, peft_config=config, vocab_size=63, tokenizer=tokenizer)
    shutil.rmtree(source)
    base.resize_token_embeddings(63, mean_resizing=False)
    trained = logits_in_peft(copy.deepcopy(base), config, train(parts, layout), GROWN)
    for merge in (False, True):
        for out in both_exports(tmp_path / str(merge), parts, layout, merge=merge):
            model = loaded(out) if merge else peft.PeftModel.from_pretrained(copy.deepcopy(base), out)
            torch.testing.assert_close(model(GROWN).logits, trained, rtol=0, atol=1e-4)
            assert AutoTokenizer.from_pretrained(out).get_vocab() == tokenizer.get_vocab()


def test_a_model_that_transformers_grew_is_not_exported_with_the_old_tokenizer(source, tmp_path):
    base = make_source(source)
    with_added_tokens(source).save_pretrained(tmp_path / "tokenizer")
    base.resize_token_embeddings(63)
    model = peft.get_peft_model(base, lora(init_lora_weights=False))
    stagewise.save(tmp_path / "step", model=model)
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match="--tokenizer"):
        export_pretrained(tmp_path / "step", tmp_path / "out")
    written = save_pretrained(tmp_path / "saved", model=model)  # The weights may be nowhere else.
    assert "tokenizer.json" not in written.files and "tokenizer=" in written.notes[0]
    export_pretrained(tmp_path / "step", tmp_path / "out", tokenizer=str(tmp_path / "tokenizer"))
    for out in ("saved", "out"):
        fresh = loaded(moved)
        fresh.resize_token_embeddings(63, mean_resizing=False)
        assert torch.equal(peft.PeftModel.from_pretrained(fresh, tmp_path / out)(GROWN).logits, model(GROWN).logits)


def test_base_weights_that_were_trained_beside_an_adapter_are_in_its_file(source, tmp_path):
    base = make_source(source)
    parts, layout = built(source, 2, peft_config=lora())
    norm = parts[1].base_model.model.model.norm.weight.requires_grad_()
    norm.grad, optimizer = torch.ones_like(norm), torch.optim.Adam([norm])
    optimizer.step()
    trained = logits_in_peft(copy.deepcopy(base), lora(), train(parts, layout))
    stagewise.save(tmp_path / "step", model=parts, layout=layout, optimizer=optimizer)
    save_pretrained(tmp_path / "saved", model=parts, layout=layout)
    export_pretrained(tmp_path / "step", tmp_path / "exported")
    for out in ("saved", "exported"):
        assert torch.equal(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / out)(TOKENS).logits, trained)


def test_stages_that_peft_has_merged_are_saved_under_their_old_layout(source, tmp_path):
    base = make_source(source)
    parts, layout = built(source, 2, forward=None, peft_config=lora())
    trained = logits_in_peft(base, lora(), train(parts, layout))
    parts[1].merge_adapter()
    with pytest.raises(ConfigError, match="unmerge_adapter"):
        save_pretrained(tmp_path / "out", model=parts, layout=layout, merge=True)
    merged = [part.merge_and_unload() for part in parts]
    with pytest.raises(IncompleteCheckpointError, match="merge_and_unload"):
        save_pretrained(tmp_path / "out", model=parts, layout=layout)
    with pytest.raises(IncompleteCheckpointError, match=r"layers\.1"):
        save_pretrained(tmp_path / "out", model=merged[:1], layout=layout)
    save_pretrained(tmp_path / "out", model=merged, layout=layout)
    torch.testing.assert_close(loaded(tmp_path / "out")(TOKENS).logits, trained, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuningConfig"),
        (lora(lora_bias=True), "no bias"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(source, tmp_path, config, named):
    model = peft.get_peft_model(make_source(source), config)
    with pytest.raises(ConfigError, match=named):
        save_pretrained(tmp_path / "out", model=model, merge=True)
    assert not (tmp_path / "out").exists()


def test_a_tie_that_the_config_cannot_undo_is_not_merged_apart(tmp_path):
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = peft.get_peft_model(transformers.T5ForConditionalGeneration(config), lora(target_modules=["lm_head"]))
    with pytest.raises(ConfigError, match="ensure_weight_tying"):
        save_pretrained(tmp_path / "out", model=model, merge=True)


def test_a_tensor_that_was_never_filled_is_not_exported(source, tmp_path):
    config = make_source(source, "qwen2").config
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(config)
    stagewise.materialize(model, "cpu")
    load_pretrained(source, model=model, strict=False)
    stagewise.save(tmp_path / "step", model=model)
    for attempt in (
        lambda: save_pretrained(tmp_path / "out", model=model),
        lambda: export_pretrained(tmp_path / "step", tmp_path / "out"),
        lambda: export_to_file(tmp_path / "step", tmp_path / "out.pt"),
    ):
        with pytest.raises(IncompleteCheckpointError, match=r"score\.weight .*never filled"):
            attempt()
    assert not list(tmp_path.glob("out*"))


def test_a_weight_beyond_the_range_of_the_exports_dtype_is_refused(source, tmp_path):
    model = make_source(source)
    model.model.norm.weight.data[3] = 1e5
    with pytest.raises(ConfigError, match=r"model\.norm\.weight.*float16"):
        save_pretrained(tmp_path / "out", model=model, dtype=torch.float16)


def test_layers_that_the_config_would_drop_are_refused_and_a_further_head_is_written(source, tmp_path):
    model = make_source(source)
    model.value_head = torch.nn.Linear(16, 1)
    assert "value_head" in save_pretrained(tmp_path / "out", model=model).notes[0]
    model.config.num_hidden_layers = 1
    with pytest.raises(IncompleteCheckpointError, match=r"layers\.1"):
        save_pretrained(tmp_path / "out", model=model)


def test_a_plain_model_of_another_vocabulary_is_told_how_to_grow_one(source):
    make_source(source)
    model = on_meta(source)
    model.resize_token_embeddings(63, mean_resizing=False)
    stagewise.materialize(model, "cpu")
    with pytest.raises(IncompleteCheckpointError, match="vocab_size"):
        load_pretrained(source, model=model)


def test_the_command_merges(source, tmp_path):
    model = peft.get_peft_model(make_source(source), lora(init_lora_weights=False))
    stagewise.save(tmp_path / "step", model=model)
    for out, status in (("out", 0), ("out.pt", 2)):
        result = CliRunner().invoke(app, ["export", str(tmp_path / "step"), str(tmp_path / out), "--merge"])
        assert result.exit_code == status
    assert_identical(loaded(tmp_path / "out").state_dict(), model.merge_and_unload().state_dict())
