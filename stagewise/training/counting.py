"""What a loss averages over. A microbatch weighs as its share of those items, so that the sum is the batch's loss.

Models differ in what they score: some shift their labels and some do not, and some mask them or ignore another index.
So the candidates are all counted, and the loss is watched until it has shown which of them it goes by.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewise.errors import ConfigError
from stagewise.training.loss_observer import LossObserver, Mean
from stagewise.training.microbatches import Batch, main_input

IGNORED = -100
_COMMONLY_IGNORED = (IGNORED, -1, 0, 1, 255)
_REMEDY = "Pass count=, a function from a microbatch to the number that its loss is divided by."
INCONSISTENT = f"The loss does not count the same items in each microbatch. {_REMEDY}"


class Rule(NamedTuple):
    """A way to count: the elements of one entry of the batch that are not ``ignored``."""

    key: str
    is_shifted: bool = False
    is_masked: bool = False
    ignored: int | None = IGNORED

    def targets(self, microbatch: Batch, length: int) -> torch.Tensor:
        """Flat, with the ignored ones in it."""
        targets = microbatch[self.key]
        if self.ignored is None:  # Question answering ignores the positions beyond the text.
            return targets[targets < length].clamp(min=0)
        kept = microbatch["attention_mask"] != 0 if self.is_masked else torch.ones_like(targets, dtype=torch.bool)
        return targets[:, 1:][kept[:, 1:]].flatten() if self.is_shifted else targets[kept]


ROWS, GIVEN = Rule("the rows"), Rule("count=")
NO_MEAN = Rule("a sum")
Counts = Mapping[Rule, float]


class Counter:
    """Counts microbatches on the last stage, and remembers which rules the model has followed so far."""

    def __init__(self, model: nn.Module, first_argument: str | None, count: Callable[[Batch], Any] | None) -> None:
        self._count, self._first_argument = count, first_argument
        config = getattr(model, "config", None)
        generates = hasattr(model, "can_generate") and model.can_generate()  # type: ignore[operator]
        self._shifts = generates and not getattr(config, "is_encoder_decoder", False)
        padding = getattr(config, "pad_token_id", None)
        self._ignored = dict.fromkeys([*_COMMONLY_IGNORED, *([padding] if isinstance(padding, int) else [])])
        self.learned: dict[frozenset[str], list[Rule]] = {}
        """By the keys of a batch."""

    def count(self, microbatch: Batch) -> Counts:
        """By each rule that the loss may follow, the likeliest first."""
        if self._count is not None:
            count = self._count(microbatch)
            if not isinstance(count, int | float | torch.Tensor) or not float(count) >= 0:
                raise ConfigError(f"count must return a number that is not negative, and returned {count!r}.")
            return {GIVEN: float(count)}
        main, counts = main_input(microbatch, self._first_argument), {}
        for rule in self.learned.get(frozenset(microbatch)) or self._candidates(microbatch):
            counts[rule] = float(len(main) if rule in (ROWS, NO_MEAN) else len(self._scored(rule, microbatch)))
        return counts

    def followed(self, counts: Counts, microbatch: Batch, seen: LossObserver) -> list[list[Rule]]:
        """For each term of the loss, those rules of ``counts`` that explain it. An empty list if none does."""
        if seen.ctc_reduction is not None:
            return [[rule for rule in counts if rule == (NO_MEAN if seen.ctc_reduction == "sum" else ROWS)]]
        terms = []
        for mean in seen.means:
            fitting = [] if mean.has_class_weights else self._scoring(list(counts), microbatch, mean)
            leaves_out = mean.has_class_weights or bool((mean.targets == mean.ignored).any())
            if fitting or leaves_out or (mean.ignored != IGNORED and len(seen.means) == 1):
                terms.append(fitting)
        if terms:
            return terms
        dividing = [rule for rule in counts if rule != NO_MEAN and _is_among(counts[rule], seen.divisors)]
        possible = [rule for rule in counts if rule.key not in seen.unread]
        return [dividing if dividing or seen.averages_by_hand else possible[:1]]

    def _scoring(self, rules: Sequence[Rule], microbatch: Batch, mean: Mean) -> list[Rule]:
        scored = mean.targets[mean.targets != mean.ignored]
        fitting = [rule for rule in rules if rule not in (ROWS, NO_MEAN) and rule.ignored in (mean.ignored, None)]
        fitting = [rule for rule in fitting if _repeats(scored, self._scored(rule, microbatch).cpu().long())]
        return sorted(fitting, key=lambda rule: not _has_shape_of(rule, microbatch, mean))

    def _scored(self, rule: Rule, microbatch: Batch) -> torch.Tensor:
        main = main_input(microbatch, self._first_argument)
        targets = rule.targets(microbatch, main.shape[1] if main.ndim > 1 else 1)
        return targets if rule.ignored is None else targets[targets != rule.ignored]

    def _candidates(self, microbatch: Batch) -> Iterator[Rule]:
        integers = {name: entry for name, entry in microbatch.items() if _is_index(entry)}
        if "shift_labels" in integers:
            yield Rule("shift_labels")
        elif "labels" in integers:
            yield Rule("labels", is_shifted=self._shifts and integers["labels"].ndim > 1)
        elif "start_positions" in integers:
            yield Rule("start_positions", ignored=None)
        if "end_positions" in integers:
            yield Rule("end_positions", ignored=None)
        yield from (ROWS, NO_MEAN)
        for name, entry in microbatch.items():
            if "mask" in name and isinstance(entry, torch.Tensor) and entry.ndim == 2:
                yield from (Rule(name, is_shifted, ignored=0) for is_shifted in (self._shifts, not self._shifts))
        mask = getattr(microbatch.get("attention_mask"), "shape", None)
        for name in sorted(integers.keys() - {"attention_mask"}, key=lambda name: (not _is_label(name), name)):
            shifts = (self._shifts, not self._shifts) if integers[name].ndim > 1 else (False,)
            # Labels mark their own padding. A loss that scores the inputs must take it from the mask.
            masks = (not _is_label(name), _is_label(name)) if integers[name].shape == mask else (False,)
            for is_masked, is_shifted, ignored in product(masks, shifts, self._ignored):
                yield Rule(name, is_shifted, is_masked, ignored)


class Weights:
    """The weights of one call's microbatches.

    Args:
        counts: Of this replica's microbatches.
        totals: Over all replicas.
        total: What the caller gave in place of the total.
        microbatches: Their number over all replicas.
    """

    def __init__(
        self, counter: Counter, counts: Sequence[Counts], totals: Counts, total: float | None, microbatches: int
    ) -> None:
        self._counter, self._counts, self._totals, self._total = counter, counts, totals, total
        self._microbatches, self._matters = microbatches, microbatches > 1 or total is not None
        self._rules = [rule for rule in counts[0] if rule in totals] if counts else []
        self._given: dict[int, float] = {}

    def observer(self, microbatch: Batch) -> LossObserver | None:
        """The loss is watched until the rules that it may follow all give the same weights."""
        if self._rules == [GIVEN] or not self._matters:
            return None
        is_known = frozenset(microbatch) in self._counter.learned
        return None if is_known and len({self._totals[rule] for rule in self._rules}) == 1 else LossObserver()

    def weigh(self, number: int, microbatch: Batch, seen: LossObserver | None) -> float:
        if seen is not None:
            self._learn(number, microbatch, seen)
        if not self._rules or any(self._weight(earlier) != weight for earlier, weight in self._given.items()):
            raise ConfigError(INCONSISTENT)
        self._given[number] = self._weight(number)
        return self._given[number]

    @property
    def is_empty(self) -> bool:
        """Whether the loss is a mean over nothing."""
        return self._total is None and bool(self._rules) and not self._totals[self._rules[0]]

    @property
    def excess(self) -> float:
        """How far this replica's weights are from its share of the total. Over all replicas it must be nothing."""
        if self._total is not None or self.is_empty or self._rules[:1] in ([], [NO_MEAN]):
            return 0.0
        return sum(self._given.values()) - len(self._counts) / self._microbatches

    def _learn(self, number: int, microbatch: Batch, seen: LossObserver) -> None:
        counts = {rule: self._counts[number][rule] for rule in self._rules}
        first, *others = terms = self._counter.followed(counts, microbatch, seen)
        if not all(terms):
            raise ConfigError(f"The loss weighs or ignores its targets in a way that cannot be foreseen. {_REMEDY}")
        for rules in others:
            if not any(math.isclose(self._weight(number, first[0]), self._weight(number, rule)) for rule in rules):
                raise ConfigError(
                    "The loss adds up means over different items, so no weighing of microbatches gives the batch's "
                    "loss. Pass microbatches=1 with one replica, or count= to weigh all its terms by one number."
                )
        self._rules = list(dict.fromkeys(rule for rules in terms for rule in rules))
        if not others:  # A loss of several terms is watched in each batch.
            self._counter.learned[frozenset(microbatch)] = self._rules

    def _weight(self, number: int, rule: Rule | None = None) -> float:
        rule = rule or self._rules[0]
        if rule == NO_MEAN:
            return 1.0
        count = self._counts[number][rule]
        return count and count / (self._totals[rule] if self._total is None else self._total)


