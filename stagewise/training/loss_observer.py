"""Watching a loss being computed, for what it scores and what it divides by."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_LOSSES = (nn.functional.cross_entropy, nn.functional.nll_loss, nn.functional.ctc_loss)
_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")


class Mean(NamedTuple):
    """One call of a cross-entropy that takes the mean itself."""

    targets: torch.Tensor
    ignored: int
    has_class_weights: bool


class LossObserver(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.means: list[Mean] = []
        self.ctc_reduction: str | None = None
        self.averages_by_hand = False
        """Whether a cross-entropy returned its sum, or each item's loss."""
        self.divisors: list[float] = []
        """What single numbers were divided by; after such a cross-entropy, also how many items a ``mean`` had."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _LOSSES:
            bound = inspect.signature(func).bind(*args, **(kwargs or {}))
            bound.apply_defaults()
            self._note_loss(func, bound.arguments)
        elif type(result) is torch.Tensor and result.ndim == 0 and result.is_floating_point() and args:
            if func.__name__ in _DIVISIONS and len(args) > 1:
                self.divisors.append(float(torch.as_tensor(args[1]).detach()))
            elif func.__name__ == "mean" and self.averages_by_hand:
                self.divisors.append(args[0].numel())
        return result

    def _note_loss(self, func: Any, given: dict[str, Any]) -> None:
        if func is nn.functional.ctc_loss:
            self.ctc_reduction = given["reduction"]
        elif given["reduction"] != "mean":
            self.averages_by_hand = True
        elif not given["target"].is_floating_point():
            targets = given["target"].detach().flatten().cpu()
            self.means.append(Mean(targets, given["ignore_index"], given["weight"] is not None))
