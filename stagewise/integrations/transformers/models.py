"""The whole model: as it comes to the trainer, and what is left of it once the stages have its weights."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from stagewise import ConfigError, LayoutError, Pipeline, load_pretrained
from stagewise.checkpoint import Collectives, PathLike
from stagewise.huggingface import build_on_meta, local_weights, model_folder_on_all_ranks, read_model_config

_WHOLE_MODEL_METHODS = ("forward", "generate", "save_pretrained", "push_to_hub", "merge_and_unload")

Assigned = dict[tuple[nn.Module, str], nn.Parameter]
Groups = list[list[list[str]]]
"""For each group of the whole model's optimizer, for each parameter in it, its names. A tied one has several."""


def model_on_meta(source: PathLike, dtype: Any = torch.float32, device_map: Any = None, **options: Any) -> nn.Module:
    """As TRL builds a model from its name: in the class that its config names, and in float32 unless told."""
    if device_map is not None:
        raise ConfigError("device_map does not work in a pipeline, which places the layers itself. Leave it out.")
    config = read_model_config(model_folder_on_all_ranks(source, Collectives(), weights=False)).values
    if dtype in ("auto", None):
        dtype = config.get("dtype") or config.get("torch_dtype") or torch.float32
    architecture = (config.get("architectures") or [""])[0]
    model_class = getattr(transformers, architecture, None)
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    return build_on_meta(source, model_class=model_class, dtype=dtype, **options)


@contextlib.contextmanager
def watching_new_parameters() -> Iterator[Assigned]:
    """peft draws an adapter's values on the host, and loses them when it moves the adapter to a base on meta."""
    assigned: Assigned = {}

    def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        assigned[module, name] = parameter

    with register_module_parameter_registration_hook(note):
        yield assigned


def split(model: Any, assigned: Assigned, **options: Any) -> Pipeline:
    """A model on the meta device gets its pretrained weights, and the values that were ``assigned`` to it."""
    is_on_meta = any(parameter.is_meta for parameter in model.parameters())
    if is_on_meta and not getattr(model, "name_or_path", None):
        raise ConfigError("The model is on the meta device, and names no source. Pass a loaded model, or a name.")
    drawn = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            value = assigned.get((module, name), parameter)
            if parameter.is_meta and not value.is_meta:
                drawn[f"{path}.{name}"] = value.detach()
    pipeline = Pipeline(model, microbatches=1, **options)
    if is_on_meta:
        load_pretrained(model.name_or_path, model=pipeline)
        for name, weight in local_weights(pipeline.parts).items():
            if name in drawn:
                weight.copy_from(drawn[name])
    _empty(model)
    return pipeline


def groups_of(optimizer: Optimizer, model: nn.Module) -> Groups:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    groups = []
    for group in optimizer.param_groups:
        if not all(parameter in names for parameter in group["params"]):
            raise ConfigError("The optimizer has parameters that the model has not. Make them part of the model.")
        groups.append([names[parameter] for parameter in group["params"]])
    return groups


def own_members(groups: Groups, pipeline: Pipeline) -> list[dict[int, nn.Parameter]]:
    """For each group, this rank's parameters by their positions in it."""
    own, members = dict(pipeline.named_parameters()), []
    for group in groups:
        members.append({position: own[name] for position, names in enumerate(group) for name in names if name in own})
    return members


def _empty(model: nn.Module) -> None:
    """The script still holds this object, in which only this rank's stage would be trained. It keeps its structure."""
    on_meta: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            empty = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
            module.register_parameter(name, on_meta.setdefault(weight, empty))
        for method in _WHOLE_MODEL_METHODS if hasattr(module, "save_pretrained") or module is model else ():
            if hasattr(module, method):
                setattr(module, method, partial(_refuse, method))


def is_emptied(model: Any) -> bool:
    return getattr(getattr(model, "forward", None), "func", None) is _refuse


def _refuse(method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise LayoutError(
        f"{method}() needs this model's weights, which the trainer has split into stages. On every rank, call "
        "trainer.save_model(), or predict(), generate() or save_pretrained() of trainer.pipeline."
    )
