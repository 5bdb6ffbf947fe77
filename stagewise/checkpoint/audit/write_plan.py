"""Which copy of each shard is written, and which copies must first be shown to agree with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagewise.checkpoint.audit.checks import RENUMBERED, collision, who
from stagewise.checkpoint.audit.holders import Copy, HolderIndex
from stagewise.checkpoint.state.fingerprint import FINGERPRINT_BYTES
from stagewise.checkpoint.state.items import MODEL_KINDS, Kind
from stagewise.errors import KeyCollisionError
from stagewise.names import summarize_names

_BY_RANK = "Pass state that differs by rank as per_rank, or under a key with the rank in it."
_REMEDIES = {
    Kind.PARAMETER: f"{RENUMBERED} If these ranks are replicas, they have drifted apart.",
    Kind.BUFFER: f"Buffers may differ only between replicas of one stage. Keep them equal. {_BY_RANK}",
    Kind.OPTIMIZER: "Replicas must reduce their gradients and step alike, and a parameter must have one optimizer.",
    Kind.MODULE_STATE: f"A module's extra state must be equal on its replicas. {_BY_RANK}",
    Kind.EXTRA: _BY_RANK,
    Kind.PER_RANK: _BY_RANK,
}
"""By what differs, the likeliest cause of the rest first."""


class Batch(NamedTuple):
    """Shards of one rank whose fingerprints travel, and are compared, as one string."""

    positions: list[int]
    all_on_host: bool


@dataclass
class Assignment:
    """One rank's work, as positions among its shards."""

    write: list[int] = field(default_factory=list)
    fingerprint: list[Batch] = field(default_factory=list)


class _Comparison(NamedTuple):
    """Shards that the same ranks hold. ``batches`` has each of those ranks, and which of its batches they are in."""

    names: list[str]
    batches: list[tuple[int, int]]


class WritePlan:
    """It holds as long as the ranks' names and shapes do, so it is made once for many saves."""

    def __init__(self, index: HolderIndex) -> None:
        self.index = index
        self.assignments = [Assignment() for _ in index.infos]
        self._comparisons: dict[tuple[tuple[int, ...], bool], _Comparison] = {}
        self._load = [0] * len(index.infos)
        replicated: list[list[Copy]] = []
        for name, copies in self._shards():
            info = index.info(copies[0])
            if len(copies) > 1:
                copies = self._copies_that_must_agree(copies) if info.kind in MODEL_KINDS else copies
            if len(copies) > 1:
                self._compare(name, copies)
            # Scalars stay together, or every rank would open a file and a footer for each step count.
            if len(copies) > 1 and info.nbytes and info.shape:
                replicated.append(copies)
            else:
                self._assign(copies[0])
        self.replicas: dict[Copy, list[Copy]] = {}
        """For each written copy of a replicated tensor, all the copies that are shown to equal it."""
        for copies in sorted(replicated, key=lambda copies: -index.info(copies[0]).nbytes):
            written = min(copies, key=lambda copy: self._load[copy[0]])
            self._assign(written)
            self.replicas[written] = copies
        for assignment in self.assignments:
            assignment.write.sort()

    def check_agreement(self, fingerprints: Sequence[Sequence[bytes]]) -> KeyCollisionError | None:
        """``fingerprints`` has, for each rank, one string for each batch of its assignment."""
        names: dict[str, None] = {}
        ranks: set[int] = set()
        for comparison in self._comparisons.values():
            versions = {fingerprints[rank][batch] for rank, batch in comparison.batches}
            if len(versions) == 1:
                continue
            first, ours = comparison.batches[0]
            ranks |= {first, *(r for r, b in comparison.batches if fingerprints[r][b] != fingerprints[first][ours])}
            for index, name in enumerate(comparison.names):
                span = slice(index * FINGERPRINT_BYTES, (index + 1) * FINGERPRINT_BYTES)
                if len({version[span] for version in versions}) > 1:
                    names[name] = None
        return self._disagreement(list(names), ranks) if names else None

    def _shards(self) -> list[tuple[str, list[Copy]]]:
        """Each shard to store, with its copies under any of its names."""
        index = self.index
        second_names: dict[str, list[str]] = {}
        for alias, name in index.stored_as.items():
            second_names.setdefault(name, []).append(alias)
        shards = []
        for name, key in index.keys.items():
            if name in index.stored_as:
                continue
            for box, copies in key.shards.items():
                if name in second_names:
                    copies = sorted(copies + [c for n in second_names[name] for c in index.keys[n].shards[box]])
                # More ranks than rows leaves some with an empty shard. An empty tensor is stored once.
                if all(box[1]) or (not all(key.first.shape) and box == next(iter(key.shards))):
                    shards.append((name, copies))
        return shards

    def _copies_that_must_agree(self, copies: list[Copy]) -> list[Copy]:
        index = self.index
        names = {(copy[0], index.info(copy).name) for copy in copies if not index.info(copy).twin_of}
        copies = [copy for copy in copies if (copy[0], index.info(copy).twin_of) not in names]
        if any(index.info(copy).kind is not Kind.BUFFER for copy in copies):
            return copies
        # Replicas of one stage may differ in their buffers, as in batch-norm statistics: the first one counts.
        first_replica: dict[frozenset[str], int] = {}
        return [c for c in copies if first_replica.setdefault(index.replica_group[index.holder(c)], c[0]) == c[0]]

    def _compare(self, name: str, copies: list[Copy]) -> None:
        infos = self.index.infos
        key = tuple([rank for rank, _ in copies]), all([infos[rank][position].on_host for rank, position in copies])  # noqa: C419
        if key not in self._comparisons:
            self._comparisons[key] = _Comparison([], [])
            for rank in key[0]:
                self._comparisons[key].batches.append((rank, len(self.assignments[rank].fingerprint)))
                self.assignments[rank].fingerprint.append(Batch([], key[1]))
        self._comparisons[key].names.append(name)
        for (rank, batch), (_, position) in zip(self._comparisons[key].batches, copies, strict=True):
            self.assignments[rank].fingerprint[batch].positions.append(position)

    def _assign(self, copy: Copy) -> None:
        self.assignments[copy[0]].write.append(copy[1])
        self._load[copy[0]] += self.index.info(copy).nbytes

    def _disagreement(self, names: list[str], ranks: set[int]) -> KeyCollisionError:
        index, differing = self.index, set(names)
        if differing <= set(index.stored_as.values()):
            aliases = [alias for alias, name in index.stored_as.items() if name in differing]
            return KeyCollisionError(
                f"{who(ranks)} hold different values for weights that are tied\n  {summarize_names(names + aliases)}\n"
                "A tie is stored once. Keep the copies equal with TiedWeights: broadcast() after initializing, "
                "and sum_gradients() before each optimizer step."
            )
        kinds = {index.keys[name].first.kind for name in names}
        kind = next(kind for kind in _REMEDIES if kind in kinds)
        what = "different tensors" if any(index.keys[n].first.dtype for n in names) else "different values"
        return collision(index, names, what, _REMEDIES[kind], ranks)
