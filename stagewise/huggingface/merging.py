"""Folding an adapter into its base. peft does the arithmetic, in float32, on one layer at a time."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewise.errors import ConfigError
from stagewise.huggingface.adapters import is_lora
from stagewise.huggingface.meta_model import MetaModel
from stagewise.names import printable
from stagewise.pipeline.structure import Copier, like

_PREFIX = "base_model.model."


class Origin(NamedTuple):
    """Where a tensor of the merged model comes from. The names are those in the peft model."""

    frozen: str
    """The base model's tensor, whose dtype it gets."""
    inputs: tuple[str, ...]
    """The tensor that it is a copy of, or those that go into it."""
    layer: str | None = None
    """The layer that computes it, unless it is a copy."""


def merged_origins(model: MetaModel) -> dict[str, Origin]:
    """The origin of each tensor of the merged model, by its name there."""
    import peft

    for name in model.active_adapters:
        config = model.adapters[name]
        if not is_lora(config) or getattr(config, "layer_replication", None):
            raise ConfigError(
                f"Only LoRA, DoRA and trainable tokens are merged, and not this {type(config).__name__}. "
                "Export the adapter alone."
            )
    origins = {name: Origin(_PREFIX + name, (_PREFIX + name,)) for name in model.shapes}
    for path, wrapper in _wrappers(model.with_adapters.get_base_model(), ""):
        layer = _PREFIX + path
        state = {f"{layer}.{key}": tensor for key, tensor in wrapper.state_dict(keep_vars=True).items()}
        if isinstance(wrapper, peft.utils.ModulesToSaveWrapper):
            active = [f"modules_to_save.{name}" for name in model.active_adapters if name in wrapper.modules_to_save]
            for key in wrapper.original_module.state_dict():
                used = f"{layer}.{active[0] if active else 'original_module'}.{key}"
                origins[f"{path}.{key}"] = Origin(f"{layer}.original_module.{key}", (used,))
            continue
        base = getattr(wrapper, "token_adapter", wrapper).get_base_layer()
        name_of = {id(tensor): name for name, tensor in state.items()}
        frozen = {key: name_of[id(tensor)] for key, tensor in base.state_dict(keep_vars=True).items()}
        added = [name for name in state if name not in frozen.values()]
        for key, name in frozen.items():
            origins[f"{path}.{key}"] = Origin(name, (name, *added), layer)
    return origins


def merge_layer(model: MetaModel, layer: str, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The layer's merged tensors, by their names in the merged model. ``values`` are left as they are."""
    original = model.with_adapters.get_submodule(layer)
    value_of = {id(tensor): values[f"{layer}.{key}"] for key, tensor in original.state_dict(keep_vars=True).items()}

    def filled(tensor: torch.Tensor) -> torch.Tensor:
        value = value_of.get(id(tensor), tensor)
        dtype = torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else value.dtype
        return tensor if value.is_meta else like(tensor, value.detach().to("cpu", dtype, copy=True))

    wrapper: Any = Copier(filled).whole(original)
    try:
        with torch.no_grad(), torch.device("cpu"):
            if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
                merged = wrapper.unload_and_optionally_merge_module(True, False, model.active_adapters)
            else:
                wrapper.merge(adapter_names=model.active_adapters)
                merged = wrapper.get_base_layer()
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"peft cannot merge {layer} ({printable(str(error))}). Export the adapter alone.") from error
    return {f"{layer.removeprefix(_PREFIX)}.{key}": tensor for key, tensor in merged.state_dict().items()}


def stays_tied(model: MetaModel, origins: list[Origin]) -> bool:
    """Whether tensors that the base model ties are still equal once merged, as they are under a tied adapter."""
    first_of = {name: group[0] for group in model.adapter_layout.tie_groups for name in group}
    recipes = set()
    for origin in origins:
        scaling = getattr(model.with_adapters.get_submodule(origin.layer), "scaling", {}) if origin.layer else {}
        recipes.add((frozenset(first_of.get(name, name) for name in origin.inputs), frozenset(scaling.items())))
    return len(recipes) == 1


def _wrappers(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """The outermost modules that peft has put in the place of the base model's."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    for name, child in module._modules.items():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield prefix + name, child
        elif child is not None:
            yield from _wrappers(child, f"{prefix}{name}.")
