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
from torchtitan.tools.utils import set_default_dtype

from stagewise import ConfigError
from stagewise.huggingface import is_hub_name
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.data import build_tokenizer
from torchtitan.stagewise.models.hf_repository import fetch_small_files
from torchtitan.stagewise.models.lora import LoraSettings

logger = logging.getLogger("stagewise")

_UNSUPPORTED_DEGREES = ("tensor_parallel_degree", "context_parallel_degree", "expert_parallel_degree")


@dataclass
class TransformersArgs(BaseModelArgs):
    config: dict[str, Any] = field(default_factory=dict)
    """The model's ``config.json``, with transformers' defaults filled in."""
    vocab_size: int = 0
    """With the job's added tokens."""
    adapter: dict[str, Any] = field(default_factory=dict)
    """The keys of ``[lora]`` that a resume must keep, if the job has an adapter."""
    _source: str = ""
    _options: dict[str, Any] = field(default_factory=dict)
    """For the library's ``build_on_meta``."""
    _lora: LoraSettings | None = None

    @classmethod
    def from_folder(cls, folder: str) -> "TransformersArgs":
        config = _read_config(folder)
        values = json.loads(config.to_json_string(use_diff=False))
        return cls(config=values, vocab_size=config.get_text_config(decoder=True).vocab_size, _source=folder)

    @classmethod
    def from_job(cls, job: JobConfig) -> "TransformersArgs":
        """The model at ``model.hf_assets_path``, with the job's added tokens and its adapter."""
        source, added_ids = job.model.hf_assets_path, []
        args = cls.from_folder(str(fetch_small_files(source)))
        if is_hub_name(source):  # An exported adapter names its base, which must not be a path in the Hub's cache.
            args._source = source
        if job.model.added_tokens:
            tokenizer = build_tokenizer(job)
            added_ids = sorted(tokenizer.added_tokens()[token] for token in job.model.added_tokens)
            args.vocab_size = max(args.vocab_size, tokenizer.get_vocab_size())  # Many models have rows to spare.
            args._options |= {"vocab_size": args.vocab_size, "tokenizer": tokenizer.files[0].parent}
        if job.lora.rank:
            args._lora = LoraSettings(job.lora, added_ids)
            args.adapter = args._lora.record()
            if args.config.get("dtype") == job.training.mixed_precision_param == "bfloat16":
                args._options["dtype"] = torch.bfloat16  # Frozen weights have no small updates to add up.
        return args

    def update_from_config(self, job_config: UpstreamConfig, **kwargs: Any) -> None:
        """The job changes nothing in the model's config."""

    def get_nparams_and_flops(self, model: Any, seq_len: int) -> tuple[int, int]:
        """As upstream counts: attention, and 6 for each weight that a token is multiplied by, or 4 if it is frozen."""
        text = model.config.get_text_config(decoder=True)
        experts = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None)
        chosen = getattr(text, "num_experts_per_tok", None)
        active_share = chosen / experts if isinstance(experts, int) and isinstance(chosen, int) else 1
        embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        flops = 12.0 * len(decoder_layers(model)) * getattr(text, "hidden_size", 0) * seq_len
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if not name.startswith(f"{embedding}.") and ".original_module." not in name:
                active = parameter.numel() * (active_share if ".experts." in name else 1)
                flops += active * (6 if parameter.requires_grad else 4)
        return sum(parameter.numel() for parameter in model.parameters()), int(flops)


def build_causal_lm(args: TransformersArgs) -> nn.Module:
    """The model on the meta device, in the default dtype unless it is frozen. Every rank must call it."""
    from stagewise.huggingface import build_on_meta

    options: dict[str, Any] = {"dtype": torch.get_default_dtype()} | args._options
    with torch.device("cpu"), set_default_dtype(torch.float32):  # It sets both for the model, and for nothing else.
        model = build_on_meta(args._source, **options)
        if args._lora is None:
            return model
        return build_on_meta(args._source, peft_config=args._lora.peft_config(model), **options)


def has_adapter(model: nn.Module) -> bool:
    """Told without importing peft."""
    return hasattr(type(model), "get_base_model")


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

    model = model.get_base_model() if has_adapter(model) else model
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
