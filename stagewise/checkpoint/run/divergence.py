"""Keeping weights that have diverged out of a run."""

from collections.abc import Sequence

from stagewise.checkpoint.audit.finiteness import NonFinite, find_non_finite, find_on_all_ranks
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.state.shards import LocalShard
from stagewise.errors import NonFiniteError
from stagewise.names import summarize_names


class DivergenceGuard:
    """Remembers, alike on all ranks, which tensors the run has always had a NaN or an infinity in."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self.accepted: frozenset[str] | None = None
        """``None`` until the run's weights are first seen."""

    def needs_agreement(self, shards: Sequence[LocalShard]) -> bool:
        """Whether ``check`` has anything to do for this rank. It is not collective."""
        return self.accepted is None or bool(find_non_finite(shards).diverged(self.accepted))

    def check(self, shards: Sequence[LocalShard], when: str) -> NonFinite:
        """Raise on all ranks if the weights have diverged."""
        found = find_on_all_ranks(self._collectives, shards)
        if diverged := found.diverged(self.accepted):
            raise NonFiniteError(
                f"the run has diverged: {when}, there is NaN or infinity in {summarize_names(diverged)}. These weights "
                "are not saved, and the run's checkpoints are as they were. Resume with other settings, such as a "
                "lower learning rate. To study the weights, write them to a new folder with stagewise.save()."
            )
        self.accepted = found.names | (self.accepted or frozenset())
        return found
