"""Keeping weights that have diverged out of a run: they are neither saved nor resumed."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from stagewise.checkpoint.audit.finiteness import NonFinite, find_non_finite, find_on_all_ranks, recorded_non_finite
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.load.exclusion import Exclusion
from stagewise.checkpoint.state.items import MODEL_KINDS, Item
from stagewise.checkpoint.state.shards import LocalShard, local_shards
from stagewise.errors import NonFiniteError
from stagewise.names import summarize_names


class DivergenceGuard:
    """Remembers, alike on all ranks, which tensors the run has always had a NaN or an infinity in."""

    def __init__(self, collectives: Collectives, items: Callable[[], list[Item]]) -> None:
        self._collectives = collectives
        self._items = items
        self.accepted: frozenset[str] | None = None
        """``None`` until the run's weights are first seen."""

    def looks_sound(self) -> bool:
        """Whether this rank's live weights need no ``check``. It is not collective, and so raises nothing."""
        with contextlib.suppress(Exception):
            return self.accepted is not None and not find_non_finite(self._weights()).diverged(self.accepted)
        return False

    def check_live(self) -> None:
        with self._collectives.all_or_none("collecting the state"):
            weights = self._weights()
        self.check(weights, "by now")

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

    def after_load(self, provenance: Mapping[str, Any], exclude: Collection[str]) -> frozenset[str]:
        """Judge later weights by those that were just loaded. Returns the names of the ones that had diverged."""
        exclusion, found = Exclusion(exclude), NonFinite()
        accepted = accepted_in(provenance)
        if accepted is None and Role.MODEL not in exclusion.roles:
            with self._collectives.all_or_none("collecting the state"):
                weights = self._weights(exclusion)
            found = find_on_all_ranks(self._collectives, weights)
            accepted = found.names
        self.accepted = None if exclude else accepted
        return found.never_meant

    def _weights(self, exclusion: Exclusion | None = None) -> list[LocalShard]:
        weights = [item for item in self._items() if item.kind in MODEL_KINDS]
        return local_shards(item for item in weights if not (exclusion and exclusion.covers(item.name)))


def accepted_in(provenance: Mapping[str, Any]) -> frozenset[str] | None:
    """What a step has that is not finite. ``None`` unless it passed this check, as all that name their launch did."""
    return recorded_non_finite(provenance) if "launch" in provenance else None
