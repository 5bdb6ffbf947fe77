"""Split every causal language model of transformers in three, and compare it with the unsplit model.

Each is built tiny, twice: whole on the CPU, and on the meta device, from where it is split, materialized and given the
whole one's weights. Logits and gradients are compared in training mode, with and without padding.

    python scripts/sweep_transformers.py [MODEL_TYPE ...] [--results FILE] [--seconds N]

It exits 1 if a model is wrong or fails, or is refused without being listed in REFUSED.
"""

import argparse
import json
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stagewise import StagewiseError, TiedWeights, materialize, plan_stages, split_model

STAGES, LAYERS, VOCABULARY, MOST_PARAMETERS = 3, 6, 128, 60_000_000
REFUSED = {"blt", "hrm_text", "reformer", "xlm"}

# A config takes those of these settings that it has.
SIZES: dict[Any, str] = {
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_blocks",
    VOCABULARY: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
    64: "hidden_size n_embd d_model emb_dim dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "hidden_size_global input_embedding_size output_embedding_size",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner n_inner ffn_hidden_size dim_ff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size dense_intermediate_size",
    16: "head_dim global_head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank "
    "index_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads linear_num_key_heads "
    "linear_num_value_heads index_n_heads index_topk sliding_window num_experts num_local_experts n_routed_experts "
    "moe_num_experts",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}

# What those leave inconsistent, or without the feature that makes the model hard to split.
SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 3}
SHARED_INDEXER = {"indexer_types": ["full", "shared", "shared", "full", "shared", "shared"]}
PARTICULAR: dict[str, dict[str, Any]] = {
    "gemma3n_text": SHARED_KEYS,
    "gemma4_text": SHARED_KEYS,
    "gemma4_unified_text": SHARED_KEYS,
    "glm_moe_dsa": SHARED_INDEXER,
    "hy_v4": SHARED_INDEXER,
    **{name: {"head_dim": 8} for name in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 4, "num_experts_per_tok": 2},
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16, "shared_experts_intermediate_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]], "window_size": 4},
    "kimi_linear": {"num_experts_per_tok": 2, "linear_head_dim": 16, "linear_num_heads": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "rwkv": {"attention_hidden_size": 64},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3},
    "zaya": {"num_experts_per_tok": 1},
}


class Result(NamedTuple):
    model: str
    outcome: str
    """equal; refused; wrong; failed, with an error that is no refusal; or unbuilt, if it does not run unsplit."""
    cause: str = ""


def small_settings(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and value is not None:
            inner = getattr(config, name)
            settings[name] = {"model_type": inner.model_type, **small_settings(inner)}
        elif name in SMALL and not isinstance(value, list):
            settings[name] = SMALL[name]
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            settings[name] = 0.0
    return settings | PARTICULAR.get(config.model_type, {})


def build(model_type: str, device: str) -> nn.Module:
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**small_settings(kind()))
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


def batches() -> list[tuple[torch.Tensor, dict[str, Any]]]:
    """Of other shapes than the split's own trial input."""
    generator = torch.Generator().manual_seed(0)
    plain, padded = (torch.randint(3, 100, shape, generator=generator) for shape in ((3, 9), (4, 7)))
    return [(plain, {}), (padded, {"attention_mask": (torch.arange(7) < torch.tensor([[7], [5], [4], [6]])).long()})]


def run_whole(model: nn.Module) -> dict[str, Any]:
    found = {}
    for number, (tokens, keywords) in enumerate(batches()):
        torch.manual_seed(number)
        found[f"logits {number}"] = logits = model(tokens, use_cache=False, **keywords).logits
        logits.square().mean().backward()
    return found | gradients([model])


