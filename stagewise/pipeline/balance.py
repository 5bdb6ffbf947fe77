"""Cutting a sequence of costs into consecutive runs of nearly equal cost."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate


def balance(costs: Sequence[int], count: int, sizes: Sequence[Sequence[int]] = (), capacity: int = 0) -> list[range]:
    """Cut ``costs`` into ``count`` runs, none empty, so that the dearest is as cheap as it can be.

    Among the cuts that achieve this, take the most even one: that with the least sum of squares.

    Args:
        sizes: For each run, the room that each item would take in it. A run must stay within ``capacity``, or if no
            cut does, within the least capacity that some cut does.
    """
    totals = [0, *accumulate(costs)]
    rooms = [[0, *accumulate(each)] for each in sizes or [[0] * len(costs)] * count]

    def reach(limit: int, capacity: int, run: int, start: int) -> int:
        """The end of the longest run from ``start``. It leaves an item for each later run."""
        within = [_reach(totals, start, limit), _reach(rooms[run], start, capacity)]
        return min(*within, len(costs) - (count - 1 - run))

    def covers(limit: int, capacity: int) -> bool:
        end = 0
        for run in range(count):
            start, end = end, reach(limit, capacity, run, end)
            if end == start:
                return False
        return end == len(costs)

    capacity = max(capacity, _least(partial(covers, totals[-1]), max(room[-1] for room in rooms)))
    limit = _least(lambda limit: covers(limit, capacity), totals[-1])
    # For each end of a prefix that the runs so far can cover: its sum of squares, and where its runs end.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for run in range(count):
        longer: dict[int, tuple[int, tuple[int, ...]]] = {}
        for start, (squares, ends) in best.items():
            for end in range(start + 1, reach(limit, capacity, run, start) + 1):
                candidate = squares + (totals[end] - totals[start]) ** 2
                if end not in longer or candidate <= longer[end][0]:
                    longer[end] = candidate, (*ends, end)
        best = longer
    ends = best[len(costs)][1]
    return [range(ends[run], ends[run + 1]) for run in range(count)]


def _least(suffices: Callable[[int], bool], most: int) -> int:
    return bisect_left(range(most), True, key=suffices)


def _reach(totals: Sequence[int], start: int, limit: int) -> int:
    return bisect_right(totals, totals[start] + limit) - 1
