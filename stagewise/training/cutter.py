"""From the batch of a call to its microbatches."""

import math

from torch import nn

from stagewise.training.grouping import fewest_microbatches, group_by_length, microbatch_count, overhead_on
from stagewise.training.microbatches import Batch, cut, has_time_first, main_input
from stagewise.training.padding import needed_spans, trimmed
from stagewise.training.ranks import Ranks


class Cutter:
    """Cuts a batch into equal runs of rows, or if it has padding to trim, into groups of rows of like length.

    Args:
        most: The number of microbatches that the user or the schedule allows, if either sets one.
        sides: Those on which padding is trimmed.
    """

    def __init__(
        self, model: nn.Module, first_argument: str | None, ranks: Ranks, most: int | None, sides: frozenset[str]
    ) -> None:
        self._first_argument, self._ranks, self._most = first_argument, ranks, most
        self._config, self._has_time_first = getattr(model, "config", None), has_time_first(model)
        self._sides = sides if ranks.tp_degree == 1 else frozenset()  # Sequence parallelism needs lengths that divide.
        self._overhead = overhead_on(ranks.device.type)

    def microbatches(self, batches: list[Batch], is_in_lockstep: bool) -> list[Batch]:
        """Several batches are the user's own microbatches. Replicas in lockstep must all have the same number."""
        count = None
        if len(batches) == 1 and is_in_lockstep and self._ranks.dp_degree > 1:
            rows = len(main_input(batches[0], self._first_argument))
            count = max(1, -self._ranks.world.max(-min(self._even_count(batches[0]), rows)))
        with self._ranks.world.all_or_none("cutting the batch"):
            if len(batches) == 1:
                if count is None and (spans := needed_spans(batches[0], self._sides)):
                    return self._grouped(batches[0], spans)
                count = count or self._even_count(batches[0])
                batches = cut(batches[0], count, self._first_argument, self._config, self._has_time_first)
            return [self._trimmed(batch) for batch in batches if len(main_input(batch, self._first_argument))]

    def _even_count(self, batch: Batch) -> int:
        """Microbatches of unequal size hold each other up, so a chosen count follows from a whole number of rows."""
        main, fewest = main_input(batch, self._first_argument), fewest_microbatches(self._ranks.pp_degree)
        if self._most or main is not batch.get("input_ids"):
            return self._most or fewest
        size = round(len(main) / microbatch_count(main.numel(), self._ranks.pp_degree, self._overhead))
        return max(fewest, math.ceil(len(main) / max(1, size)))

    def _grouped(self, batch: Batch, spans: list[range]) -> list[Batch]:
        lengths = [len(span) for span in spans]
        count = self._most or microbatch_count(sum(lengths), self._ranks.pp_degree, self._overhead)
        groups = group_by_length(lengths, count, self._overhead, self._most or len(lengths))
        return [trimmed(batch, rows, spans) for rows in groups]

    def _trimmed(self, batch: Batch) -> Batch:
        spans = needed_spans(batch, self._sides)
        return trimmed(batch, range(len(spans)), spans) if spans else batch
