"""What a model from build_on_meta gets that its source lacks. The judges are transformers and peft."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification

from stagewise import ConfigError, IncompleteCheckpointError
from stagewise.huggingface import build_on_meta
from tests.integration.huggingface.models import (
    SIZES,
    TOKENS,
    assert_identical,
    built,
    make_source,
    state_of,
    stored_tensors,
)

CLASSIFIER = {"model_class": AutoModelForSequenceClassification, "num_labels": 3}


def masked_lm(source, family):
    sizes = {"intermediate_size": 22} if family == "bert" else {"hidden_dim": 22}
    config = transformers.AutoConfig.for_model(family, **SIZES, **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(source)


def drop(source, text):
    tensors = {key: value for key, value in stored_tensors(source).items() if text not in key}
    save_file(tensors, source / "model.safetensors")


@pytest.mark.parametrize("family", ["qwen2", "bert", "distilbert"])
@pytest.mark.parametrize("pp_degree", [1, 2])
def test_a_new_head_is_the_one_that_transformers_makes_from_the_same_seed(source, caplog, family, pp_degree):
    (make_source if family == "qwen2" else masked_lm)(source, family)
    torch.manual_seed(7)
    expected = AutoModelForSequenceClassification.from_pretrained(source, num_labels=3)
    parts, _ = built(source, pp_degree, **CLASSIFIER)
    assert_identical(state_of(parts), expected.state_dict())
    assert "initialized with the seed 7" in caplog.text


@pytest.mark.parametrize(
    ("lost", "options"), [("model.norm", CLASSIFIER), ("lm_head", {}), ("model.norm", {"model_class": AutoModel})]
)
def test_a_tensor_that_the_source_has_lost_is_no_new_head(source, lost, options):
    make_source(source, "qwen2")
    drop(source, lost)
    with pytest.raises(IncompleteCheckpointError, match=f"lacks .*{lost.split('.')[-1]}"):
        built(source, **options)


def test_a_trained_head_is_replaced_only_on_request(source):
    config = make_source(source.with_name("lm"), "qwen2").config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(source)
    with pytest.raises(IncompleteCheckpointError, match="ignore_mismatched_sizes"):
        built(source, **CLASSIFIER)
    torch.manual_seed(1)
    expected = AutoModelForSequenceClassification.from_pretrained(source, num_labels=3, ignore_mismatched_sizes=True)
    assert_identical(state_of(built(source, ignore_mismatched_sizes=True, **CLASSIFIER)[0]), expected.state_dict())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"num_label": 3}, "Did you mean 'num_labels'"),
        ({"revision": "v2"}, "revision is neither"),
        ({"vocab_size": 0}, "positive"),
        ({"dtype": "auto"}, "floating-point"),
        ({"model_class": transformers.BertModel}, "of type llama"),
        ({"model_class": transformers.AutoModelForSeq2SeqLM}, "model_class of your task"),
        ({"peft_config": {"r": 4}}, "LoraConfig"),
        ({"peft_config": peft.LoraConfig(target_modules=["query"])}, "query"),
        ({"peft_config": peft.IA3Config()}, "IA3Config"),
    ],
)
def test_what_cannot_be_built_is_refused(source, options, named):
    make_source(source)
    with pytest.raises(ConfigError, match=named):
        build_on_meta(source, **options)


def test_config_values_and_a_concrete_class_are_taken(source):
    make_source(source)
    values = {"attn_implementation": "eager", "attention_dropout": 0.5}
    model = build_on_meta(source, model_class=transformers.LlamaForTokenClassification, **values)
    assert (model.config._attn_implementation, model.config.attention_dropout) == ("eager", 0.5)
    assert type(model) is transformers.LlamaForTokenClassification and model.score.weight.is_meta


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_added_tokens_have_the_distribution_that_transformers_gives_them(source, family):
    expected = make_source(source, family)
    expected.resize_token_embeddings(4061)
    ours = state_of(built(source, 2, vocab_size=4061)[0])
    assert_identical(ours, state_of(built(source, 1, vocab_size=4061)[0]))
    assert torch.equal(ours["lm_head.weight"], ours["model.embed_tokens.weight"]) == (family == "llama")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        theirs = expected.state_dict()[name]
        assert torch.equal(ours[name][:61], theirs[:61])
        torch.testing.assert_close(ours[name][61:].mean(0), theirs[61:].mean(0), rtol=0, atol=2e-6)
        covariances = [rows[61:].double().T.cov() for rows in (ours[name], theirs)]
        assert (covariances[0] - covariances[1]).norm() < 0.15 * covariances[1].norm()


@pytest.mark.parametrize("tied", [False, True])
def test_the_bias_of_added_tokens_is_the_one_that_transformers_gives_them(source, tied):
    expected = make_source(source, "phi", **SIZES, intermediate_size=8, tie_word_embeddings=tied)
    expected.resize_token_embeddings(64)
    torch.testing.assert_close(state_of(built(source, 2, vocab_size=64)[0])["lm_head.bias"], expected.lm_head.bias)


def test_a_smaller_vocabulary_keeps_the_first_rows(source):
    expected = make_source(source, "qwen2")
    expected.resize_token_embeddings(50)
    assert_identical(state_of(built(source, 2, vocab_size=50)[0]), expected.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True}),
        ("gpt2", {"target_modules": ["c_attn"], "use_dora": True}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [5, 2]}),
        ("qwen2", {"target_modules": ["q_proj"], "trainable_token_indices": [5, 2]}),
        ("llama", {"target_modules": ["q_proj"], "init_lora_weights": "orthogonal"}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_from_the_meta_device_starts_as_pefts(source, family, settings):
    lora = peft.LoraConfig(r=4, **settings)
    expected = peft.get_peft_model(make_source(source, family), copy.deepcopy(lora))
    (whole,), _ = built(source, peft_config=lora)
    assert_identical(state_of(built(source, 2, peft_config=lora)[0]), whole.state_dict())
    torch.testing.assert_close(whole(TOKENS).logits, expected(TOKENS).logits)
    for name, theirs in (*expected.named_parameters(), *expected.named_buffers()):
        ours = dict((*whole.named_parameters(), *whole.named_buffers()))[name]
        assert ours.requires_grad == theirs.requires_grad and ours.any() == theirs.any()
        if not any(random in name for random in ("lora_A", "lora_B", "lora_embedding")):
            torch.testing.assert_close(ours, theirs)


def test_under_a_bfloat16_base_all_that_trains_is_float32_and_a_new_head_trains(source):
    masked_lm(source, "bert")
    lora = peft.LoraConfig(target_modules=["query"], trainable_token_indices=[3], use_dora=True)
    (model,), _ = built(source, peft_config=lora, dtype=torch.bfloat16, **CLASSIFIER)
    model(TOKENS, labels=torch.tensor([0, 2])).loss.backward()
    for parameter in model.parameters():
        assert parameter.dtype == (torch.float32 if parameter.grad is not None else torch.bfloat16)
    trained = " ".join(name for name, parameter in model.named_parameters() if parameter.requires_grad)
    assert "classifier" in trained and "pooler" in trained
