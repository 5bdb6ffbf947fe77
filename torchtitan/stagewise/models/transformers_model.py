"""Any causal language model of transformers, as its own class and under its own names."""

import inspect
import json
import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torchtitan.config import JobConfig as UpstreamConfig
from torchtitan.protocols.model import BaseModelArgs

from stagewise import ConfigError
from torchtitan.stagewise.config import JobConfig

logger = logging.getLogger("stagewise")

_UNSUPPORTED_DEGREES = ("tensor_parallel_degree", "context_parallel_degree", "expert_parallel_degree")


@dataclass
class TransformersArgs(BaseModelArgs):
    config: dict[str, Any] = field(default_factory=dict)
    """The model's ``config.json``, with transformers' defaults filled in."""
    vocab_size: int = 0
    _folder: str = ""

    @classmethod
    def from_folder(cls, folder: str) -> "TransformersArgs":
        config = _read_config(folder)
        values = json.loads(config.to_json_string(use_diff=False))
        return cls(config=values, vocab_size=config.get_text_config(decoder=True).vocab_size, _folder=folder)

    def update_from_config(self, job_config: UpstreamConfig, **kwargs: Any) -> None:
        """The job changes nothing in the model's config."""

    def get_nparams_and_flops(self, model: Any, seq_len: int) -> tuple[int, int]:
        """Counted as upstream does: 6 for each weight that a token is multiplied by, and attention."""
        text = model.config.get_text_config(decoder=True)
        experts = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None)
        chosen = getattr(text, "num_experts_per_tok", None)
        active_share = chosen / experts if isinstance(experts, int) and isinstance(chosen, int) else 1
        active = -model.get_input_embeddings().weight.numel()
        for name, parameter in model.named_parameters(remove_duplicate=False):
            active += parameter.numel() * (active_share if ".experts." in name else 1)
        attention = len(decoder_layers(model)) * getattr(text, "hidden_size", 0) * seq_len
        return sum(parameter.numel() for parameter in model.parameters()), int(6 * active + 12 * attention)


def build_causal_lm(args: TransformersArgs) -> nn.Module:
    """The model, on the default device and in the default dtype, whichever dtype its files have."""
    from transformers import AutoModelForCausalLM

    config = _read_config(args._folder)
    return AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype(), trust_remote_code=False)


def is_transformers_model(model: nn.Module) -> bool:
    """Told without importing transformers, which takes seconds."""
    return hasattr(type(model), "save_pretrained")


def has_balancing_loss(model: Any) -> bool:
    """Whether the config of a mixture of experts asks for one."""
    return bool(getattr(model.config.get_text_config(decoder=True), "output_router_logits", False))


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks that transformers itself recomputes and keeps on one device, of a whole model or a stage."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    declared = getattr(model, "_no_split_modules", None) or ()
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_block = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in declared
        in_stack = name.rpartition(".")[2].isdigit()
        if is_block and in_stack and not any(name.startswith(f"{outer}.") for outer in layers):
            layers[name] = module
    return layers


def check_transformers_job(model: Any, args: TransformersArgs, config: JobConfig) -> None:
    """Raise ``ConfigError`` for what a model of transformers cannot do here."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    name = type(model).__name__
    for key in _UNSUPPORTED_DEGREES:
        if getattr(config.parallelism, key) > 1:
            raise ConfigError(
                f"parallelism.{key} above 1 needs one of torchtitan's own models, and {name} is transformers'. "
                "Set it to 1, and spread the model with pipeline_parallel_degree and data_parallel_shard_degree."
            )
    if config.model.converters:
        raise ConfigError(f"model.converters are made for torchtitan's own models, not for {name}. Leave them out.")
    if config.model.dropout:
        raise ConfigError(f"model.dropout does not apply to {name}. Set the dropout in its config.json instead.")
    if config.activation_checkpoint.mode != "none" and not decoder_layers(model):
        raise ConfigError(f"{name} declares no layers that can be recomputed. Add --activation_checkpoint.mode none.")
    if type(model.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(model.config, "is_decoder", True):
        raise ConfigError(
            f'{name} would see the tokens that it is to predict. Set "is_decoder": true in its config.json.'
        )
    text = model.config.get_text_config(decoder=True)
    longest = getattr(text, "max_position_embeddings", None) or -1
    if 0 < longest < config.training.seq_len:
        problem = f"training.seq_len = {config.training.seq_len} is above the {longest} positions of {name}."
        if not getattr(text, "rope_parameters", None):
            raise ConfigError(f"{problem} Lower it.")
        logger.warning("%s", problem)
    if has_balancing_loss(model) and "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        raise ConfigError(
            f"{name} asks for a balancing loss, and computes it together with a cross-entropy of its own. To train "
            'without it, set "output_router_logits": false in its config.json.'
        )


def _read_config(folder: str) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The configs' validators raise classes of their own.
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"transformers cannot read the config.json in {folder}: {cause} "
            "Give model.hf_assets_path a model whose code is part of the installed transformers."
        ) from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError(
            f"{folder} holds a {config.model_type} model, which is no causal language model. "
            "Give model.hf_assets_path one that AutoModelForCausalLM builds."
        )
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"{folder} holds a quantized model, which cannot be trained. Give its unquantized original.")
    return config
