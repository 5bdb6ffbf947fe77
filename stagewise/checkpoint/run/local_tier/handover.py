"""Moving snapshots off nodes that a job is about to go on without. They may have the only copy of a file."""

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.run.local_tier.disk import LocalDisk
from stagewise.checkpoint.run.local_tier.nodes import Nodes
from stagewise.checkpoint.run.local_tier.peer_copy import copy_to_peers
from stagewise.checkpoint.run.step_folders import address_of
from stagewise.checkpoint.storage import PathLike, open_store


def hand_over_snapshots(folder: PathLike, local_folder: PathLike, staying_ranks: int) -> None:
    """Copy to the nodes of the first ranks each file of the run's snapshots that they lack. It is collective.

    Args:
        folder: The run's shared folder. Nothing in it is read or changed.
        local_folder: As for ``Checkpointer``.
        staying_ranks: How many of the first ranks stay in the job.
    """
    ranks = Collectives()
    disk = LocalDisk(local_folder, address_of(open_store(folder)))
    beside = Nodes.discover(ranks, disk.folder).ranks_beside(ranks.rank)
    for name in sorted(set().union(*ranks.all_gather(disk.names()))):
        snapshot = disk.snapshot(name)
        intact = snapshot.intact_files(beside.index(ranks.rank), len(beside))
        on_lower_ranks: set[str] = set()
        for files in ranks.all_gather(intact)[: ranks.rank]:
            on_lower_ranks.update(file.name for file in files)
        to_send = [file for file in intact if file.name not in on_lower_ranks and ranks.rank >= staying_ranks]
        copy_to_peers(ranks, lambda rank: rank % staying_ranks, snapshot, to_send)
