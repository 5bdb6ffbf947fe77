"""What the ranks tell each other before a call runs, and the check that the stages of a replica got the same batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from stagewise._torch import tree_leaves
from stagewise.errors import ConfigError
from stagewise.names import summarize_names
from stagewise.pipeline.autoforward.placeholder import PLAIN
from stagewise.training.counting import Counts
from stagewise.training.ranks import Ranks


class Intent(NamedTuple):
    """One rank's view of a call."""

    call: str
    digests: Mapping[str, int]
    """Of the batch's entries."""
    seed: int
    keys: Sequence[frozenset[str]] = ()
    """Of each microbatch."""
    counts: Counts | None = None
    """From the last stage."""
    total: float | None = None


def digests_of(batches: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    hashes: dict[str, xxhash.xxh3_64] = {}
    for number, batch in enumerate(batches):
        for name, entry in batch.items():
            digest = hashes.setdefault(name, xxhash.xxh3_64())
            for leaf in tree_leaves(entry):
                if isinstance(leaf, torch.Tensor):
                    if leaf.is_meta:
                        raise ConfigError(f"{name!r} is on the meta device. Give every stage the batch's values.")
                    digest.update(repr((number, leaf.dtype, leaf.shape)).encode())
                    flat = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                    digest.update(flat.view(torch.uint8).numpy().data)
                else:
                    digest.update(repr(leaf if isinstance(leaf, PLAIN) else type(leaf).__name__).encode())
    return {name: digest.intdigest() for name, digest in hashes.items()}


def agree(intent: Intent, ranks: Ranks, last_rank: int) -> list[Intent]:
    """Return, for each replica, the intent of its last stage with the seed of its first. Every rank raises alike."""
    intents = ranks.world.all_gather(intent)
    for rank, other in enumerate(intents):
        if other.call != intents[0].call:
            raise ConfigError(f"Rank 0 called {intents[0].call}, and rank {rank} {other.call}. Make the same calls.")
        if other.total != intents[0].total:
            raise ConfigError(
                f"num_items_in_batch is {intents[0].total} on rank 0 and {other.total} on rank {rank}. "
                "Give every rank the count over all replicas."
            )
    replicas = []
    for grid in ranks.grid.tolist():
        first, *others = (rank for pipeline in grid for rank in pipeline)
        for rank in others:
            if differing := intents[first].digests.items() ^ intents[rank].digests.items():
                raise ConfigError(
                    f"Ranks {first} and {rank} are stages of one model, and their batches differ in "
                    f"{summarize_names({name for name, _ in differing})}. Pass the whole batch on every stage: shard "
                    "the data by pipe.dp_rank and pipe.dp_degree, not by rank, and seed its shuffling alike."
                )
        replicas.append(intents[grid[0][last_rank]]._replace(seed=intents[first].seed))
    return replicas
