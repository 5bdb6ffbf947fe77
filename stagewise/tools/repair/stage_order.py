"""The order of the stages. It is taken from their labels only where those leave no doubt."""

import math
from collections.abc import Sequence

from stagewise.checkpoint.format.data_file import block_checksums
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.key_patterns import is_embedding, is_head
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.names import fold_numbers, printable, split_at_layer, summarize_names
from stagewise.tools.key_heuristics import absent_layers
from stagewise.tools.repair.saved_stages import RepairInput, SavedPart

PLACEMENTS = ("loop", "v")


class AmbiguousOrderError(ConfigError):
    """Only the user knows the order. ``labels`` are the stages to put in it."""

    def __init__(self, reason: str, parts: Sequence[SavedPart], placement: bool = False) -> None:
        self.reason = reason
        self.labels = [part.label for part in parts]
        also = " If ranks held several stages, pass --placement loop or v." if placement else ""
        super().__init__(
            printable(f"{reason} Give the stages from first to last, as in --order {','.join(self.labels)}.{also}")
        )


def find_part(parts: Sequence[SavedPart], word: str) -> SavedPart:
    """The part that a user means by its label, or by its number alone."""
    word = word.strip()
    for part in parts:
        if word.lower() in (part.label.lower(), f"{part.label}_".lower()):
            return part
    numbered = [part for part in parts if word.isdecimal() and part.numbers[:1] == (int(word),)]
    if len(numbered) != 1:
        raise ConfigError(printable(f"{word!r} is not one of the stages: {', '.join(part.label for part in parts)}."))
    return numbered[0]


def given_order(parts: Sequence[SavedPart], words: Sequence[str]) -> list[SavedPart]:
    ordered = [find_part(parts, word) for word in words]
    if sorted(part.label for part in ordered) != sorted(part.label for part in parts):
        labels = printable(", ".join(part.label for part in parts))
        raise ConfigError(f"--order must name each of {labels} once. To leave out a replica, use --drop.")
    return ordered


def labelled_order(source: RepairInput, parts: Sequence[SavedPart], placement: str | None) -> list[SavedPart]:
    """The order that the numbers in the labels give."""
    if len(parts) == 1 and source.kind != "prefixes":
        return list(parts)
    if not all(part.numbers for part in parts) or len(parts[0].numbers) > 2:
        raise AmbiguousOrderError("The names of the files do not tell the order of the stages.", parts)
    ordered = sorted(parts, key=lambda part: part.numbers)
    ranks = sorted({part.numbers[0] for part in parts})
    # In a rescue folder the numbers are global ranks, most of which hold shards or replicas.
    if source.kind != "rescue" and ranks != list(range(len(ranks))):
        absent = [number for number in range(min(ranks[-1], 100_000)) if number not in ranks]
        if absent == [0] and source.kind == "files":
            raise AmbiguousOrderError("The files are numbered from 1, or the first stage's is missing.", ordered)
        if not any(part not in parts for part in source.parts):
            raise IncompleteCheckpointError(
                f"{source.where} cannot be repaired: it has nothing of stage {fold_numbers(absent)}, and its layers "
                "are in none of the files. If the numbers only skip, confirm the stages with --order."
            )
    if len(ranks) in (1, len(parts)):
        return ordered
    if placement is None:
        raise AmbiguousOrderError("Ranks held several stages, which can be dealt out in two ways.", ordered, True)
    by_rank = [[part for part in ordered if part.numbers[0] == rank] for rank in ranks]
    if len({len(own) for own in by_rank}) > 1:
        raise AmbiguousOrderError("The ranks do not hold equally many stages, so one may be missing.", ordered)
    return [by_rank[rank][turn] for rank, turn in place_stages(len(ranks), len(by_rank[0]), placement)]


def place_stages(ranks: int, stages_per_rank: int, placement: str) -> list[tuple[int, int]]:
    """For each stage in order, its rank and its position on that rank."""
    return [
        (ranks - 1 - rank if placement == "v" and turn % 2 else rank, turn)
        for turn in range(stages_per_rank)
        for rank in range(ranks)
    ]


def check_ends(ordered: Sequence[SavedPart], parts: Sequence[SavedPart]) -> None:
    """An order that was not given must begin with the embedding and end with the head."""
    for end, which, belongs in ((ordered[0], "first", is_embedding), (ordered[-1], "last", is_head)):
        holders = [part for part in parts if any(map(belongs, part.names(Role.MODEL)))]
        if holders and end not in holders:
            held = summarize_names(filter(belongs, holders[0].names(Role.MODEL)))
            reason = f"By its number {end.label} is the {which} stage, but {held} is in {holders[0].label}."
            raise AmbiguousOrderError(reason, parts, placement=True)


def check_distinct(parts: Sequence[SavedPart]) -> None:
    """Replicas of one stage, taken for stages, would make a model with each layer twice."""
    by_names: dict[frozenset[str], list[SavedPart]] = {}
    for part in parts:
        by_names.setdefault(frozenset(part.names(Role.MODEL)), []).append(part)
    for names, alike in by_names.items():
        layers = [name for name in sorted(names) if split_at_layer(name) and alike[0].values[name].dtype]
        if len(alike) < 2 or not layers:
            continue
        largest, seen = max(layers, key=lambda name: math.prod(alike[0].values[name].shape)), dict[str, SavedPart]()
        for part in alike:
            if (twin := seen.setdefault(block_checksums(part.values[largest].read()), part)) is not part:
                reason = (
                    f"{twin.label} and {part.label} have the same {largest}, as replicas do. "
                    "Leave out each replica with --drop, unless they are stages that began from one seed."
                )
                raise AmbiguousOrderError(reason, parts)


def check_last_stage(ordered: Sequence[SavedPart], where: str) -> None:
    """Numbering cannot show that the last stage is gone, but a model with an embedding rarely ends in a bare layer."""
    first, last = (set(part.names(Role.MODEL)) for part in (ordered[0], ordered[-1]))
    ending = {name for name in last if not split_at_layer(name) and not is_embedding(name)}
    if any(map(is_embedding, first)) and not any(map(is_head, last)) and not ending - first:
        raise IncompleteCheckpointError(
            f"{where} seems to have lost its last stage: {printable(ordered[-1].label)} has no final norm or head. "
            "If the model does end with its layers, confirm the stages with --order or --against."
        )


def check_no_stage_is_absent(weights: Sequence[str], where: str) -> None:
    """Stages that kept their layers' numbers show an absent stage as a gap. Only the user can say that it is none."""
    if absent := absent_layers(weights):
        raise IncompleteCheckpointError(
            f"{where} seems to have lost a stage: there is no {summarize_names(absent)}. "
            "If those layers have no weights, confirm the stages with --order or --against."
        )
