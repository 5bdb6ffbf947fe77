"""Which ranks share a local folder, and which rank on another node keeps a second copy of each rank's files."""

import contextlib
import socket
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from stagewise.checkpoint.audit.write_plan import WritePlan
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.storage import LocalStore
from stagewise.errors import StorageError


class Nodes:
    """A node is the ranks that see one local folder. ``first_ranks`` has the lowest of them, for each rank."""

    def __init__(self, first_ranks: Sequence[int], hosts: Sequence[str]) -> None:
        self.first_ranks = list(first_ranks)
        self._ranks: dict[int, list[int]] = {}
        for rank, first in enumerate(first_ranks):
            self._ranks.setdefault(first, []).append(rank)
        # A host may have a folder for each rank. Skipping as many nodes as any host has leads to another host.
        order = sorted(self._ranks, key=lambda first: (hosts[first], first))
        per_host = Counter(hosts[first] for first in order)
        skip = max(per_host.values()) if len(per_host) > 1 else 1
        self._next = {first: order[(position + skip) % len(order)] for position, first in enumerate(order)}

    @classmethod
    def discover(cls, collectives: Collectives, folder: LocalStore) -> Self:
        """Each rank leaves a file in its folder and looks for the others'. It is collective."""
        prefix = f".{collectives.broadcast(uuid.uuid4().hex)}-"
        own, first = f"{prefix}{collectives.rank}", collectives.rank
        with contextlib.suppress(StorageError):  # The rank is then a node by itself, and its first snapshot says why.
            folder.make()
            folder.put(own, b"")
        collectives.max(0)
        with contextlib.suppress(StorageError):
            first = min(
                [first, *(int(name.removeprefix(prefix)) for name in folder.names() if name.startswith(prefix))]
            )
        found = collectives.all_gather((first, socket.gethostname()))
        with contextlib.suppress(StorageError):
            folder.delete(own)
        folder.remove_if_empty()
        collectives.max(0)  # No rank may remove the folder once another writes a snapshot to it.
        return cls([first for first, _ in found], [host for _, host in found])

    def ranks_beside(self, rank: int) -> list[int]:
        """All ranks of its node."""
        return self._ranks[self.first_ranks[rank]]

    def peer(self, rank: int) -> int | None:
        """``None`` if there is no other node."""
        if len(self._ranks) == 1:
            return None
        others = self._ranks[self._next[self.first_ranks[rank]]]
        return others[self.ranks_beside(rank).index(rank) % len(others)]


class ReplicaWork(NamedTuple):
    """One rank's part in storing replicated shards twice without sending them. Numbers are positions of its shards."""

    written_twice: set[int]
    """Those of its assignment that a replica on another node writes too."""
    for_others: dict[int, list[int]]
    """For each rank whose file it writes too, its own copies of the shards in that."""


def plan_replica_work(plan: WritePlan, nodes: Nodes) -> list[ReplicaWork]:
    """Each rank gets the replica that holds most of its assignment. Only copies that the audit compares count."""
    work = [ReplicaWork(set(), {}) for _ in plan.assignments]
    bytes_for_others = [0] * len(work)
    for rank, assignment in enumerate(plan.assignments):
        in_common: dict[int, dict[int, int]] = {}
        for position in assignment.write:
            name = plan.index.info((rank, position)).name
            for other, theirs in plan.replicas.get((rank, position), ()):
                if (
                    nodes.first_ranks[other] != nodes.first_ranks[rank]
                    and plan.index.info((other, theirs)).name == name
                ):
                    in_common.setdefault(other, {})[position] = theirs
        if not in_common:
            continue
        infos = plan.index.infos[rank]
        sizes = {other: sum(infos[position].nbytes for position in shards) for other, shards in in_common.items()}
        _, _, replica = min((-size, bytes_for_others[other], other) for other, size in sizes.items())
        work[rank].written_twice.update(in_common[replica])
        work[replica].for_others[rank] = list(in_common[replica].values())
        bytes_for_others[replica] += sizes[replica]
    return work
