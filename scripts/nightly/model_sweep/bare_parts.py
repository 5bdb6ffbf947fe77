"""A causal language model as bare parts from ``split_model``: logits and gradients, with and without padding."""

from typing import Any

import torch
from torch import nn

from stagewise import TiedWeights, materialize, plan_stages, split_model

Tensors = dict[str, torch.Tensor]


def batches() -> list[tuple[torch.Tensor, dict[str, Any]]]:
    """Of other shapes than the split's own trial input."""
    generator = torch.Generator().manual_seed(0)
    plain, padded = (torch.randint(3, 100, shape, generator=generator) for shape in ((3, 9), (4, 7)))
    return [(plain, {}), (padded, {"attention_mask": (torch.arange(7) < torch.tensor([[7], [5], [4], [6]])).long()})]


def run_whole(model: nn.Module) -> Tensors:
    found = {}
    for number, (tokens, keywords) in enumerate(batches()):
        torch.manual_seed(number)
        found[f"logits {number}"] = logits = model(tokens, use_cache=False, **keywords).logits
        logits.square().mean().backward()
    return found


def run_stages(model: nn.Module, stages: int, weights: Tensors) -> tuple[Tensors, list[nn.Module]]:
    """As a schedule does: each stage gets new leaves, and their gradients are handed back."""
    layout = plan_stages(model, stages)
    parts = [part for rank in range(stages) for part in split_model(model, layout, rank)]
    materialize(parts, "cpu")
    for part in parts:
        part.load_state_dict({name: weights[name] for name in part.state_dict()})
    found = {}
    for number, (tokens, keywords) in enumerate(batches()):
        torch.manual_seed(number)
        inputs, crossings = (tokens,), []
        for part in parts[:-1]:
            sent = part(*inputs, **keywords)
            sent = sent if isinstance(sent, tuple) else (sent,)
            inputs = tuple(tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in sent)
            crossings.append(list(zip(sent, inputs, strict=True)))
        found[f"logits {number}"] = logits = parts[-1](*inputs, **keywords)
        logits.square().mean().backward()
        for crossing in reversed(crossings):
            used = [(old, new.grad) for old, new in crossing if new.grad is not None]
            torch.autograd.backward([old for old, _ in used], [gradient for _, gradient in used])
    TiedWeights(parts, layout).sum_gradients()
    return found, parts
