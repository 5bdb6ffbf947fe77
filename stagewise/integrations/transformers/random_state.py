"""The random state of a run, so that a resumed one samples, collates and drops out as the unbroken one would."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

Generators = Mapping[str, Any]
"""As in the stock trainer's ``rng_state.pth``. A pipeline seeds the device's generator from the host's."""


def get_generators() -> Generators:
    return {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}


def set_generators(state: Generators) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])


class RandomState:
    """The generators at three moments: the epoch's start, the last call of the collator, and the save.

    A sampler may draw its order at the first. The second counts because accelerate collates one batch ahead, so the
    batch that follows a save was drawn before it.
    """

    def __init__(self) -> None:
        self._moments: dict[str, Generators] = {}
        self._saved: dict[str, Generators] = {}
        self._is_replaying = False

    def state_dict(self) -> dict[str, Generators]:
        return {**self._moments, "save": get_generators()}

    def load_state_dict(self, state: Mapping[str, Generators]) -> None:
        self._saved, self._is_replaying = dict(state), False

    def begin_epoch(self, is_resumed_within: bool) -> None:
        if is_resumed_within and "epoch" in self._saved:
            set_generators(self._saved["epoch"])
            self._is_replaying = "collator" in self._saved
        self._moments = {"epoch": get_generators()}

    def collate(self, collator: Callable[[Any], Any], samples: Any) -> Any:
        """In place of the collator of a loader that skips batches without collating them, and has no workers."""
        is_first, self._is_replaying = self._is_replaying, False
        if is_first:
            set_generators(self._saved["collator"])
        self._moments["collator"] = get_generators()
        batch = collator(samples)
        if is_first:
            self.restore()
        return batch

    def restore(self) -> None:
        """Put back the generators of the save, once."""
        saved, self._saved = self._saved, {}
        if "save" in saved:
            set_generators(saved["save"])
