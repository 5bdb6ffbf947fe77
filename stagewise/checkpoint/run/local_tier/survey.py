"""What earlier launches have left on the nodes."""

import logging
from typing import NamedTuple

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.run.local_tier.lineage import Lineage, LineageFile, SnapshotName
from stagewise.checkpoint.run.local_tier.tier import LocalTier
from stagewise.errors import CorruptCheckpointError
from stagewise.names import summarize_names

logger = logging.getLogger("stagewise")


class Survey(NamedTuple):
    lineage: Lineage | None
    damage: CorruptCheckpointError | None
    """Why there is no telling which snapshots count."""
    seen: set[SnapshotName]
    """All that may have been finished, whether they count or not."""
    counting: list[SnapshotName]
    """Those that belong to the run as it stands, oldest first."""
    for_shared: set[SnapshotName]
    """Those that a ``save`` wrote, and so were meant for the shared folder too."""

    def require_a_record(self, newest_shared: int) -> None:
        newest = max((name.step for name in self.seen), default=-1)
        if self.damage and newest > newest_shared:
            raise CorruptCheckpointError(
                f"{self.damage} So it is unknown whether the nodes' snapshot of step {newest} is this run's. Nothing "
                "was changed. Restore the file, or delete it to go on without the snapshots."
            )


def survey(collectives: Collectives, record: LineageFile, tier: LocalTier | None) -> Survey:
    """It is collective, and changes nothing."""
    lineage, damage = None, None
    try:
        lineage = collectives.on_coordinator("looking for snapshots", record.read)
    except CorruptCheckpointError as error:
        damage = error
    sightings = tier.sightings(lineage) if tier else set()
    seen = {each.name for each in sightings} - {each.name for each in sightings if each.is_unfinished}
    counting = []
    if lineage:
        launch = lineage.launch
        counting = sorted(filter(lineage.includes, seen), key=lambda name: (name.step, name.launch == launch, name))
    if collectives.is_coordinator and (others := seen.difference(counting)):
        names = summarize_names(map(str, others))
        logger.info("Snapshots of another run or of an earlier launch do not count: %s.", names)
    return Survey(lineage, damage, seen, counting, {each.name for each in sightings if each.is_for_shared})
