"""All ranks' claims, sorted by name. Every check and the plan start from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stagewise.checkpoint.audit.claims import Claim
from stagewise.checkpoint.format.contents import STATE_PREFIX, Shape
from stagewise.checkpoint.state import Kind

Copy = tuple[int, int]
"""A rank, and the position of a claim among that rank's."""

Holder = tuple[int, int]
"""A rank, and one of its model parts."""

MODEL_KINDS = (Kind.PARAMETER, Kind.BUFFER)


@dataclass(slots=True)
class Holding:
    """Who holds one name."""

    first: Claim
    shards: dict[tuple[Shape, Shape], list[Copy]] = field(default_factory=dict)
    """The copies of each box, in rank order."""
    uniform: bool = True
    """Whether all holders give it the same role, dtype and shape."""

    @property
    def copies(self) -> list[Copy]:
        return [copy for copies in self.shards.values() for copy in copies]


class Census:
    def __init__(self, claims: Sequence[Sequence[Claim]], ties: Iterable[Sequence[str]] = ()) -> None:
        self.claims = claims
        self.holdings: dict[str, Holding] = {}
        self.model_names: dict[Holder, frozenset[str]] = {}
        """The model keys of each part. Parts with equal sets are replicas or shards of one stage."""
        twins: set[tuple[str, str]] = set()
        known_sets: dict[frozenset[str], frozenset[str]] = {}
        for rank, own in enumerate(claims):
            self._enter(rank, own)
            by_part: dict[int, list[str]] = {}
            for claim in own:
                if claim.kind in MODEL_KINDS:
                    by_part.setdefault(claim.part, []).append(claim.name)
                    if claim.twin_of and claim.twin_of != claim.name:
                        twins.add((claim.twin_of, claim.name))
            for part, names in by_part.items():
                self.model_names[rank, part] = known_sets.setdefault(frozenset(names), frozenset(names))
        self.ties = _merge_groups([*ties, *sorted(twins)])
        self.stored_as = self._find_aliases()
        """For each name that is a second name of another's bytes, that other name."""

    def claim(self, copy: Copy) -> Claim:
        return self.claims[copy[0]][copy[1]]

    def holder(self, copy: Copy) -> Holder:
        return copy[0], self.claim(copy).part

    def _enter(self, rank: int, claims: Sequence[Claim]) -> None:
        holdings = self.holdings
        for position, claim in enumerate(claims):
            holding = holdings.get(claim.name)
            if holding is None:
                holding = holdings[claim.name] = Holding(claim)
            first = holding.first
            if claim.shape != first.shape or claim.dtype != first.dtype or claim.kind is not first.kind:
                holding.uniform = False
            holding.shards.setdefault((claim.offsets, claim.sizes), []).append((rank, position))

    def _find_aliases(self) -> dict[str, str]:
        first_of = {name: tie[0] for tie in self.ties for name in tie}
        families: dict[str, list[str]] = {tie[0]: [n for n in tie if n in self.holdings] for tie in self.ties}
        for name, holding in self.holdings.items():
            parameter = holding.first.parameter
            if parameter in first_of and name.startswith(STATE_PREFIX):
                families.setdefault(
                    name.replace(STATE_PREFIX + parameter, STATE_PREFIX + first_of[parameter], 1), []
                ).append(name)
        # Copies that are cut into different shards cannot be compared, so both are kept.
        return {
            name: names[0]
            for names in families.values()
            for name in names[1:]
            if self._form(name) == self._form(names[0])
        }

    def _form(self, name: str) -> object:
        holding = self.holdings[name]
        return holding.first.dtype, holding.first.shape, holding.shards.keys()


def _merge_groups(groups: Iterable[Sequence[str]]) -> tuple[tuple[str, ...], ...]:
    merged: list[tuple[str, ...]] = []
    for group in groups:
        touching = [tie for tie in merged if not set(tie).isdisjoint(group)]
        joined = tuple(dict.fromkeys([*(name for tie in touching for name in tie), *group]))
        merged = [tie for tie in merged if tie not in touching] + [joined]
    return tuple(merged)
