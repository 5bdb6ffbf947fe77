"""Which ranks hold each key, and which of its shards. Every check and the plan start from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stagewise.checkpoint.format.index import STATE_PREFIX, Shape
from stagewise.checkpoint.format.subclasses.entries import outer_name
from stagewise.checkpoint.state.items import MODEL_KINDS, Kind
from stagewise.checkpoint.state.shards import ShardInfo

Copy = tuple[int, int]
"""A rank, and the position of a shard among that rank's."""

Holder = tuple[int, int]
"""A rank, and one of its model parts."""


@dataclass(slots=True)
class KeyHolders:
    """Who holds one name."""

    first: ShardInfo
    shards: dict[tuple[Shape, Shape], list[Copy]] = field(default_factory=dict)
    """The copies of each box, in rank order."""
    uniform: bool = True
    """Whether all holders give it the same role, dtype, shape and place in a nested dict."""

    @property
    def copies(self) -> list[Copy]:
        return [copy for copies in self.shards.values() for copy in copies]


class HolderIndex:
    def __init__(self, infos: Sequence[Sequence[ShardInfo]], ties: Iterable[Sequence[str]] = ()) -> None:
        self.infos = infos
        self.keys: dict[str, KeyHolders] = {}
        self.model_names: dict[Holder, frozenset[str]] = {}
        """The model keys of each part."""
        self.replica_group: dict[Holder, frozenset[str]] = {}
        """Equal for the parts that are replicas or shards of one stage."""
        self._known_sets: dict[frozenset[str], frozenset[str]] = {}
        twins: set[tuple[str, str]] = set()
        for rank, own in enumerate(infos):
            self._add(rank, own)
            in_model = [info for info in own if info.kind in MODEL_KINDS]
            self._add_parts(rank, in_model)
            twins.update((c.twin_of, c.name) for c in in_model if c.twin_of and c.twin_of != c.name)
        self.ties = _merge_groups([*ties, *sorted(twins)])
        self.stored_as = self._find_aliases()
        """For each name that is a second name of another's bytes, that other name."""

    def info(self, copy: Copy) -> ShardInfo:
        return self.infos[copy[0]][copy[1]]

    def holder(self, copy: Copy) -> Holder:
        return copy[0], self.info(copy).part

    def _add(self, rank: int, infos: Sequence[ShardInfo]) -> None:
        keys = self.keys
        for position, info in enumerate(infos):
            name, kind, _, dtype, shape, offsets, sizes, _, path, _, _ = info
            key = keys.get(name)
            if key is None:
                key = keys[name] = KeyHolders(info)
            first = key.first
            if shape != first.shape or dtype is not first.dtype or kind is not first.kind or path != first.path:
                key.uniform = False
            key.shards.setdefault((offsets, sizes), []).append((rank, position))

    def _add_parts(self, rank: int, in_model: list[ShardInfo]) -> None:
        for part in {info.part for info in in_model}:
            own = [info for info in in_model if info.part == part]
            self.model_names[rank, part] = self._names(own)
            # Parameters are shown to agree, so they vouch for a replica. A part with none goes by its whole rank.
            self.replica_group[rank, part] = self._names([c for c in own if c.kind is Kind.PARAMETER] or in_model)

    def _names(self, infos: list[ShardInfo]) -> frozenset[str]:
        """Equal sets are one object, which compares at once."""
        names = frozenset([outer_name(info.name) for info in infos])
        return self._known_sets.setdefault(names, names)

    def _find_aliases(self) -> dict[str, str]:
        first_of = {name: tie[0] for tie in self.ties for name in tie}
        families: dict[str, list[str]] = {tie[0]: [n for n in tie if n in self.keys] for tie in self.ties}
        for name, key in self.keys.items():
            parameter = key.first.parameter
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
        key = self.keys[name]
        return key.first.dtype, key.first.shape, key.shards.keys()


def _merge_groups(groups: Iterable[Sequence[str]]) -> tuple[tuple[str, ...], ...]:
    merged: list[tuple[str, ...]] = []
    for group in groups:
        touching = [tie for tie in merged if not set(tie).isdisjoint(group)]
        joined = tuple(dict.fromkeys([*(name for tie in touching for name in tie), *group]))
        merged = [tie for tie in merged if tie not in touching] + [joined]
    return tuple(merged)
