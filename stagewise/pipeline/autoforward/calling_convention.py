"""How a model's forward is called, and how its result becomes what a schedule can handle."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stagewise.pipeline.autoforward.placeholder import Unsplittable
from stagewise.pipeline.wrappers import without_peft

# transformers gathers these with hooks, which on a stage would see only its own layers.
_FROM_EVERY_LAYER = ("output_hidden_states", "output_attentions", "output_router_logits")


@dataclass(frozen=True)
class Convention:
    """A forward takes one input, which flows through the pipeline, and keywords, which every stage is given."""

    input_name: str | None
    required: tuple[str, ...]
    has_cache: bool
    names: tuple[str, ...]
    """All the arguments that it names."""

    @classmethod
    def of(cls, forward: Callable[..., Any]) -> "Convention":
        parameters = inspect.signature(forward).parameters
        inner = _inside_peft(getattr(forward, "__self__", None))
        if inner is not None and all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
            return cls.of(inner.forward)
        named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        first = next(iter(parameters.values()), None)
        input_name = first.name if first is not None and first in named else None
        required = tuple(p.name for p in named if p.default is p.empty and p.name != input_name)
        return cls(input_name, required, _has_cache(forward), tuple(p.name for p in named))

    def keywords(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords to call the forward with. A key-value cache is of no use to a schedule, and is left off."""
        if asked := [name for name in _FROM_EVERY_LAYER if given.get(name)]:
            raise Unsplittable(f"{asked[0]} asks for a value from every layer, and a stage has only its own")
        keywords = {name: value for name, value in given.items() if name != self.input_name}
        return {"use_cache": False, **keywords} if self.has_cache else keywords


def _has_cache(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters
    if "use_cache" in parameters:
        return True
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return False
    module = getattr(forward, "__self__", None)
    if (inner := _inside_peft(module)) is not None:
        return _has_cache(inner.forward)
    # Some transformers models name only the cache, and take its switch among their other keywords.
    names_cache = not parameters.keys().isdisjoint({"cache", "past_key_values"})
    configs = [getattr(inner, "config", None) for inner in module.modules()] if isinstance(module, nn.Module) else []
    return names_cache and any(hasattr(config, "use_cache") for config in configs)


def _inside_peft(module: Any) -> nn.Module | None:
    """The model that peft's wrapper hands its keywords to."""
    inner = without_peft(module)
    return None if inner is module else inner


def adapt(root: nn.Module) -> None:
    """Ready a copy of a model, if it is from transformers, for a run in which the tokens are placeholders."""
    for module in root.modules():
        if hasattr(type(module), "warn_if_padding_and_no_attention_mask"):
            vars(module)["warn_if_padding_and_no_attention_mask"] = _no_warning
    config = getattr(root, "config", None)
    if asked := [name for name in _FROM_EVERY_LAYER[2:] if getattr(config, name, False) is True]:
        raise Unsplittable(f"config.{asked[0]} adds a loss from every layer, and a stage has only its own")


def as_tensors(result: Any) -> Any:
    """A ``ModelOutput`` gives its first field, the logits or else the loss; a tuple loses its ``None`` entries."""
    if isinstance(result, Mapping) and hasattr(result, "to_tuple"):
        return result.to_tuple()[0]
    if isinstance(result, tuple) and any(entry is None for entry in result):
        entries = tuple(entry for entry in result if entry is not None)
        return entries[0] if len(entries) == 1 else entries
    return result


def _no_warning(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> None:
    """Replaces a method that reads the tokens only to log a hint."""
