"""peft models: which tensors are the base model's, an adapter's initial values, and its files."""

import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from stagewise.errors import ConfigError
from stagewise.huggingface.meta_model import MetaModel
from stagewise.huggingface.model_config import ADAPTER_CONFIG_FILE

_PREFIXES = re.compile(r"^base_model\.(model\.(?=.))?")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")


def is_lora(config: Any) -> bool:
    """DoRA is a setting of LoRA, and trainable tokens may be one."""
    return config.peft_type in ("LORA", "TRAINABLE_TOKENS")


def base_name(model: MetaModel, name: str) -> str | None:
    """The name that a tensor has in the model without its adapters; ``None`` for one that an adapter adds."""
    if not model.adapters:
        return name
    plain = _WRAPPERS.sub("", name)
    candidates = (_PREFIXES.sub("", plain), plain.removeprefix("base_model."))
    return next((candidate for candidate in candidates if candidate in model.shapes), None)


def adapter_keys(model: MetaModel) -> dict[str, str]:
    """For each key of the active adapter's file, the tensor's name in the model. peft decides both."""
    import peft

    state = {name: torch.empty(value.shape, device="meta") for name, value in model.with_adapters.state_dict().items()}
    name_of = {id(tensor): name for name, tensor in state.items()}
    stored = peft.get_peft_model_state_dict(
        model.with_adapters, state, _active_adapter(model), save_embedding_layers=False
    )
    if not all(id(tensor) in name_of for tensor in stored.values()):
        raise ConfigError(
            "peft computes this kind of adapter's file from the whole model. Load a checkpoint into an unsplit model "
            "and call its own save_pretrained()."
        )
    return {key: name_of[id(tensor)] for key, tensor in stored.items()}


def adapter_config_file(model: MetaModel, source: str) -> dict[str, bytes]:
    """``adapter_config.json``, as ``PeftModel.save_pretrained`` writes it."""
    config = copy.deepcopy(model.adapters[_active_adapter(model)])
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or source or None
    architecture = type(model.base)
    base_class = {"base_model_class": architecture.__name__, "parent_library": architecture.__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else base_class)
        return {ADAPTER_CONFIG_FILE: Path(folder, ADAPTER_CONFIG_FILE).read_bytes()}


def _active_adapter(model: MetaModel) -> str:
    if len(model.active_adapters) != 1:
        raise ConfigError(
            f"a folder holds one adapter, and {len(model.active_adapters)} are active. Choose one with set_adapter()."
        )
    return model.active_adapters[0]
