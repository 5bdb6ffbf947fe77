"""The layer that makes a model's logits: finding it, and calling it later than the forward did."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from stagewise.pipeline.wrappers import without_peft

_PER_POSITION = (nn.Linear, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict)
_ADAPTERS = ("peft.tuners.lora.", "peft.tuners.trainable_tokens.", "peft.tuners._buffer_dict", "peft.utils.other")


def head_name(model: Any, last_unit: str) -> str:
    """What transformers calls the output embeddings, or else the model's last module."""
    base = without_peft(model)
    head = base.get_output_embeddings() if hasattr(base, "get_output_embeddings") else None
    return next((name for name, module in model.named_modules() if module is head), last_unit)


def find_head(part: nn.Module, name: str) -> nn.Module | None:
    """The module of that name, if it is a linear layer that widens each position by itself, with or without adapter."""
    modules = dict(part.named_modules(remove_duplicate=False))
    head = modules.get(name)
    if head is None or not all(map(_is_per_position, head.modules())):
        return None
    linear = next((module for module in head.modules() if isinstance(module, nn.Linear)), None)
    if linear is None or linear.out_features <= linear.in_features:
        return None
    while name and not isinstance(modules[name], FSDPModule):
        name = name.rpartition(".")[0]
    if isinstance(owner := modules[name], FSDPModule):  # The loss reads the weights after the forward.
        owner.set_reshard_after_forward(False, recurse=False)
    return head


def _is_per_position(module: nn.Module) -> bool:
    kind = next(each for each in type(module).__mro__ if not issubclass(each, FSDPModule) and each is not object)
    return "forward" not in vars(module) and (kind in _PER_POSITION or kind.__module__.startswith(_ADAPTERS))


class HeadCall(nn.Module):
    """A call of the head that has not been computed. It keeps the autocast of that moment, and runs no hook again."""

    def __init__(self, head: nn.Module, hidden: torch.Tensor) -> None:
        super().__init__()
        self.head, self.hidden = head, hidden.clone()  # The forward may go on to change its own.
        self.weights = dict(head.named_parameters(prefix="head"))
        kind = hidden.device.type
        self.autocast_dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    @staticmethod
    def is_possible(head: nn.Module, hidden: Any) -> bool:
        """Tensor parallelism has a loss of its own, and a dropout would not draw the same twice."""
        is_sharded = any(isinstance(weight, DTensor) for weight in head.parameters())
        draws = any(isinstance(each, nn.Dropout) and each.training and each.p for each in head.modules())
        return type(hidden) is torch.Tensor and hidden.ndim > 1 and not (hidden.is_nested or is_sharded or draws)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        dtype = self.autocast_dtype
        with torch.autocast(hidden.device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            return type(self.head).forward(self.head, hidden)

    def with_weights(self, weights: Mapping[str, torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        """The logits, with these tensors in the places of ``self.weights``."""
        return torch.func.functional_call(self, dict(weights), hidden)

    def detached_weights(self) -> dict[str, torch.Tensor]:
        """Leaves of their own, whose gradients reach neither the model's ``.grad`` nor its hooks."""
        return {name: weight.detach().requires_grad_(weight.requires_grad) for name, weight in self.weights.items()}
