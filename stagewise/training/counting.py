"""What a loss averages over. A microbatch weighs as its share of those items, so that the sum is the batch's loss.

Models differ in what they score: some shift their labels and some do not, and some mask them or ignore another index.
So the candidates are all counted, and the model's first call of a cross-entropy shows which of them it goes by.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stagewise.errors import ConfigError
from stagewise.training.microbatches import Batch, main_input

IGNORED = -100
_COMMONLY_IGNORED = (IGNORED, -1, 0, 255)
_REMEDY = "Pass count=, a function from a microbatch to the number that its loss is divided by."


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


class Scored(NamedTuple):
    """One call of a cross-entropy."""

    targets: torch.Tensor
    ignored: int
    is_mean: bool
    has_class_weights: bool


class LossObserver(TorchFunctionMode):
    """Notes the calls of torch's losses that leave items out."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Scored] = []
        self.ctc_rule: Rule | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.functional.cross_entropy, nn.functional.nll_loss, nn.functional.ctc_loss):
            bound = inspect.signature(func).bind(*args, **(kwargs or {}))
            bound.apply_defaults()
            given = bound.arguments
            if func is nn.functional.ctc_loss:
                self.ctc_rule = NO_MEAN if given["reduction"] == "sum" else ROWS
            else:
                targets, is_mean = given["target"], given["reduction"] == "mean"
                if not targets.is_floating_point():
                    targets = targets.detach().flatten().cpu()
                    self.calls.append(Scored(targets, given["ignore_index"], is_mean, given["weight"] is not None))
        return func(*args, **(kwargs or {}))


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

    def followed(self, rules: Sequence[Rule], microbatch: Batch, seen: LossObserver) -> list[Rule] | None:
        """Those of ``rules`` that explain what was seen, or ``None`` if the loss leaves out what none of them does."""
        if seen.ctc_rule is not None:
            return [seen.ctc_rule] if seen.ctc_rule in rules else None
        for call in seen.calls:
            if call.has_class_weights and call.is_mean:
                return None
            fitting = [rule for rule in rules if rule not in (ROWS, NO_MEAN) and rule.ignored in (call.ignored, None)]
            scored = call.targets[call.targets != call.ignored]
            fitting = [rule for rule in fitting if _repeats(scored, self._scored(rule, microbatch).cpu().long())]
            if fitting:
                return sorted(fitting, key=lambda rule: not self._has_shape_of(rule, microbatch, call))
        if any(call.is_mean and (call.ignored != IGNORED or (call.targets == IGNORED).any()) for call in seen.calls):
            return None
        return list(rules[:1])

    def _has_shape_of(self, rule: Rule, microbatch: Batch, call: Scored) -> bool:
        """Where a row's first label is ignored anyway, only the ignored labels' places tell of a shift."""
        targets = microbatch[rule.key].cpu().long()
        forms = [targets]
        if rule.is_shifted and rule.ignored is not None:
            forms = [
                targets[:, 1:],
                targets.roll(-1, 1).index_fill(1, torch.tensor(targets.shape[1] - 1), rule.ignored),
            ]
        return not rule.is_masked and any(torch.equal(form.flatten(), call.targets) for form in forms)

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
        yield from (ROWS, NO_MEAN)
        mask = getattr(microbatch.get("attention_mask"), "shape", None)
        for name in sorted(integers.keys() - {"attention_mask"}, key=lambda name: ("label" not in name, name)):
            shifts = (self._shifts, not self._shifts) if integers[name].ndim > 1 else (False,)
            masks = (False, True) if integers[name].shape == mask else (False,)
            for is_masked, is_shifted, ignored in product(masks, shifts, self._ignored):
                yield Rule(name, is_shifted, is_masked, ignored)


class Weights:
    """The weights of one call's microbatches.

    Args:
        counts: Of this replica's microbatches.
        totals: Over all replicas.
        total: What the caller gave in place of the total.
        matters: Whether there is more than one microbatch to weigh.
    """

    def __init__(
        self, counter: Counter, counts: Sequence[Counts], totals: Counts, total: float | None, matters: bool
    ) -> None:
        self._counter, self._counts, self._totals, self._total = counter, counts, totals, total
        self._matters = matters or total is not None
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
            rules = self._counter.followed(self._rules, microbatch, seen)
            if rules is None:
                raise ConfigError(f"The loss weighs or ignores its targets in a way that cannot be foreseen. {_REMEDY}")
            self._rules = self._counter.learned[frozenset(microbatch)] = rules
        if not self._rules or any(self._weight(earlier) != weight for earlier, weight in self._given.items()):
            raise ConfigError(f"The loss does not count the same items in each microbatch. {_REMEDY}")
        self._given[number] = self._weight(number)
        return self._given[number]

    @property
    def is_empty(self) -> bool:
        """Whether the loss is a mean over nothing."""
        return self._total is None and bool(self._rules) and not self._totals[self._rules[0]]

    def _weight(self, number: int) -> float:
        rule = self._rules[0]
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


def _is_index(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.ndim > 0 and entry.dtype in (torch.int64, torch.int32)
