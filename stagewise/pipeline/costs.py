"""The time and the memory that each unit of a model takes in training, from the shapes of its weights.

Nothing is timed, so every rank and every launch of a job gets the same figures.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from torch import nn

from stagewise.pipeline.units import Unit

NOMINAL_DEVICE_BYTES = 80 * 2**30
_USABLE_SHARE = 0.9
_ADAM_SLOTS = 2
_TIME_OF_A_VALUE = 32
"""In multiplications, for the norms, activations and sums that each input or output of a weight goes through."""
_KEPT_COPIES = 2.5
"""How many values a layer keeps for its backward, for each such input or output."""


@dataclass(frozen=True)
class Workload:
    """What a layout is planned for. A ``Pipeline`` has seen no batch by then, so it goes by these defaults."""

    length: int = 512
    """Of a row."""
    tokens: int = 4096
    """Of a microbatch."""
    recomputes: bool = False
    compute_bytes: int | None = None
    """Of a number, where the stages compute in another dtype than their weights'."""
    fsdp_degree: int = 1
    tp_degree: int = 1
    device_bytes: int = NOMINAL_DEVICE_BYTES


class Cost(NamedTuple):
    """Times are in multiplications for each token, and sizes in bytes on one device."""

    forward: int = 0
    to_inputs: int = 0
    to_weights: int = 0
    state: int = 0
    """Weights, gradients and Adam's moments."""
    kept: int = 0
    """For each microbatch that waits for its backward."""
    transient: int = 0
    """While it runs."""

    @property
    def time(self) -> int:
        return self.forward + self.to_inputs + self.to_weights


def total(costs: Sequence[Cost]) -> Cost:
    """Of units that run one after the other."""
    summed = Cost(*map(sum, zip(*costs, strict=True)))
    return summed._replace(transient=max((cost.transient for cost in costs), default=0))


def room_for_stages(costs: Sequence[Cost], workload: Workload) -> int:
    """What a device has for state and kept activations."""
    return int(_USABLE_SHARE * workload.device_bytes) - total(costs).transient


def unit_costs(model: nn.Module, units: Sequence[Unit], workload: Workload) -> dict[str, Cost]:
    """``units`` are in forward order. Those before the first weight that trains have no backward."""
    costs, has_backward, share = {}, False, _share_of_experts(model)
    for unit in units:
        weights = list(_weights(attrgetter(unit.name)(model), share))
        has_backward = has_backward or any(weight.parameter.requires_grad for weight in weights)
        costs[unit.name] = _cost(weights, unit.is_layer, has_backward, workload)
    return costs


class _Weight(NamedTuple):
    name: str
    parameter: nn.Parameter
    used: float
    """The share of it that each token is multiplied by."""


def _weights(held: nn.Module | nn.Parameter, share_of_experts: float) -> Iterator[_Weight]:
    if not isinstance(held, nn.Module):
        yield _Weight("", held, 0.0)
        return
    tables = {id(module.weight) for module in held.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    for name, parameter in held.named_parameters():
        if nn.parameter.is_lazy(parameter):
            continue
        is_looked_up = id(parameter) in tables or "lora_embedding" in name
        if is_looked_up or parameter.ndim < 2 or "original_module" in name:
            yield _Weight(name, parameter, 0.0)
        else:
            yield _Weight(name, parameter, share_of_experts if "experts" in name.split(".") else 1.0)


def _cost(weights: Sequence[_Weight], is_layer: bool, has_backward: bool, workload: Workload) -> Cost:
    forward = to_weights = values = state = casts = 0.0
    width = itemsize = 0
    for _, parameter, used in weights:
        state += _state_bytes(parameter, workload)
        if used and parameter.numel():
            forward += used * parameter.numel()
            to_weights += used * parameter.numel() * parameter.requires_grad
            matrices = parameter.numel() / parameter.shape[-2:].numel()
            values += used * matrices * sum(parameter.shape[-2:]) / 2
            width, itemsize = max(width, min(parameter.shape[-2:])), workload.compute_bytes or parameter.itemsize
            casts += parameter.numel() * itemsize * (itemsize != parameter.itemsize and workload.fsdp_degree == 1)
    attends = any("attn" in weight.name or "attention" in weight.name for weight in weights)
    attention = width * workload.length * attends  # Two products over half of the earlier positions.
    forward += _TIME_OF_A_VALUE * values + attention
    recomputes = is_layer and workload.recomputes
    to_inputs = forward * (1 + recomputes) + 1.5 * attention

    if is_layer:
        kept = transient = _KEPT_COPIES * values * itemsize * workload.tokens + casts
    else:  # A head keeps a gradient of its weight in the place of its logits.
        kept = transient = 4 * to_weights
    if recomputes:
        kept = 4 * width * workload.tokens
    if not has_backward:
        to_inputs = kept = 0
    sizes = (size / workload.tp_degree for size in (state, kept, transient))
    return Cost(*map(int, (forward, to_inputs, to_weights, *sizes)))


def _state_bytes(parameter: nn.Parameter, workload: Workload) -> float:
    own = parameter.itemsize * (2 + _ADAM_SLOTS if parameter.requires_grad else 1) / workload.fsdp_degree
    if workload.fsdp_degree > 1:  # A stage keeps its weights gathered, and reduces its gradients at the step's end.
        own += (workload.compute_bytes or parameter.itemsize) + 4 * parameter.requires_grad
    return own * parameter.numel()


def _share_of_experts(model: nn.Module) -> float:
    """By transformers' config, or by torchtitan's router."""
    config = getattr(model, "config", None)
    config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else None  # type: ignore[union-attr]
    for holder in (config, *model.modules()):
        chosen = _first_count(holder, "num_experts_per_tok", "top_k", "moe_topk")
        experts = _first_count(holder, "num_local_experts", "num_experts", "n_routed_experts")
        if chosen and experts:
            return min(1.0, chosen / experts)
    return 1.0


def _first_count(holder: object, *names: str) -> int:
    return next((value for name in names if type(value := getattr(holder, name, None)) is int), 0)
