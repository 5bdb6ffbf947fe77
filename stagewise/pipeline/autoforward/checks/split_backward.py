"""Before torch 2.13, zero-bubble schedules silently miscount the gradient of a weight that a stage uses twice."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagewise._torch import backward_keeps_graph
from stagewise.errors import LayoutError


def guard_split_backward(received: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Refuse the first half of such a backward, which is the one that keeps the graph."""
    uses: Counter[Any] = Counter(tensor.grad_fn for tensor in received)  # The walk ends at these.
    pending = list({output.grad_fn for output in outputs if output.grad_fn is not None})
    uses.update(pending)
    while pending:
        for child, _ in pending.pop().next_functions:
            uses[child] += 1
            if child is not None and uses[child] == 1:
                pending.append(child)
    if any(count > 1 and isinstance(getattr(node, "variable", None), nn.Parameter) for node, count in uses.items()):
        for output in filter(lambda output: output.grad_fn, outputs):
            output.register_hook(_refuse_first_half)


def _refuse_first_half(gradient: torch.Tensor) -> None:
    if backward_keeps_graph():
        raise LayoutError(
            "This stage uses a weight twice, and the zero-bubble schedules of this torch would give it a wrong "
            "gradient. Use stagewise.Pipeline, another schedule, or torch 2.13."
        )
