"""From each stage's own layer numbers to the model's. Pure functions on names."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.key_patterns import layer_lists
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.names import fold_names, printable, split_at_layer, summarize_names
from stagewise.tools.repair.saved_stages import SavedPart


@dataclass
class StageLayers:
    """One stage: the layers that it takes from a part, and their new numbers."""

    part: SavedPart
    numbers: dict[tuple[str, int], int] = field(default_factory=dict)


def as_saved(part: SavedPart) -> StageLayers:
    """A part as one stage whose layers keep their numbers."""
    lists = layer_lists(part.names(Role.MODEL))
    return StageLayers(part, {(head, number): number for head, layers in lists.items() for number in layers})


def colliding_lists(parts: Sequence[SavedPart]) -> list[str]:
    """The lists of layers in which two parts use the same number. All others have their true numbers already."""
    seen: set[tuple[str, int]] = set()
    heads: dict[str, None] = {}
    for part in parts:
        own = set(as_saved(part).numbers)
        heads |= dict.fromkeys(sorted(head for head, _ in own & seen))
        seen |= own
    return list(heads)


def renumber(stages: Sequence[SavedPart], heads: Sequence[str], sizes: Sequence[int]) -> list[StageLayers]:
    """Count layers through the stages. A part that stands several times in ``stages`` is cut up by ``sizes``."""
    renumbered = [StageLayers(part) for part in stages]
    if sizes and (len(heads) != 1 or len(sizes) != len(stages)):
        raise ConfigError(f"--layers needs one count for each of the {len(stages)} stages, and one list of layers.")
    for head in heads:
        counts = {part.label: _layer_count(part, head) for part in stages}
        shares = list(sizes) or [_even_share(part, counts[part.label], stages) for part in stages]
        taken, total = dict.fromkeys(counts, 0), 0
        for layers, share in zip(renumbered, shares, strict=True):
            layers.numbers |= {(head, taken[layers.part.label] + step): total + step for step in range(share)}
            taken[layers.part.label] += share
            total += share
        for label, count in counts.items():
            if taken[label] != count:
                raise ConfigError(f"--layers gives {printable(label)} {taken[label]} layers, and it holds {count}.")
    return renumbered


def new_name(name: str, numbers: dict[tuple[str, int], int]) -> str:
    cut = split_at_layer(name)
    return f"{cut[0]}{numbers[cut[:2]]}{cut[2]}" if cut and cut[:2] in numbers else name


def describe(layers: StageLayers) -> tuple[str, str]:
    """A stage's layers before and after, such as ``layers.{0..15}`` and ``layers.{16..31}``."""
    old = fold_names(f"{head}{number}" for head, number in layers.numbers)
    new = fold_names(f"{head}{number}" for (head, _), number in layers.numbers.items())
    return ", ".join(old), ", ".join(new)


def _layer_count(part: SavedPart, head: str) -> int:
    layers = layer_lists(part.names(Role.MODEL)).get(head, {})
    if sorted(layers) != list(range(len(layers))):
        absent = [f"{head}{number}" for number in range(min(max(layers), 100_000)) if number not in layers]
        raise IncompleteCheckpointError(
            f"{printable(part.label)} has no {summarize_names(absent)} among its layers, so it cannot be repaired: "
            "they were lost, or they have no weights and the later layers' numbers cannot be known."
        )
    return len(layers)


def _even_share(part: SavedPart, count: int, stages: Sequence[SavedPart]) -> int:
    share, rest = divmod(count, sum(stage is part for stage in stages))
    if rest:
        raise ConfigError(
            f"the {count} layers of {printable(part.label)} do not divide evenly among its stages. "
            "Give each stage's count in pipeline order, as in --layers 3,2,2,2."
        )
    return share
