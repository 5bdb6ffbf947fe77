"""What one stage sends to the next: the tensors that cross a boundary, and the shape of the model's input.

A later stage runs the forward from the top, so it needs that shape. It can usually read it off the activation
(batch and length). When it cannot, the sender adds a tensor of no elements whose shape says it.
"""

from collections.abc import Sequence

import torch

from stagewise.pipeline.autoforward.placeholder import Unsplittable
from stagewise.pipeline.autoforward.trace.boundaries import Boundary

Shape = tuple[int, ...]


def pack(
    boundary: Boundary, crossing: Sequence[torch.Tensor], example: torch.Tensor | None, input_shape: Shape | None
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    sent = [tensor.contiguous() for tensor in crossing]
    if example is not None and input_shape is not None and _implied_shape(boundary, sent[0], example) != input_shape:
        sent.append(sent[0].new_empty((*input_shape, 0), dtype=torch.uint8))
    return sent[0] if len(sent) == 1 else tuple(sent)


def unpack(
    boundary: Boundary, received: Sequence[torch.Tensor], example: torch.Tensor | None
) -> tuple[Sequence[torch.Tensor], Shape | None]:
    if len(received) == 1 and isinstance(received[0], tuple):
        received = received[0]
    count = len(boundary.slots)
    has_shape = len(received) == count + 1 and received[-1].numel() == 0
    if len(received) != count + has_shape or not all(isinstance(tensor, torch.Tensor) for tensor in received):
        raise Unsplittable(
            f"it was given {len(received)} positional arguments, where the stage before it returns {count}; "
            "pass any others by keyword"
        )
    if has_shape:
        return received[:count], tuple(received[-1].shape[:-1])
    return received, None if example is None else _implied_shape(boundary, received[0], example)


def _implied_shape(boundary: Boundary, activation: torch.Tensor, example: torch.Tensor) -> Shape:
    """Each dimension of the input follows one of the activation that it equalled in the trace."""
    traced = boundary.metas[0]
    if traced is None or traced.ndim != activation.ndim:
        return tuple(example.shape)
    shape = []
    for dim, size in enumerate(example.shape):
        equal = [other for other in range(traced.ndim) if traced.shape[other] == size]
        shape.append(activation.shape[dim if dim in equal else equal[0]] if equal else size)
    return tuple(shape)
