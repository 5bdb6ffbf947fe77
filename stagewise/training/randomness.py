"""Random numbers in a pipeline's forward: dropout that differs between microbatches and replicas, and resumes."""

import contextlib
from collections.abc import Iterator

import torch
import xxhash

from stagewise.pipeline.autoforward.replay.random_state import random_state, seed_generators, set_random_state


def seed_from_generator() -> int:
    """A seed that follows from the state of torch's generator, and leaves it as it is."""
    return xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().tobytes())


def advance_generator() -> None:
    """Once in each call in which the model drew, and alike on all ranks, so that the next call has another seed."""
    torch.rand((), device="cpu")


class Draws:
    """The forwards of one call. Each has a seed of its own, and none moves the caller's generators.

    Stages draw different amounts. If that moved their generators apart, a loader that shuffles or a collator that
    masks would give each stage another batch.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self.has_drawn = False

    @contextlib.contextmanager
    def seeded(self, *facts: int) -> Iterator[None]:
        before = random_state(self._device)
        seed_generators(xxhash.xxh3_64_intdigest(repr((self._seed, *facts)).encode()) >> 1, self._device)
        seeded = random_state(self._device)
        try:
            yield
        finally:
            self.has_drawn |= random_state(self._device) != seeded
            set_random_state(before, self._device)
