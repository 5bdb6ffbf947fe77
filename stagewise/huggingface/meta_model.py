"""The whole model on the meta device: what a rank that holds one stage asks about names, ties and configs."""

import copy
import inspect
import json
import tempfile
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import custom_object_save

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.save.transformers_record import (
    GENERATION_FILE,
    architecture_of,
    own_generation_config,
    transformers_model,
)
from stagewise.errors import ConfigError
from stagewise.huggingface.model_config import CONFIG_FILE, readable_by_transformers_4
from stagewise.names import printable, summarize_names
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.planning import plan_stages


class MetaModel:
    """A transformers model as ``from_pretrained`` would build it, with the peft adapters that it has, if any."""

    def __init__(
        self,
        architecture: Any,
        config: Any,
        generation_config: Any = None,
        adapters: Mapping[str, Any] | None = None,
        active_adapters: Sequence[str] = (),
    ) -> None:
        self._architecture, self._config, self._generation_config = architecture, config, generation_config
        self.adapters, self.active_adapters = dict(adapters or {}), list(active_adapters)
        self.base = self._build()
        self.shapes = shapes_of(self.base)

    @classmethod
    def of_parts(cls, parts: Sequence[nn.Module]) -> Self:
        model, peft_model = transformers_model(parts[0]) if parts else (None, None)
        if model is None:
            found = f"a {type(parts[0]).__name__}" if parts else "an empty list"
            raise ConfigError(
                f"model must be a model of transformers or peft, or the parts of one, not {found}. "
                "For any other module, use save() and load()."
            )
        adapters = (peft_model.peft_config, peft_model.active_adapters) if peft_model else ()
        return cls(architecture_of(model), model.config, own_generation_config(model), *adapters)

    @classmethod
    def from_record(cls, record: Mapping[str, Any], where: str) -> Self:
        """The model that a checkpoint records. Only transformers' own code is run."""
        try:
            config = _config_from(record["config"])
            architecture = getattr(transformers, record.get("architecture") or "", None)
            if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
                architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            generation = record.get("generation_config")
            generation = transformers.GenerationConfig.from_dict(generation) if generation else None
            adapters = {name: _adapter_config(values) for name, values in record.get("adapters", {}).items()}
        except Exception as error:  # Validation raises errors of several libraries.
            reason = printable(str(error).strip().partition("\n")[0])[:200]
            raise ConfigError(
                f"transformers {transformers.__version__} cannot build the model of {where} ({reason}). Pass --config "
                f"with its {CONFIG_FILE}, or load the checkpoint into the model and call save_pretrained()."
            ) from error
        return cls(architecture, config, generation, adapters, record.get("active_adapters", ()))

    @cached_property
    def with_adapters(self) -> Any:
        """The ``PeftModel``, around a base model of its own."""
        import peft

        base, model = self._build(), None
        with torch.device("meta"):
            for name, config in copy.deepcopy(self.adapters).items():
                config.init_lora_weights, config.base_model_name_or_path = True, None  # Others read the base weights.
                if model is None:
                    model = peft.get_peft_model(base, config, name)
                else:
                    model.add_adapter(name, config)
        return model

    @cached_property
    def ties(self) -> list[tuple[str, ...]]:
        """The names that ``from_pretrained`` makes one tensor. Files hold it under the first."""
        groups: dict[int, list[str]] = {}
        for name, value in self.base.state_dict(keep_vars=True).items():
            groups.setdefault(id(value), []).append(name)
        copies = self.base.all_tied_weights_keys
        return [tuple(sorted(names, key=copies.__contains__)) for names in groups.values() if len(names) > 1]

    @cached_property
    def adapter_layout(self) -> Layout:
        """The peft model on one stage, for its ties."""
        return plan_stages(self.with_adapters, 1, modules=[list(dict(self.with_adapters.named_children()))])

    def untied(self, ties: Sequence[tuple[str, ...]]) -> "MetaModel":
        """The base model with ``tie_word_embeddings`` off, if that undoes ``ties`` and changes nothing else."""
        config = copy.deepcopy(self._config)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        model = MetaModel(self._architecture, type(config).from_dict(config.to_dict()), self._generation_config)
        # Some of T5's family scale the last hidden state only when it is on.
        forwards = {inspect.unwrap(type(module).forward) for module in model.base.modules()}
        is_read = any("tie_word_embeddings" in forward.__code__.co_names for forward in forwards)
        if is_read or model.shapes != self.shapes or any(set(one) & set(two) for one in ties for two in model.ties):
            raise ConfigError(
                f"{self._architecture.__name__} always ties {summarize_names(ties[0])}, and the adapter changes them "
                "differently, so it cannot be merged. Export the adapter alone, or train with ensure_weight_tying=True."
            )
        return model

    def config_files(self, dtype: torch.dtype, assets: Mapping[str, bytes]) -> dict[str, bytes]:
        """The files that stand beside the weights: the configs, and any code that the model came with."""
        config = copy.deepcopy(self._config)
        config.architectures = [self._architecture.__name__]
        for each in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            if each is not None:
                each.dtype = dtype
        with tempfile.TemporaryDirectory() as folder:
            if self.base.is_remote_code():
                custom_object_save(self.base, folder, config=config)
            config.save_pretrained(folder)
            files = {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}
        values = json.loads(files[CONFIG_FILE])
        if not self.base.is_custom_code():
            values = _for_both_versions(values)
        files[CONFIG_FILE] = (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()
        if self._generation_config is None and GENERATION_FILE in assets:
            files[GENERATION_FILE] = assets[GENERATION_FILE]
        elif self.base.can_generate():
            generation = self._generation_config or self.base.generation_config
            files[GENERATION_FILE] = generation.to_json_string(keys_to_pop=["compile_config"]).encode()
        return files

    def _build(self) -> Any:
        config = copy.deepcopy(self._config)
        config._attn_implementation = "eager"  # Any other may need a GPU or a download, and none changes a name.
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return self._architecture(config)


def keeps_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether ``from_pretrained(dtype=dtype)`` would leave this tensor in float32, as some routers need."""
    return any(fnmatchcase(name, f"*{pattern}*") for pattern in model._get_dtype_plan(dtype))


def shapes_of(model: nn.Module) -> dict[str, Shape]:
    return {name: tuple(value.shape) for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}


def _config_from(values: Mapping[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(json.dumps(values))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def _adapter_config(values: Mapping[str, Any]) -> Any:
    import peft

    return peft.PeftConfig.from_peft_type(**values)


def _for_both_versions(values: dict[str, Any]) -> dict[str, Any]:
    """Version 5 reads the older keys too, and prefers them, so they are added only if it reads the same RoPE."""
    both = readable_by_transformers_4(values)
    if both.keys() - values.keys() <= {"torch_dtype"} and "text_config" not in values:
        return both
    try:
        ropes = [getattr(_config_from(each).get_text_config(), "rope_parameters", None) for each in (values, both)]
    except Exception:
        return values
    return both if _without_aliases(ropes[0]) == _without_aliases(ropes[1]) else values


def _without_aliases(rope: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (rope or {}).items() if key != "type"}
