"""Which model a job trains: upstream's, Llama 2, one of transformers, or that of a custom ``TrainSpec``."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torchtitan.models import _supported_models
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.protocols import train_spec
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec
from torchtitan.tools.utils import set_default_dtype

from stagewise.errors import ConfigError
from stagewise.names import suggest
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.from_hf_config import model_from_hf
from torchtitan.stagewise.models.llama import LLAMA2_FLAVORS, Llama, LlamaArgs
from torchtitan.stagewise.models.transformers_model import TransformersArgs, build_causal_lm
from torchtitan.stagewise.models.transformers_parallelize import parallelize_transformers

PRETRAINED = "pretrained"
"""The flavor that takes its sizes from the ``config.json`` at ``model.hf_assets_path``."""

TRANSFORMERS = "transformers"
"""The model name under which a job trains transformers' own class."""

_CONVERTED_FAMILIES = {LlamaArgs: "llama3", Qwen3ModelArgs: "qwen3"}
_UNSUPPORTED = {"flux", "llama3_ft"}  # One is no language model, and the other needs torchft.


def resolve_model(config: JobConfig) -> tuple[TrainSpec, BaseModelArgs]:
    """The job's train spec and a private copy of its model's arguments. Names are matched in any letter case."""
    if module := config.experimental.custom_import:
        try:
            import_module(module)
        except ImportError as error:
            raise ConfigError(f"experimental.custom_import = {module!r} cannot be imported: {error}.") from None
    settings = config.model
    settings.name = _choose("model.name", settings.name, _model_names())
    spec = _spec(settings.name)
    settings.flavor = _choose("model.flavor", settings.flavor, [*spec.model_args, PRETRAINED])
    if settings.flavor in spec.model_args:
        model_args = copy.deepcopy(spec.model_args[settings.flavor])
    else:
        spec, model_args = _resolve_pretrained(config, spec)
    if config.lora.rank and not (isinstance(model_args, TransformersArgs) and model_args.adapter):
        raise ConfigError(
            f"lora.rank needs a model of transformers, and {config.model.name} {config.model.flavor} is torchtitan's. "
            f"Add --model.name {TRANSFORMERS} --model.flavor {PRETRAINED}, with the model as model.hf_assets_path."
        )
    return spec, model_args


def transformers_spec() -> TrainSpec:
    """The spec of ``model.name = "transformers"``. Register a changed copy for your own loss, optimizer or data."""
    return dataclasses.replace(
        _upstream_spec("llama3"),
        model_cls=build_causal_lm,  # type: ignore[arg-type]
        model_args={},
        parallelize_fn=parallelize_transformers,
        state_dict_adapter=None,
    )


def model_record(name: str, flavor: str, model_args: BaseModelArgs) -> dict[str, Any]:
    """JSON data from which ``model_from_record`` builds the model again, with no config file."""
    if flavor == PRETRAINED:  # A custom spec trains its family's model, and may not be registered at an export.
        name = _CONVERTED_FAMILIES.get(type(model_args), name)
    args = {key: value for key, value in dataclasses.asdict(model_args).items() if not key.startswith("_")}
    return {"name": name, "flavor": flavor, "args": args}


def model_from_record(record: Mapping[str, Any]) -> tuple[TrainSpec, BaseModelArgs]:
    spec = _spec(_choose("the checkpoint's model", str(record.get("name")), _model_names()))
    return spec, _filled(next(iter(spec.model_args.values())), record.get("args", {}))


def build_on_meta(spec: TrainSpec, model_args: BaseModelArgs, dtype: torch.dtype = torch.float32) -> nn.Module:
    model_args = copy.copy(model_args)
    vars(model_args).setdefault("moe_impl", "standard")  # DeepSeek's arguments get it only from a job's config.
    with torch.device("meta"), set_default_dtype(dtype):
        return spec.model_cls(model_args)


def _model_names() -> list[str]:
    return sorted({"llama2", TRANSFORMERS, *_supported_models, *train_spec._extra_train_specs} - _UNSUPPORTED)


def _resolve_pretrained(config: JobConfig, spec: TrainSpec) -> tuple[TrainSpec, BaseModelArgs]:
    settings = config.model
    if not settings.hf_assets_path:
        raise ConfigError(f"model.flavor = {PRETRAINED!r} needs model.hf_assets_path: a model's name or folder.")
    if spec.model_cls is build_causal_lm:
        return spec, TransformersArgs.from_job(config)
    family, model_args = model_from_hf(settings.hf_assets_path)
    built_in = _built_in_spec(family)
    if settings.name not in train_spec._extra_train_specs:
        settings.name = family
        return built_in, model_args
    if spec.model_cls not in (built_in.model_cls, _upstream_spec(family).model_cls):
        raise ConfigError(
            f"model.flavor = {PRETRAINED!r} makes torchtitan's {family} model of {settings.hf_assets_path}, but the "
            f"TrainSpec {settings.name!r} builds a {spec.model_cls.__name__}. Choose one of its own flavors "
            f"({', '.join(spec.model_args)}), or give it one that is called {PRETRAINED!r}."
        )
    return dataclasses.replace(spec, model_cls=built_in.model_cls), model_args


def _spec(name: str) -> TrainSpec:
    return train_spec._extra_train_specs.get(name) or _built_in_spec(name)


def _built_in_spec(name: str) -> TrainSpec:
    if name == TRANSFORMERS:
        return transformers_spec()
    if name not in ("llama2", "llama3"):
        return _upstream_spec(name)
    spec = _upstream_spec("llama3")
    llama3_flavors = {flavor: LlamaArgs(**vars(args)) for flavor, args in spec.model_args.items()}
    return dataclasses.replace(spec, model_cls=Llama, model_args=LLAMA2_FLAVORS if name == "llama2" else llama3_flavors)


def _upstream_spec(name: str) -> TrainSpec:
    return import_module(f"torchtitan.models.{name}").get_train_spec()


def _choose(key: str, value: str, choices: Collection[str]) -> str:
    for choice in choices:
        if choice.lower() == value.lower():
            return choice
    raise ConfigError(f"{key} = {value!r} is not known.{suggest(value, choices)} Choose from: {', '.join(choices)}.")


def _filled(template: Any, values: Mapping[str, Any]) -> Any:
    """A copy of a dataclass with the recorded values, nested ones included."""
    changes = {}
    for field in dataclasses.fields(template):
        if field.name in values:
            old, new = getattr(template, field.name), values[field.name]
            changes[field.name] = _filled(old, new) if dataclasses.is_dataclass(old) else new
    return dataclasses.replace(copy.deepcopy(template), **changes)
