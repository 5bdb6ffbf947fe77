"""A ``config.json`` as torchtitan's model arguments, and back. What we would compute differently is refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.protocols.model import BaseModelArgs

from stagewise.checkpoint import PathLike
from stagewise.errors import ConfigError
from stagewise.huggingface import ModelConfig
from stagewise.names import printable
from torchtitan.stagewise.models.hf_repository import config_of
from torchtitan.stagewise.models.llama import LlamaArgs

# For each model type, what transformers assumes for these keys where the file is silent.
_DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"max_position_embeddings": 32768, "num_key_value_heads": 4},
}
_DEEPEST_MODEL = 10_000


def model_from_hf(name_or_folder: PathLike) -> tuple[str, BaseModelArgs]:
    """The name and the arguments of the torchtitan model that computes what a Hugging Face model does."""
    return model_from_config(config_of(name_or_folder))


def model_from_config(config: ModelConfig) -> tuple[str, BaseModelArgs]:
    family = config.text("model_type")
    if family not in _DEFAULTS:
        raise ConfigError(
            f"{config.where} describes a {printable(family)[:40]} model. The types that can be converted are "
            f"{', '.join(_DEFAULTS)}."
        )
    config = ModelConfig(config.where, _DEFAULTS[family] | config.values)
    _check_features(config, family)
    sizes = _sizes(config)
    head = config.count("head_dim", max(1, sizes["dim"] // sizes["n_heads"]))
    is_llama, rope = family in ("llama", "mistral"), _rope(config)
    if is_llama and head * sizes["n_heads"] != sizes["dim"]:
        raise _cannot(config, f"heads of size {head}, not hidden_size / num_attention_heads")
    rope_type, scaling = rope.text("rope_type", rope.text("type", "default")), RoPEScalingArgs(scaling_factor=1.0)
    if is_llama and rope_type == "llama3":
        factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        scaling = RoPEScalingArgs(factor, low, high, rope.count("original_max_position_embeddings"))
    elif rope_type != "default":
        raise _cannot(config, f"{rope_type} RoPE scaling")
    if is_llama:
        return "llama3", LlamaArgs(rope_scaling_args=scaling, **sizes)
    return "qwen3", Qwen3ModelArgs(head_dim=head, **sizes, **(_experts(config) if family == "qwen3_moe" else {}))


def is_convertible(args: BaseModelArgs) -> bool:
    """Whether a ``config.json`` can describe a model of this family."""
    return isinstance(args, TransformerModelArgs | Qwen3ModelArgs)


def hf_config(args: BaseModelArgs, shapes: Mapping[str, tuple[int, ...] | None]) -> dict[str, Any] | None:
    """The settings under which transformers computes what ``args`` do; ``None`` for a model that it has no twin of."""
    if not isinstance(args, LlamaArgs | Qwen3ModelArgs):
        return None
    feed_forward = shapes.get("layers.0.feed_forward.w1.weight")
    config = {
        "vocab_size": args.vocab_size,
        "hidden_size": args.dim,
        "intermediate_size": feed_forward[0] if feed_forward else args.hidden_dim,
        "num_hidden_layers": args.n_layers,
        "num_attention_heads": args.n_heads,
        "num_key_value_heads": args.n_kv_heads or args.n_heads,
        "head_dim": getattr(args, "head_dim", args.dim // args.n_heads),
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": args.norm_eps,
        "max_position_embeddings": args.max_seq_len,
        "tie_word_embeddings": args.enable_weight_tying,
        # The spelling of transformers 4, which version 5 and the inference servers read too.
        "rope_theta": float(args.rope_theta),
        "rope_scaling": None,
    }
    if isinstance(args, LlamaArgs):
        return _named("Llama", "llama") | config | {"rope_scaling": _hf_rope_scaling(args.rope_scaling_args)}
    moe = args.moe_args
    if not args.qk_norm:
        return None
    if not args.moe_enabled:
        return _named("Qwen3", "qwen3") | config
    if (moe.score_func, moe.route_scale, moe.num_shared_experts, moe.score_before_experts) != ("softmax", 1, 0, False):
        return None
    experts = {"num_experts": moe.num_experts, "num_experts_per_tok": moe.top_k, "norm_topk_prob": moe.route_norm}
    return _named("Qwen3Moe", "qwen3_moe") | config | experts | {"moe_intermediate_size": args.moe_inter_dim}


def same_architecture(one: ModelConfig, other: ModelConfig) -> bool:
    """Whether two configs differ in nothing that the weights or the logits depend on."""
    try:
        models = [model_from_config(config)[1] for config in (one, other)]
    except ConfigError:
        return False
    first, second = (dataclasses.asdict(args) | {"max_seq_len": 0, "eos_id": 0} for args in models)
    return first == second


def _named(architecture: str, family: str) -> dict[str, Any]:
    return {"architectures": [f"{architecture}ForCausalLM"], "model_type": family}


def _sizes(config: ModelConfig) -> dict[str, Any]:
    heads = config.count("num_attention_heads")
    if heads % config.count("num_key_value_heads", heads):
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if config.count("num_hidden_layers") > _DEEPEST_MODEL:
        raise config.invalid("num_hidden_layers", f"at most {_DEEPEST_MODEL:,}")
    eos = config.values.get("eos_token_id")
    eos = eos[0] if isinstance(eos, list) and eos else eos
    longest = config.count("max_position_embeddings")
    return {
        "dim": config.count("hidden_size"),
        "n_layers": config.count("num_hidden_layers"),
        "n_heads": heads,
        "n_kv_heads": config.count("num_key_value_heads", heads),
        "vocab_size": config.count("vocab_size"),
        "hidden_dim": config.count("intermediate_size"),
        "norm_eps": config.number("rms_norm_eps", 1e-6),
        "rope_theta": _rope(config).number("rope_theta", config.number("rope_theta", 10000.0)),
        "max_seq_len": longest,
        "enable_weight_tying": config.switch("tie_word_embeddings"),
        "eos_id": int(eos) if isinstance(eos, int | float) and eos % 1 == 0 else 0,
    }


def _check_features(config: ModelConfig, family: str) -> None:
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"):
        if config.switch(key):
            raise _cannot(config, f'"{key}": true')
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise _cannot(config, f"the activation {config.text('hidden_act')!r} in place of 'silu'")
    if family == "mistral" and config.count("sliding_window", 2**30) < config.count("max_position_embeddings"):
        raise _cannot(config, "sliding-window attention")
    if _rope(config).number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0)) != 1:
        raise _cannot(config, "RoPE on a part of each head")
    if (method := config.section("quantization_config").text("quant_method", "fp8")) != "fp8":
        raise _cannot(config, f"{method} quantization")


def _rope(config: ModelConfig) -> ModelConfig:
    return config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters")


def _hf_rope_scaling(scaling: RoPEScalingArgs) -> dict[str, Any] | None:
    if scaling.scaling_factor == 1:
        return None
    return {
        "rope_type": "llama3",
        "factor": float(scaling.scaling_factor),
        "low_freq_factor": float(scaling.low_freq_factor),
        "high_freq_factor": float(scaling.high_freq_factor),
        "original_max_position_embeddings": scaling.original_max_position_embeddings,
    }


def _experts(config: ModelConfig) -> dict[str, Any]:
    if config.values.get("mlp_only_layers") or config.count("decoder_sparse_step", 1) != 1:
        raise _cannot(config, "dense layers between those with experts")
    if config.values.get("output_router_logits") and config.values.get("router_aux_loss_coef", 1):
        raise _cannot(config, "a balancing loss (output_router_logits)")
    moe_args = MoEArgs(
        num_experts=config.count("num_local_experts" if config.has("num_local_experts") else "num_experts"),
        num_shared_experts=0,
        top_k=config.count("num_experts_per_tok"),
        score_func="softmax",
        route_norm=config.switch("norm_topk_prob"),
        score_before_experts=False,
        load_balance_coeff=None,  # Its routing bias has no place in Hugging Face's model.
    )
    return {"moe_enabled": True, "moe_inter_dim": config.count("moe_intermediate_size"), "moe_args": moe_args}


def _cannot(config: ModelConfig, feature: str) -> ConfigError:
    return ConfigError(
        f"{config.where} asks for {printable(feature)[:80]}, which torchtitan's model does not compute. "
        "Its outputs would be wrong, so choose a model without that."
    )
