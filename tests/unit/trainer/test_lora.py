"""``[lora]`` and ``model.added_tokens`` on the model's side. The judges are transformers and peft."""

import shutil

import peft
import pytest
import torch
import transformers

import stagewise
from stagewise import ConfigError, LayoutError
from stagewise.names import fold_names
from stagewise.tools import export_pretrained
from tests.tiny_causal_lms import job_flags, save_tiny
from torchtitan.stagewise.config import load_config, ranks_needed
from torchtitan.stagewise.launch.preflight import check_job
from torchtitan.stagewise.models.registry import build_on_meta, model_record, resolve_model
from torchtitan.stagewise.parallel.stage_layout import layout_for, parameter_count
from torchtitan.stagewise.state.initial_load import model_difference

LORA = "--lora.rank 4"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(flags):
    return load_config(f"{job_flags('source')} --training.seq_len 32 --training.cache_folder cache {flags}".split())


def model_of(flags):
    return build_on_meta(*resolve_model(job(flags)))


def details_of(flags):
    return {"model": model_record("transformers", "pretrained", resolve_model(job(flags))[1])}


def check(flags):
    config = job(flags)
    check_job(config, ranks_needed(config), 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LORA} --lora.target_modules q_proj,v_prj", "holds 'v_prj', and no module.*Did you mean 'v_proj'"),
        (f"{LORA} --lora.target_modules proj", "holds 'proj', and no module"),
        (f"{LORA} --lora.modules_to_save head", "modules_to_save holds 'head', and no module"),
        (f"{LORA} --lora.target_modules self_attn", "peft cannot add this adapter"),
        (f"{LORA} --lora.target_modules all-linear,lm_head", 'must be either \\["all-linear"\\] or'),
        (f"{LORA} --lora.target_modules lm_head --lora.modules_to_save lm_head", "lm_head is in both"),
        (f"{LORA} --lora.target_modules layers.3.mlp.up_proj", "stage 0 .* would have nothing to train"),
        (f"{LORA} --model.name llama3", "needs a model of transformers, and llama3 pretrained is torchtitan's"),
        (f"{LORA} --model.name llama3 --model.flavor debugmodel", "needs a model of transformers"),
        (f"{LORA} --model.random_weights", "would freeze the model's weights"),
        (f"{LORA} --checkpoint.initial_load_in_hf --checkpoint.initial_load_path other", "cannot train on the weights"),
        (f"{LORA} --lora.alpha 0", "lora.alpha = 0.0 must be above 0"),
        ("--lora.alpha 8", "lora.alpha has no effect without lora.rank"),
        ("--lora.rank -1", "or 0 to train all weights"),
    ],
)
def test_an_adapter_that_would_not_be_the_one_asked_for_is_refused_before_the_launch(flags, message):
    save_tiny("source", "llama")
    with pytest.raises((ConfigError, LayoutError), match=message):
        check(flags)


@pytest.mark.parametrize(
    ("model_type", "flags", "message"),
    [
        ("gpt2", "--lora.modules_to_save wte", "only under the name embed_tokens"),
        ("gemma2", "--lora.target_modules embed_tokens --lora.modules_to_save lm_head", "not one in each"),
    ],
)
def test_a_tie_that_the_adapter_would_break_is_refused(model_type, flags, message):
    save_tiny("source", model_type)
    with pytest.raises(ConfigError, match=message):
        model_of(f"{LORA} {flags}")


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        (LORA, "--lora.rank 8 --lora.alpha 8", "lora.rank was 4 and is 8"),
        (LORA, f"{LORA} --lora.alpha 4", "lora.alpha was 8 and is 4"),
        (LORA, f"{LORA} --lora.target_modules q_proj", r'target_modules was \["all-linear"\] and is \["q_proj"\]'),
        (LORA, "", "lora.rank was 4 and is 0"),
        ("", LORA, "lora.rank was 0 and is 4"),
    ],
)
def test_a_checkpoint_with_another_adapter_is_refused_before_the_launch(saved, now, message):
    save_tiny("source", "llama")
    stagewise.save("outputs/checkpoint/step-1", model=torch.nn.Linear(1, 1), details=details_of(saved))
    for source in ("", "--job.dump_folder new --checkpoint.initial_load_path outputs/checkpoint/step-1"):
        with pytest.raises(ConfigError, match=message):
            check(f"{now} {source}")


