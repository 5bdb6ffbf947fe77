"""What one stage sends to the next: the tensors that cross a boundary, and two facts about the call.

A later stage runs the forward from the top, so it needs the input's shape, and the keywords that the stage before it
had. It can usually read the shape off the activation (batch and length). When it cannot, or when there are keywords,
the sender adds two tensors of no elements, whose shapes say both. For schedules that send no integers, those cross as
float64, and the first shape goes on with their own dtypes.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stagewise._torch import SCHEDULES_SEND_INTEGERS
from stagewise.pipeline.autoforward.placeholder import Unsplittable
from stagewise.pipeline.autoforward.trace.boundaries import Boundary

Shape = tuple[int, ...]

_NAMED_BITS, _BITS = 32, 60  # The size of a dimension is a signed number of 64 bits.
_DTYPES = (None, None, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
"""By the size that stands for it. 1 is for a tensor that crosses as it is."""


def keyword_bits(keywords: Mapping[str, Any], names: Sequence[str]) -> int:
    """A bit for each keyword that is given. Those that the forward does not name get theirs by a hash."""
    bits = 0
    for keyword, value in keywords.items():
        if value is not None and keyword in names[:_NAMED_BITS]:
            bits |= 1 << names.index(keyword)
        elif value is not None:
            bits |= 1 << _NAMED_BITS + zlib.crc32(keyword.encode()) % (_BITS - _NAMED_BITS)
    return bits


def check_keywords(earlier: int, own: int, names: Sequence[str]) -> None:
    if lacking := earlier & ~own:
        named = [repr(name) for bit, name in enumerate(names[:_NAMED_BITS]) if lacking >> bit & 1]
        raise Unsplittable(
            f"the stage before it was given {' and '.join(named) or 'a keyword'}, and this one was not; pass every "
            "keyword on every rank, or use stagewise.Pipeline, which does"
        )


def pack(
    boundary: Boundary,
    crossing: Sequence[torch.Tensor],
    example: torch.Tensor | None,
    input_shape: Shape | None,
    keywords: int,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    sent = [tensor.contiguous() for tensor in crossing]
    is_implied = example is None or input_shape is None or _implied_shape(boundary, sent[0], example) == input_shape
    codes = [_DTYPES.index(tensor.dtype) if tensor.dtype in _DTYPES else 1 for tensor in sent]
    codes = [] if SCHEDULES_SEND_INTEGERS or max(codes) == 1 else codes
    if keywords or codes or not is_implied:
        # torch 2.11 expects a gradient for all that a stage sends, so these are cut from a tensor that has one.
        nothing = _first_differentiable(sent).flatten()[:0]
        sent = [tensor.double() + nothing.sum() if codes and tensor.dtype in _DTYPES else tensor for tensor in sent]
        sent += [nothing.reshape(*input_shape or (), 0, *codes).clone(), nothing.reshape(keywords, 0).clone()]
    return sent[0] if len(sent) == 1 else tuple(sent)


def unpack(
    boundary: Boundary, received: Sequence[torch.Tensor], example: torch.Tensor | None
) -> tuple[Sequence[torch.Tensor], Shape | None, int]:
    """The tensors that cross, the input's shape, and the keywords' bits."""
    if len(received) == 1 and isinstance(received[0], tuple):
        received = received[0]
    count = len(boundary.slots)
    are_tensors = all(isinstance(tensor, torch.Tensor) for tensor in received)
    has_facts = are_tensors and len(received) == count + 2 and not any(tensor.numel() for tensor in received[count:])
    if not are_tensors or (len(received) != count and not has_facts):
        raise Unsplittable(
            f"it was given {len(received)} positional arguments, where the stage before it returns {count}; "
            "pass any others by keyword"
        )
    if not has_facts:
        return received, None if example is None else _implied_shape(boundary, received[0], example), 0
    *crossing, shape, keywords = received
    end = shape.shape.index(0)
    codes = shape.shape[end + 1 :]
    expecting_gradients = [shape, keywords, *(crossing if codes else ())]
    for number, code in enumerate(codes):
        if (dtype := _DTYPES[code]) is not None:
            if crossing[number].dtype != torch.float64:
                raise Unsplittable("integers cross as float64 on this torch, and a wrapper cast them; use torch 2.12")
            crossing[number] = crossing[number].detach().to(dtype)
    if shape.requires_grad:
        carrier = _first_differentiable(crossing)
        nothing = torch.stack([each.flatten()[:0].sum().to(carrier.dtype) for each in expecting_gradients]).sum()
        crossing = [each + nothing if each is carrier else each for each in crossing]
    return crossing, tuple(shape.shape[:end]), len(keywords)


def _first_differentiable(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])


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
