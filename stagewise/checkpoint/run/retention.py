"""Which steps a run may delete, as a pure function. Nothing goes until something at least as good is committed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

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


Rule = int | KeepBest
"""A rule that outlasts the launch that gave it: a ``keep_every``, or a ``keep_best``."""


@dataclass(frozen=True)
class Retention:
    """One launch's settings. With ``keep=0`` all steps stay."""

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

    @property
    def lasting_rules(self) -> frozenset[Rule]:
        return frozenset(rule for rule in (self.keep_every, self.keep_best) if rule)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        best = data.get("keep_best")
        keep_best = KeepBest(best["metric"], best["count"], best["mode"]) if best else None
        return cls(data["keep"], data.get("keep_every", 0), keep_best)


@dataclass(frozen=True)
class StepRecord:
    """What retention knows of a committed step."""

    metrics: Metrics = field(default_factory=dict)
    holds: frozenset[str] = frozenset()
    """The kinds of state in it, such as ``"optimizer"``."""
    rules: frozenset[Rule] = frozenset()
    """Those of the launch that saved it, and those that have kept it since."""


class RetentionPlan(NamedTuple):
    reasons: dict[int, list[str]]
    """For each step, why it is kept. One with no reason may be deleted."""
    new_rules: dict[int, set[Rule]]
    """The rules that keep a step which does not record them. It must, before the steps that do are deleted."""

    @property
    def expired(self) -> list[int]:
        return sorted(step for step, reasons in self.reasons.items() if not reasons)

    def is_only_a_milestone(self, step: int) -> bool:
        reasons = self.reasons.get(step, [])
        return bool(reasons) and all(reason.startswith("every ") for reason in reasons)


def plan_retention(steps: Mapping[int, StepRecord], settings: Retention) -> RetentionPlan:
    """Decide for the committed steps of a run, of which the newest was saved under ``settings``."""
    plan = RetentionPlan({step: [] for step in steps}, {})
    for step in sorted(steps)[-settings.keep :]:
        plan.reasons[step].append("latest" if settings.keep else "all")
    for step, rule in _kept_by_lasting_rules(steps, settings):
        plan.reasons[step].append(f"every {rule}" if isinstance(rule, int) else f"best {rule.metric}")
        if rule not in steps[step].rules:
            plan.new_rules.setdefault(step, set()).add(rule)
    for step, metric in _best_by_other_metrics(steps, settings.keep_best):
        plan.reasons[step].append(f"best {metric}")
    for step, kind in _last_holders(steps):
        if not plan.reasons[step]:
            plan.reasons[step].append(f"last with {kind}")
    for step, reasons in plan.reasons.items():
        plan.reasons[step] = list(dict.fromkeys(reasons))
    return plan


def _kept_by_lasting_rules(steps: Mapping[int, StepRecord], settings: Retention) -> Iterator[tuple[int, Rule]]:
    """A period covers the steps up to the last that records it. The best by a metric give way only to better ones."""
    last_under: dict[Rule, float] = {}
    for step in sorted(steps):
        last_under |= dict.fromkeys(steps[step].rules, step)
    last_under |= dict.fromkeys(settings.lasting_rules, math.inf)
    metrics = {step: record.metrics for step, record in steps.items()}
    for rule in sorted(last_under, key=str):
        if isinstance(rule, int):
            kept = [step for step in steps if step % rule == 0 and step <= last_under[rule]]
        else:
            kept = rule.best(metrics)
        for step in kept:
            yield step, rule


def _best_by_other_metrics(steps: Mapping[int, StepRecord], rule: KeepBest | None) -> Iterator[tuple[int, str]]:
    """While no step has the rule's metric, it may be a misspelling of any that they do have."""
    metrics = {step: record.metrics for step, record in steps.items()}
    names = {name for given in metrics.values() for name in given}
    if rule and rule.metric not in names:
        for name in sorted(names):
            for step in replace(rule, metric=name).best(metrics):
                yield step, name


def _last_holders(steps: Mapping[int, StepRecord]) -> Iterator[tuple[int, str]]:
    """The steps that no newer one can stand in for, such as the last whole step before one of weights alone."""
    newer: list[frozenset[str]] = []
    for step in sorted(steps, reverse=True):
        holds = steps[step].holds
        if not any(holds <= other for other in newer):
            if newer:
                yield step, " and ".join(sorted(holds - newer[0]))
            newer.append(holds)


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
