"""Tiny models of transformers in folders, with a tokenizer of 257 tokens, so that a job needs no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
SETTINGS = {
    "llama": LLAMA_LIKE,
    "gemma2": LLAMA_LIKE | {"sliding_window": 8, "query_pre_attn_scalar": 8},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 4},
    "gpt2": {"n_positions": 64},
    "bert": {"intermediate_size": 48},
}


def save_tiny(folder, model_type, **changes):
    """Write the model to `folder`, and return it."""
    torch.manual_seed(0)
    tokens = {"bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | tokens | SETTINGS[model_type] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    return model


def save_byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


def job_flags(folder):
    return f"--model.name transformers --model.flavor pretrained --model.hf_assets_path {folder}"
