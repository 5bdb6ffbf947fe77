"""Random state that follows from the job's seed."""

import secrets

import torch
import xxhash

from stagewise.checkpoint import Collectives


def shared_seed(configured: int | None) -> int:
    """The configured seed, or a random one that all ranks share."""
    return configured if configured is not None else Collectives().broadcast(secrets.randbits(63))


def reseed(*facts: int | str) -> None:
    """Seed the CPU's and the devices' generators from ``facts``. Different facts give unrelated streams."""
    torch.manual_seed(xxhash.xxh3_64_intdigest(repr(facts).encode()) >> 1)
