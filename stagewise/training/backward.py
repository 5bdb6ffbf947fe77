"""A stage's backward, whole or in the two halves that zero-bubble schedules place apart."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from stagewise._torch import recomputes_saved_tensors

Gradients = list[torch.Tensor | None]
Node = Any

# These pass gradients through, for FSDP and for tensor parallelism, or hand out one that a chunked loss has computed.
_HARMLESS_FUNCTIONS = ("RegisterPostBackward", "_FromTorchTensor", "_ToTorchTensor", "Redistribute", "KnownGradient")


def backward(outputs: Sequence[torch.Tensor], gradients: Gradients, inputs: Sequence[torch.Tensor]) -> Gradients:
    """Add to the weights' gradients, and return those of ``inputs``."""
    torch.autograd.backward(outputs, gradients)
    return [tensor.grad for tensor in inputs]


def backward_to_inputs(
    outputs: Sequence[torch.Tensor], gradients: Gradients, inputs: Sequence[torch.Tensor]
) -> tuple[Gradients, Callable[[], object]]:
    """Return the gradients of ``inputs``, and a function that adds to those of the weights.

    torch's own halves lose or repeat gradients in some graphs. Any graph but a plain one gets a whole backward here,
    which costs only the bubble that the second half would have filled.
    """
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not wanted:
        return [None] * len(inputs), partial(backward, outputs, gradients, ())
    branches = _branches_to_weights(outputs, wanted)
    if branches is None:
        return backward(outputs, gradients, inputs), lambda: None
    arriving: dict[Node, Any] = {}
    hooks = [node.register_prehook(partial(arriving.__setitem__, node)) for node in branches]
    try:
        torch.autograd.backward(outputs, gradients, retain_graph=True, inputs=wanted)
    finally:
        for hook in hooks:
            hook.remove()
    return [tensor.grad for tensor in inputs], partial(_backward_to_weights, branches, arriving)


def _backward_to_weights(branches: dict[Node, list[torch.Tensor]], arriving: dict[Node, Any]) -> None:
    while arriving:
        node, gradients = arriving.popitem()
        edges = {GradientEdge(node, number): each for number, each in enumerate(gradients) if each is not None}
        hook = node.register_prehook(lambda _, once=gradients: once)  # Hooks on the node's outputs have run already.
        try:
            if edges:
                torch.autograd.backward(list(edges), list(edges.values()), inputs=branches[node])
        finally:
            hook.remove()


def _branches_to_weights(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> dict[Node, list[torch.Tensor]] | None:
    """The nodes at which the path to the inputs branches off to weights, if each weight lies on just one branch."""
    roots = [output.grad_fn for output in outputs]
    if None in roots:
        return None
    ends = {id(tensor) for tensor in inputs}
    on_path: set[Node] = set()
    weights: dict[Node, dict[int, torch.Tensor]] = {}
    branches: dict[Node, list[torch.Tensor]] = {}
    for node in _leaves_first(roots):
        is_function = not node.name().startswith(_HARMLESS_FUNCTIONS) and isinstance(node, BackwardCFunction)
        if is_function or recomputes_saved_tensors(node):
            return None
        children = [child for child, _ in node.next_functions if child is not None]
        found = {key: weight for child in children for key, weight in weights.get(child, {}).items()}
        leaf = getattr(node, "variable", None)
        if id(leaf) in ends or not on_path.isdisjoint(children):
            on_path.add(node)
            if found:
                branches[node] = list(found.values())
        else:
            weights[node] = found if leaf is None else {id(leaf): leaf}
    reached = [id(weight) for branch in branches.values() for weight in branch]
    return branches if on_path.issuperset(roots) and len(reached) == len(set(reached)) else None


def _leaves_first(roots: Sequence[Node]) -> list[Node]:
    ordered, seen = [], set()
    pending = [(root, False) for root in roots]
    while pending:
        node, is_complete = pending.pop()
        if is_complete:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(child, False) for child, _ in node.next_functions if child is not None]
    return ordered
