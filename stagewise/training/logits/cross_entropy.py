"""The head and its cross-entropy, a chunk of positions at a time. Each chunk's gradients are computed at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from stagewise._torch import backward_keeps_graph, linear_cross_entropy
from stagewise.errors import ConfigError
from stagewise.training.logits.head import HeadCall

Operation = Callable[[torch.Tensor], torch.Tensor]


def positions_in_a_chunk(width: int, vocabulary: int) -> int:
    """Each chunk adds to the whole gradient of the head, so it must be large enough to pay for that pass."""
    return max(256, width // 4, 2**23 // vocabulary)


def mean_cross_entropy(
    call: HeadCall,
    operations: Sequence[Operation],
    positions: torch.Tensor,
    targets: torch.Tensor,
    smoothing: float,
    vocabulary: int,
) -> torch.Tensor:
    """The mean over these positions, in float32 at least, of the logits after ``operations``. Of none it is 0."""

    def share(logits: torch.Tensor, its_targets: torch.Tensor) -> torch.Tensor:
        for operation in operations:
            logits = operation(logits)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        total = nn.functional.cross_entropy(logits, its_targets, reduction="sum", label_smoothing=smoothing)
        return total / max(1, len(targets))

    hidden = call.hidden.flatten(0, -2)[positions]
    size = positions_in_a_chunk(hidden.shape[1], vocabulary)
    is_small = len(targets) * vocabulary <= 2**21 or 2 * len(targets) <= hidden.shape[1]  # Beside the head's gradient.
    if is_small and len(targets) <= size:
        return share(call(hidden), targets)

    weights, leaf = call.detached_weights(), hidden.detach().requires_grad_(hidden.requires_grad)
    # In half precision torch's operator rounds the loss itself to that precision.
    is_plain = "head.weight" in weights and isinstance(call.head, nn.Linear)
    is_plain = is_plain and not (operations or smoothing or call.autocast_dtype)
    loss = None
    if is_plain and hidden.itemsize >= 4:
        loss = linear_cross_entropy(leaf, weights["head.weight"], weights.get("head.bias"), targets, size)
    if loss is not None:
        loss, gradient = _after_backward(loss), leaf.grad
    else:
        chunks = [chunk.detach().requires_grad_(hidden.requires_grad) for chunk in leaf.split(size)]
        shares = []
        for chunk, its_targets in zip(chunks, targets.split(size), strict=True):
            shares.append(_after_backward(share(call.with_weights(weights, chunk), its_targets)))
        loss = torch.stack(shares).sum()
        gradient = None if chunks[0].grad is None else torch.cat([chunk.grad for chunk in chunks])

    known = [(hidden, gradient), *((weight, weights[name].grad) for name, weight in call.weights.items())]
    for tensor, its_gradient in known:
        if its_gradient is not None:
            loss = loss + KnownGradient.apply(tensor, its_gradient, loss.dtype)
    return loss


def _after_backward(loss: torch.Tensor) -> torch.Tensor:
    if loss.requires_grad:
        with torch.autocast(loss.device.type, enabled=False):
            loss.backward()
    return loss.detach()


class KnownGradient(torch.autograd.Function):
    """A zero that has the given gradient. There is one for each tensor, so that a backward can run in two halves."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, gradient: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        context.save_for_backward(gradient)
        return gradient.new_zeros((), dtype=dtype)

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled():
            raise ConfigError(
                "A cross-entropy that runs in chunks has no second derivative. Give it logits.clone() instead."
            )
        (gradient,) = context.saved_tensors
        return gradient * scale if backward_keeps_graph() else gradient.mul_(scale), None, None
