"""Which model a job trains: upstream's, Llama 2, or one that a Hugging Face ``config.json`` describes."""

import copy
import dataclasses
import importlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torchtitan.models import _supported_models
from torchtitan.protocols import train_spec
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec
from torchtitan.tools.utils import set_default_dtype

from stagewise.errors import ConfigError
from stagewise.names import suggest
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.from_hf_config import model_from_hf
from torchtitan.stagewise.models.llama import LLAMA2_FLAVORS, Llama, LlamaArgs

PRETRAINED = "pretrained"
"""The flavor that takes its sizes from the ``config.json`` at ``model.hf_assets_path``."""

_NOT_OURS = {"flux", "llama3_ft"}  # One is no language model, and the other needs torchft.


def resolve_model(config: JobConfig) -> tuple[TrainSpec, BaseModelArgs]:
    """The job's train spec and a private copy of its model's arguments. Names are matched in any letter case."""
    if module := config.experimental.custom_import:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ConfigError(f"experimental.custom_import = {module!r} cannot be imported: {error}.") from None
    if config.model.flavor.lower() == PRETRAINED:
        if not config.model.hf_assets_path:
            raise ConfigError(f"model.flavor = {PRETRAINED!r} needs model.hf_assets_path: a model's name or folder.")
        config.model.name, args = model_from_hf(config.model.hf_assets_path)
        return _spec(config.model.name), args
    config.model.name = _choose("model.name", config.model.name, _model_names())
    spec = _spec(config.model.name)
    config.model.flavor = _choose("model.flavor", config.model.flavor, [*spec.model_args, PRETRAINED])
    return spec, copy.deepcopy(spec.model_args[config.model.flavor])


def model_record(name: str, flavor: str, model_args: BaseModelArgs) -> dict[str, Any]:
    """JSON data from which ``model_from_record`` builds the model again, with no config file."""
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
    return sorted({"llama2", *_supported_models, *train_spec._extra_train_specs} - _NOT_OURS)


def _spec(name: str) -> TrainSpec:
    if name not in ("llama2", "llama3") or name in train_spec._extra_train_specs:
        return train_spec.get_train_spec(name)
    spec = train_spec.get_train_spec("llama3")
    llama3_flavors = {flavor: LlamaArgs(**vars(args)) for flavor, args in spec.model_args.items()}
    return dataclasses.replace(spec, model_cls=Llama, model_args=LLAMA2_FLAVORS if name == "llama2" else llama3_flavors)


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
