"""Which steps a run keeps, as a pure function of their numbers and metrics."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from stagewise.errors import ConfigError

Metrics = Mapping[str, float]


@dataclass(frozen=True)
class KeepBest:
    """Keep the steps that are best by one of the ``metrics`` that ``Checkpointer.save`` was given.

    A step whose metric is missing or NaN is never among the best. Of equal steps, the earlier one is better.

    Args:
        metric: Its name.
        count: How many steps to keep for it.
        mode: Whether the lowest or the highest value is the best.
    """

    metric: str
    count: int = 1
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        if not (isinstance(self.metric, str) and is_count(self.count) and self.count and self.mode in ("min", "max")):
            raise ConfigError(f"{self} needs a metric's name, a count from 1 up, and the mode 'min' or 'max'.")

    def best(self, steps: Mapping[int, Metrics]) -> list[int]:
        """The best of ``steps``, best first."""
        sign = 1 if self.mode == "min" else -1
        ranked = []
        for step, metrics in steps.items():
            value = metrics.get(self.metric, math.nan)
            if not math.isnan(value):
                ranked.append((sign * value, step))
        return [step for _, step in sorted(ranked)[: self.count]]


@dataclass(frozen=True)
class Retention:
    """A step stays if any rule keeps it. With ``keep=0`` all stay."""

    keep: int
    keep_every: int = 0
    keep_best: KeepBest | None = None

    def __post_init__(self) -> None:
        if not is_count(self.keep):
            raise ConfigError(f"keep is {self.keep!r}. Give the number of steps to keep, or 0 to keep all.")
        if not is_count(self.keep_every):
            raise ConfigError(f"keep_every is {self.keep_every!r}. Give a whole number of steps, or 0 for none.")
        if not isinstance(self.keep_best, KeepBest | None):
            raise ConfigError(f"keep_best is {self.keep_best!r}. Give one such as KeepBest('val_loss', count=2).")

    def reasons(self, steps: Mapping[int, Metrics]) -> dict[int, list[str]]:
        """For each committed step, why it is kept. A step with no reason has expired."""
        reasons: dict[int, list[str]] = {step: [] for step in steps}
        for step in sorted(steps)[-self.keep :]:
            reasons[step].append("latest" if self.keep else "all")
        for step in steps:
            if self.keep_every and step % self.keep_every == 0:
                reasons[step].append(self.periodic_reason)
        if self.keep_best:
            for step in self.keep_best.best(steps):
                reasons[step].append(f"best {self.keep_best.metric}")
        return reasons

    @property
    def periodic_reason(self) -> str:
        return f"every {self.keep_every}"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        best = data.get("keep_best")
        keep_best = KeepBest(best["metric"], best["count"], best["mode"]) if best else None
        return cls(data["keep"], data.get("keep_every", 0), keep_best)


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
