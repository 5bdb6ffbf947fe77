"""Cutting a sequence of costs into consecutive runs of nearly equal cost."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate


def balance(costs: Sequence[int], count: int) -> list[range]:
    """Cut ``costs`` into ``count`` runs, none empty, so that the dearest is as cheap as it can be.

    Among the cuts that achieve this, take the most even one: that with the least sum of squares.
    """
    totals = [0, *accumulate(costs)]
    limit = _least_limit(totals, count)
    # For each end of a prefix that the runs so far can cover: its sum of squares, and where its runs end.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for remaining in reversed(range(count)):
        longer: dict[int, tuple[int, tuple[int, ...]]] = {}
        for start, (squares, ends) in best.items():
            for end in range(start + 1, min(_reach(totals, start, limit), len(costs) - remaining) + 1):
                candidate = squares + (totals[end] - totals[start]) ** 2
                if end not in longer or candidate <= longer[end][0]:
                    longer[end] = candidate, (*ends, end)
        best = longer
    ends = best[len(costs)][1]
    return [range(ends[run], ends[run + 1]) for run in range(count)]


def _least_limit(totals: Sequence[int], count: int) -> int:
    def suffices(limit: int) -> bool:
        end = 0
        for _ in range(count):
            end = _reach(totals, end, limit)
        return end == len(totals) - 1

    return bisect_left(range(totals[-1] + 1), True, key=suffices)


def _reach(totals: Sequence[int], start: int, limit: int) -> int:
    """The end of the longest run from ``start`` that costs at most ``limit``."""
    return bisect_right(totals, totals[start] + limit) - 1