def test_a_resume_may_change_the_dropout_and_the_order_of_the_targets_but_not_alpha():
    save_tiny("source", "llama")
    saved = details_of(f"{LORA} --lora.target_modules q_proj,v_proj")
    stagewise.save("outputs/checkpoint/step-1", model=torch.nn.Linear(1, 1), details=saved)
    now = f"{LORA} --lora.target_modules v_proj,q_proj --lora.dropout 0.1 --lora.alpha 8"
    check(now)
    assert model_difference(saved, details_of(now)) is None
    assert model_difference(saved, details_of(f"{now} --lora.alpha 2")) == "lora.alpha was 8 and is 2.0"


def test_by_default_every_linear_layer_but_the_head_gets_an_adapter():
    theirs = peft.get_peft_model(save_tiny("source", "llama"), peft.LoraConfig(r=4, target_modules="all-linear"))
    ours = model_of(LORA)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    trained, total = theirs.get_nb_trainable_parameters()
    assert parameter_count(ours) == f"{total:,} parameters, of which {trained:,} train"
    assert ours.get_base_model().model.layers[0].mlp.up_proj.scaling == {"default": 2}


@pytest.mark.parametrize(
    ("source", "compute", "frozen"),
    [("bfloat16", "bfloat16", "bfloat16"), ("bfloat16", "float32", "float32"), ("float16", "bfloat16", "float32")],
)
def test_a_frozen_base_stays_in_bfloat16_only_where_that_rounds_nothing(source, compute, frozen):
    save_tiny("source", "llama").to(getattr(torch, source)).save_pretrained("source")
    flags = f"--training.mixed_precision_param {compute}"
    adapted = model_of(f"{flags} {LORA} --lora.modules_to_save lm_head --model.added_tokens <tool>")
    dtypes = {(weight.requires_grad, weight.dtype) for weight in adapted.parameters()}
    assert dtypes == {(True, torch.float32), (False, getattr(torch, frozen))}
    assert {weight.dtype for weight in model_of(flags).parameters()} == {torch.float32}


def test_stages_begin_at_the_base_models_own_names():
    save_tiny("source", "llama")
    flags = f"{LORA} --parallelism.pipeline_parallel_split_points model.layers.3"
    last = layout_for(model_of(flags), job(flags)).stages[1]
    assert fold_names(last.modules)[0] == "base_model.model.model.layers.3"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "changes", "flags"),
    [
        ("llama", {}, ""),
        ("llama", {}, LORA),
        ("llama", {"vocab_size": 264}, LORA),
        ("llama", {}, f"{LORA} --lora.modules_to_save lm_head"),
        ("llama", {}, f"{LORA} --lora.target_modules embed_tokens,q_proj"),
        ("gemma2", {}, LORA),
        ("gemma2", {}, f"{LORA} --lora.modules_to_save lm_head"),
        ("gemma2", {}, f"{LORA} --lora.target_modules lm_head,q_proj"),
        ("gpt2", {}, LORA),
        ("mixtral", {}, LORA),
    ],
)
def test_added_tokens_are_trained_at_both_ends_and_exported(model_type, changes, flags):
    original = save_tiny("source", model_type, **{"vocab_size": 257} | changes)
    model = model_of(f"{flags} --model.added_tokens <tool>,</tool>")
    stagewise.materialize(model, "cpu")
    stagewise.load_pretrained("source", model=model)
    shutil.rmtree("source")
    tokens = torch.tensor([[5, 257, 9, 258, 257, 3]])

    def exported(name):
        stagewise.save(f"{name}-step", model=model)
        export_pretrained(f"{name}-step", name, merge=bool(flags))
        return transformers.AutoModelForCausalLM.from_pretrained(name)

    before = exported("before")
    model.eval()(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    after = exported("after")

    torch.testing.assert_close(after(tokens).logits, model(tokens).logits, rtol=0, atol=1e-5)
    assert after.config.vocab_size == max(259, original.config.vocab_size)
    assert after.config.tie_word_embeddings == original.config.tie_word_embeddings
    for end in ("get_input_embeddings", "get_output_embeddings"):
        then, now = (getattr(each, end)().weight[257:259] for each in (before, after))
        assert (then != now).any(dim=1).all()
    assert transformers.AutoTokenizer.from_pretrained("after").encode("<tool></tool>") == [257, 258]
