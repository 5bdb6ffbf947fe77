"""The step and the metrics that the ranks give to one save."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

import torch

from stagewise.checkpoint.run.retention import is_count
from stagewise.errors import ConfigError


class StepArguments(NamedTuple):
    step: int
    metrics: dict[str, float]


def checked(step: Any, metrics: Mapping[str, SupportsFloat] | None) -> StepArguments:
    """One rank's arguments, as plain data."""
    if not is_count(step):
        raise ConfigError(f"the step is {step!r}. All ranks must save the same step, a whole number from 0 up.")
    if metrics is not None and not isinstance(metrics, Mapping):
        raise ConfigError(f"metrics is a {type(metrics).__name__}. Give a dict, such as {{'val_loss': 2.31}}.")
    numbers = {}
    for name, value in (metrics or {}).items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if not isinstance(name, str) or not isinstance(value, SupportsFloat) or getattr(value, "ndim", 0) > 0:
            raise ConfigError(f"the metric {name!r} is not one number under a string. Pass other values as extra.")
        numbers[name] = float(value)
    return StepArguments(step, numbers)


def merged_metrics(ranks: Sequence[StepArguments]) -> dict[str, float]:
    """Only some ranks may know a metric, as the last stage does the loss. Those that do must agree."""
    if len(steps := dict.fromkeys(given.step for given in ranks)) > 1:
        raise ConfigError(f"all ranks must save the same step; they gave {', '.join(map(str, steps))}.")
    merged: dict[str, float] = {}
    for rank, given in enumerate(ranks):
        for name, value in given.metrics.items():
            first = merged.setdefault(name, value)
            if first != value and not (math.isnan(first) and math.isnan(value)):
                raise ConfigError(
                    f"the metric {name!r} is {value} on rank {rank} and {first} on a lower rank. "
                    "Reduce it over the ranks first, or give it on one rank only."
                )
    return merged
