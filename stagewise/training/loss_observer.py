"""Watching a loss being computed, for what it scores and what it divides by."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stagewise._torch import tree_leaves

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
        self.unread: dict[str, Any] = {}
        """The entries of the microbatch that a loss function did not read, if it left the model's loss unused."""
        self._unused: list[torch.Tensor] = []

    def apply(self, function: Callable[[Any, Any], Any], output: Any, microbatch: Any) -> Any:
        """Call a loss function. A model that is given labels computes a loss too, which counts only if it is used."""
        self._unused = [each for each in tree_leaves(output) if isinstance(each, torch.Tensor) and each.ndim == 0]
        if not self._unused:
            return function(output, microbatch)
        of_model = self.means, self.divisors, self.ctc_reduction, self.averages_by_hand
        self.means, self.divisors, self.ctc_reduction, self.averages_by_hand = [], [], None, False
        self.unread = dict(microbatch)
        loss = function(output, microbatch)
        self._note_use(loss)
        if not self._unused:
            means, divisors, ctc_reduction, averages_by_hand = of_model
            self.means, self.divisors = means + self.means, divisors + self.divisors
            self.ctc_reduction = self.ctc_reduction or ctc_reduction
            self.averages_by_hand |= averages_by_hand
        self._unused = []
        return loss

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note_use((args, kwargs))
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

    def _note_use(self, values: Any) -> None:
        if self._unused:
            used = {id(value) for value in tree_leaves(values)}
            self.unread = {name: entry for name, entry in self.unread.items() if id(entry) not in used}
            if any(id(each) in used for each in self._unused):
                self._unused, self.unread = [], {}

    def _note_loss(self, func: Any, given: dict[str, Any]) -> None:
        if func is nn.functional.ctc_loss:
            self.ctc_reduction = given["reduction"]
        elif given["reduction"] != "mean":
            self.averages_by_hand = True
        elif not given["target"].is_floating_point():
            targets = given["target"].detach().flatten().cpu()
            self.means.append(Mean(targets, given["ignore_index"], given["weight"] is not None))
