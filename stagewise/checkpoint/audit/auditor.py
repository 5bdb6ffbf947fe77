"""The audit as a collective: each rank reports, the coordinator checks, and the plan is kept for the next save."""

from collections.abc import Sequence

from stagewise.checkpoint.audit import checks
from stagewise.checkpoint.audit.holders import HolderIndex
from stagewise.checkpoint.audit.write_plan import Assignment, WritePlan
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.state.fingerprint import fingerprint
from stagewise.checkpoint.state.shards import LocalShard, ShardInfo
from stagewise.errors import ConfigError, LayoutError
from stagewise.names import printable
from stagewise.pipeline.layout import Layout


def audit_shards(infos: Sequence[Sequence[ShardInfo]], layout: Layout | None) -> WritePlan:
    """Check ownership and completeness, and plan the save."""
    index = HolderIndex(infos, layout.ties if layout else ())
    if layout:
        checks.check_ownership(index, layout)
    checks.check_optimizer_names(index)
    checks.check_uniformity(index)
    checks.check_nesting(index)
    checks.check_completeness(index, layout)
    return WritePlan(index)


def take_fingerprints(shards: Sequence[LocalShard], assignment: Assignment) -> list[bytes]:
    return [
        b"".join([_fingerprint(shards[position], all_on_host) for position in positions])
        for positions, all_on_host in assignment.fingerprint
    ]


def _fingerprint(shard: LocalShard, all_on_host: bool) -> bytes:
    try:
        return fingerprint(shard.value, all_on_host)
    except Exception as error:
        if shard.info.dtype:
            raise
        raise ConfigError(
            f"{printable(shard.info.name)} holds a value that cannot be compared between ranks ({error}). "
            "Save plain data: numbers, strings, bytes, lists, dicts, tensors or NumPy arrays."
        ) from error


class Auditor:
    """Audits the saves of one group of ranks."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._passed: tuple[list[ShardInfo], Layout | None] | None = None
        self._assignment = Assignment()
        self.plan: WritePlan | None = None
        """The plan in force, on the coordinator."""

    def check_names(self, shards: Sequence[LocalShard], layout: Layout | None) -> Assignment:
        """Check ownership and completeness, unless no rank's names or shapes changed since they last passed."""
        collectives, infos = self._collectives, [shard.info for shard in shards]
        if not collectives.max(self._passed != (infos, layout)):
            return self._assignment

        self._passed = self.plan = None
        reports = collectives.gather((infos, layout.stages if layout else None))
        with collectives.coordinator_decides("the audit"):
            if others := [rank for rank, (_, stages) in enumerate(reports) if stages != reports[0][1]]:
                raise LayoutError(
                    f"ranks 0 and {others[0]} passed different layouts. Plan once, from the unsplit model."
                )
            if collectives.is_coordinator:
                self.plan = audit_shards([own for own, _ in reports], layout)
        self._assignment = collectives.scatter(self.plan.assignments if self.plan else [])
        self._passed = infos, layout
        return self._assignment


def check_agreement(
    collectives: Collectives, shards: Sequence[LocalShard], assignment: Assignment, plan: WritePlan | None
) -> None:
    """Show that each copy that will not be written equals the one that will. ``plan`` is the coordinator's."""
    with collectives.all_or_none("taking fingerprints"):
        own = take_fingerprints(shards, assignment)
    fingerprints = collectives.gather(own)
    with collectives.coordinator_decides("the audit"):
        if plan and (finding := plan.check_agreement(fingerprints)):
            raise finding
