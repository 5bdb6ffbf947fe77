"""Small pretrained models made by transformers itself, and the steps that a user takes with them."""

import copy

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import stagewise
from stagewise.huggingface import build_on_meta

TOKENS = torch.arange(24).reshape(2, 12)
SIZES = {"vocab_size": 61, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 22, "num_key_value_heads": 2, "initializer_range": 0.3}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
FAMILIES = {
    "llama": LLAMA | {"tie_word_embeddings": True},
    "qwen2": LLAMA,
    "gemma2": LLAMA | {"head_dim": 8},
    "gpt2": SIZES | {"bos_token_id": 0, "eos_token_id": 0},
    "gpt_neox": SIZES | {"intermediate_size": 22},
    "mixtral": LLAMA | {"num_local_experts": 3, "intermediate_size": 24},
    "qwen3_moe": LLAMA | EXPERTS,
}


def make_source(folder, family="llama", **settings):
    """Saves a model with a tokenizer and a generation config of its own, and returns it as transformers loads it."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **FAMILIES.get(family, {}) | settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.update(do_sample=True, temperature=0.6)
    model.save_pretrained(folder, max_shard_size="10KB")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "stage": 1, "</s>": 2}, "<unk>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    return loaded(folder)


def loaded(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def on_meta(source, lora=None, **options):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), **options)
        return (peft.get_peft_model(model, copy.deepcopy(lora)) if lora else model).eval()


def empty_stages(source, pp_degree, ranks, lora=None, **options):
    model = on_meta(source, lora, **options)
    layout = stagewise.plan_stages(model, pp_degree)
    parts = [part for rank in ranks for part in stagewise.split_model(model, layout, rank)]
    stagewise.materialize(parts, "cpu")
    return parts, layout


def built(source, pp_degree=1, ranks=None, forward="own", **options):
    """The steps of Pipeline.from_pretrained, by default with every stage in this process."""
    model = build_on_meta(source, **options).eval()
    layout = stagewise.plan_stages(model, pp_degree)
    parts = []
    for rank in range(pp_degree) if ranks is None else ranks:
        parts += stagewise.split_model(model, layout, rank, forward=forward)
    stagewise.materialize(parts, "cpu")
    stagewise.load_pretrained(source, model=parts, layout=layout)
    return parts, layout


def state_of(parts):
    return {name: tensor for part in parts for name, tensor in part.state_dict().items()}


def stored_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def bytes_moved():
    """What this process has read and written through system calls on files."""
    with open("/proc/self/io") as file:
        counters = dict(line.split(": ") for line in file)
    return torch.tensor([int(counters["rchar"]), int(counters["wchar"])])