def run_stages(parts: list[nn.Module], ties: TiedWeights) -> dict[str, Any]:
    """As a schedule does: each stage gets new leaves, and their gradients are handed back."""
    found = {}
    for number, (tokens, keywords) in enumerate(batches()):
        torch.manual_seed(number)
        inputs, crossings = (tokens,), []
        for part in parts[:-1]:
            sent = part(*inputs, **keywords)
            sent = sent if isinstance(sent, tuple) else (sent,)
            inputs = tuple(tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in sent)
            crossings.append(list(zip(sent, inputs, strict=True)))
        found[f"logits {number}"] = logits = parts[-1](*inputs, **keywords)
        logits.square().mean().backward()
        for crossing in reversed(crossings):
            used = [(old, new.grad) for old, new in crossing if new.grad is not None]
            torch.autograd.backward([old for old, _ in used], [gradient for _, gradient in used])
    ties.sum_gradients()
    return found | gradients(parts)


def gradients(parts: list[nn.Module]) -> dict[str, torch.Tensor]:
    named = [pair for part in parts for pair in part.named_parameters(remove_duplicate=False)]
    return {name: torch.zeros_like(weight) if weight.grad is None else weight.grad for name, weight in named}


def check(model_type: str) -> Result:
    try:
        model = build(model_type, "meta")
        if (count := sum(weight.numel() for weight in model.parameters())) > MOST_PARAMETERS:
            return Result(model_type, "unbuilt", f"{count:,} parameters at the least")
        whole = build(model_type, "cpu")
        for weight in whole.parameters():  # A gate that starts at zero would hide what lies behind it.
            weight.detach().add_(torch.randn_like(weight), alpha=0.02)
        weights = {name: value.clone() for name, value in whole.state_dict().items()}
        expected = run_whole(whole)
        if not all(tensor.isfinite().all() for tensor in expected.values()):
            return Result(model_type, "unbuilt", "the unsplit model gives NaN")
    except Exception as error:
        return Result(model_type, "unbuilt", summary(error))
    try:
        layout = plan_stages(model, STAGES)
        parts = [part for rank in range(STAGES) for part in split_model(model, layout, rank)]
        materialize(parts, "cpu")
        for part in parts:
            part.load_state_dict({name: weights[name] for name in part.state_dict()})
        actual = run_stages(parts, TiedWeights(parts, layout))
    except Exception as error:
        return Result(model_type, "refused" if isinstance(error, StagewiseError) else "failed", summary(error))
    for name, tensor in expected.items():
        if name not in actual or actual[name].shape != tensor.shape:
            return Result(model_type, "wrong", f"{name} is missing or has another shape")
        # Gradients that reach a tensor on several paths are summed in another order.
        if not (actual[name] - tensor).abs().max() <= 1e-5 * tensor.abs().max() + 1e-9:
            return Result(model_type, "wrong", f"{name} differs by {(actual[name] - tensor).abs().max():.1e}")
    return Result(model_type, "equal")


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).partition('Move the boundary')[0].split())[:300]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL_TYPE", help="such as llama; by default all")
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to; the models in it are skipped")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no model after this long")
    options = parser.parse_args()
    if unknown := sorted(set(options.models) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
        parser.error(f"transformers {transformers.__version__} has no causal language model {unknown[0]!r}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)

    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    known = {result.model: result for result in (Result(**json.loads(line)) for line in lines)}
    wanted, deadline = options.models or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), time.monotonic() + options.seconds
    for name in wanted:
        if name not in known and time.monotonic() < deadline:
            known[name] = check(name)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(known[name]._asdict()), file=file)
        if name in known:
            print(f"{name:28} {known[name].outcome:8} {known[name].cause}", flush=True)

    results = [known[name] for name in wanted if name in known]
    counts = Counter(result.outcome for result in results) + Counter({"not yet run": len(wanted) - len(results)})
    print(f"\ntransformers {transformers.__version__}:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    refused = {result.model for result in results if result.outcome == "refused"}
    return int(bool(counts["wrong"] or counts["failed"] or refused - REFUSED))


if __name__ == "__main__":
    sys.exit(main())
