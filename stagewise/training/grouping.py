"""How many microbatches a batch becomes, and which rows go together. Costs are in positions."""

import math
from bisect import bisect_left
from collections.abc import Sequence

_MICROBATCHES_A_RANK = 4


def overhead_on(device_type: str) -> int:
    """A microbatch reads all weights and adds to all gradients, which takes about as long as this many positions."""
    return 64 if device_type == "cpu" else 512


def fewest_microbatches(pp_degree: int) -> int:
    """With fewer, the first stage would keep the activations of more than a quarter of the batch."""
    return _MICROBATCHES_A_RANK * pp_degree if pp_degree > 1 else 1


def microbatch_count(positions: int, pp_degree: int, overhead: int) -> int:
    """A step takes ``(count + pp_degree - 1) * (positions / count + overhead)``, and this count makes that least."""
    return max(fewest_microbatches(pp_degree), round(math.sqrt(positions * (pp_degree - 1) / overhead)))


def group_by_length(lengths: Sequence[int], count: int, overhead: int, most: int) -> list[list[int]]:
    """Groups of rows, at most ``most``, of which each costs its rows times its longest row, and the overhead.

    No group is dearer than it must be for ``count`` groups, since the dearest holds up the pipeline. Within that limit
    the sum is least. The cheapest come first and last, where the other stages wait for them.
    """
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    longest = [lengths[row] for row in rows]

    def fullest(limit: int) -> list[int]:
        starts = [0]
        while (end := starts[-1] + max(1, limit // longest[starts[-1]])) < len(rows):
            starts.append(end)
        return starts

    limits = range(longest[0], len(rows) * longest[0] + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: len(fullest(limit)) <= min(count, most))]
    while len(ends := _cheapest_ends(longest, limit, overhead)) > most:
        overhead *= 2
    groups = [sorted(rows[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    groups.sort(key=lambda group: len(group) * max(lengths[row] for row in group))
    return groups[::2] + groups[1::2][::-1]


def _cheapest_ends(longest: Sequence[int], limit: int, overhead: int) -> list[int]:
    """``longest`` falls, so a group is as long as its first row."""
    cost, next_start = [0] * (len(longest) + 1), [0] * len(longest)
    for start in reversed(range(len(longest))):
        ends = range(start + 1, min(len(longest), start + limit // longest[start]) + 1)
        cost[start], next_start[start] = min(
            ((end - start) * longest[start] + overhead + cost[end], end) for end in ends
        )
    found = [next_start[0]]
    while found[-1] < len(longest):
        found.append(next_start[found[-1]])
    return found