def add_up(counts: Sequence[Counts]) -> Counts:
    """By the rules that all have in common."""
    shared = [rule for rule in counts[0] if all(rule in each for each in counts)] if counts else []
    return {rule: sum(each[rule] for each in counts) for rule in shared}


def _repeats(scored: torch.Tensor, targets: torch.Tensor) -> bool:
    """A model that predicts each target in several streams, as ProphetNet does, averages over a multiple of them."""
    return torch.equal(scored, targets.repeat(max(1, len(scored) // max(1, len(targets)))))


def _has_shape_of(rule: Rule, microbatch: Batch, mean: Mean) -> bool:
    """Where a row's first label is ignored anyway, only the ignored labels' places tell of a shift."""
    targets = microbatch[rule.key].cpu().long()
    if rule.is_masked and rule.ignored is not None:
        targets = targets.masked_fill(microbatch["attention_mask"].cpu() == 0, rule.ignored)
    forms = [targets]
    if rule.is_shifted and rule.ignored is not None:
        forms = [targets[:, 1:], torch.cat([targets[:, 1:], torch.full_like(targets[:, :1], rule.ignored)], 1)]
    return any(torch.equal(form.flatten(), mean.targets) for form in forms)


def _is_among(count: float, divisors: Sequence[float]) -> bool:
    """A divisor is often kept from zero, by a clamp or a small addend."""
    return any(math.isclose(each, count, abs_tol=1e-3) or (count, each) == (0, 1) for each in divisors)


def _is_label(name: str) -> bool:
    return "label" in name or "target" in name


def _is_index(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.ndim > 0 and entry.dtype in (torch.int64, torch.int32)
