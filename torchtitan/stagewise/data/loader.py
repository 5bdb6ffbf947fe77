"""The loaders that the trainer iterates, and the state that a checkpoint keeps of them."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.config.job_config import DataLoader as LoaderSettings

from stagewise.errors import ConfigError, UnsupportedCheckpointError
from torchtitan.stagewise.data.reading import STATE_VERSION, Reading
from torchtitan.stagewise.data.samples import TEXT, Position, RankShare, Rounds, Sample, Samples, changed_data
from torchtitan.stagewise.data.shuffling import Order

logger = logging.getLogger("stagewise.data")

Batch = tuple[dict[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class BatchReader:
    """One rank's batches from any position."""

    samples: Samples
    share: RankShare
    settings: LoaderSettings

    def rounds(self, start: Position) -> Rounds:
        rounds = self.samples.read(start, self.share)
        depth = self.settings.num_workers * (self.settings.prefetch_factor or 2)
        return _read_ahead(rounds, depth) if depth > 0 else rounds

    def batch(self, samples: list[Sample]) -> Batch:
        tensors = {}
        for key in samples[0]:
            tensors[key] = torch.from_numpy(np.array([sample[key] for sample in samples], np.int64))
            if self.settings.pin_memory and torch.cuda.is_available():
                tensors[key] = tensors[key].pin_memory()
        labels = tensors.pop("labels")
        return tensors, labels


def _read_ahead(rounds: Rounds, depth: int) -> Rounds:
    """Each round travels with its position, so what was read but not handed out never reaches a checkpoint."""
    reader = ThreadPoolExecutor(1, "stagewise-data")
    try:
        pending = deque(reader.submit(rounds.__next__) for _ in range(depth))
        while True:
            pending.append(reader.submit(rounds.__next__))
            yield pending.popleft().result()
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


class TrainingLoader(BaseDataLoader):
    """Endless batches. The state is the same on every rank and fits any data-parallel degree and batch size."""

    def __init__(
        self, open_reader: Callable[[Reading], BatchReader], reading: Reading, order: Order, tokenizer_fingerprint: str
    ) -> None:
        self._open_reader, self._reading, self._reader = open_reader, reading, open_reader(reading)
        self._order, self._tokenizer = order, tokenizer_fingerprint
        self._position = self.samples.seek(order, 0)

    @property
    def samples(self) -> Samples:
        return self._reader.samples

    def __iter__(self) -> Iterator[Batch]:
        while True:
            with closing(self._reader.rounds(self._position)) as rounds:
                for samples, position in rounds:
                    self._advance(position)
                    yield self._reader.batch(samples)
                    if self._position is not position:  # A state was loaded in the meantime.
                        break

    def _advance(self, position: Position) -> None:
        # Epochs 2, 4, 8 and so on, or a small corpus would fill the log.
        if (position.epoch + 1).bit_length() > (self._position.epoch + 1).bit_length():
            logger.info(f"Starting epoch {position.epoch + 1} of {self.samples.name}")
        self._position = position

    def skip_to(self, samples_seen: int) -> None:
        """Go on after so many samples, counted over all ranks. A stream must be tokenized up to there."""
        if samples_seen < 0:
            raise ValueError(f"samples_seen must not be negative, but is {samples_seen}")
        self._position = self.samples.seek(self._order, samples_seen)

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        return {
            "samples": position.samples,
            "epoch": position.epoch,
            "cursor": dict(position.cursor),
            "seed": position.order.seed,
            "order": "shuffled" if position.order.shuffle else "stored",
            "data": self.samples.fingerprint,
            "tokenizer": self._tokenizer,
            "seq_len": self.samples.seq_len,
            "form": self.samples.form,
            **self._reading.state(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        if "version" not in state_dict:
            logger.warning(
                "The checkpoint's data position is upstream torchtitan's, a pickle for each rank, and is not read."
            )
            return
        if state_dict["version"] not in range(1, STATE_VERSION + 1):
            raise UnsupportedCheckpointError(
                f"The checkpoint's data position has version {state_dict['version']}, and this release reads "
                f"versions up to {STATE_VERSION}. Upgrade Stagewise."
            )
        if (reading := self._reading.as_saved(state_dict)) != self._reading:
            self._reading, self._reader = reading, self._open_reader(reading)
        self._position = self._restore({"form": TEXT} | state_dict)

    def _restore(self, state: dict[str, Any]) -> Position:
        if state["data"] != self.samples.fingerprint:
            raise changed_data(f"{self.samples.name} holds other text, or training.dataset_mode is another")
        order = Order(state["seed"], state["order"] == "shuffled")
        if order != self._order and (order.shuffle or self._order.shuffle):
            logger.warning(
                "debug.seed or training.shuffle changed since the checkpoint. The data keeps its saved order "
                f"({state['order']}, seed {order.seed}), so that no sample is repeated or skipped."
            )
        position = Position(order, state["samples"], state["epoch"], dict(state["cursor"]))
        if changes := self._changes(state):
            notice = f"{' and '.join(changes)} changed since the checkpoint."
            notice = notice[0].upper() + notice[1:] if notice.startswith("the") else notice
            position, outcome = self.samples.carry_over(position)
            logger.warning(f"{notice} {outcome}")
        return position

    def _changes(self, state: dict[str, Any]) -> list[str]:
        now = self.state_dict()
        labels = {
            "tokenizer": "the tokenizer",
            "form": "the chat template or the packing",
            "seq_len": f"training.seq_len (from {state['seq_len']} to {now['seq_len']})",
        }
        return [label for key, label in labels.items() if state[key] != now[key]]


class ValidationLoader(BaseDataLoader):
    """The same batches at every iteration, in stored order. Every rank gets as many, and all are full."""

    def __init__(self, reader: BatchReader, infinite: bool) -> None:
        self._reader, self._infinite = reader, infinite
        self._start = reader.samples.seek(Order(seed=0, shuffle=False), 0)
        if not infinite and next(reader.samples.read(self._start, reader.share))[1].epoch > 0:
            raise ConfigError(
                f"{reader.samples.name} is too small for one validation batch of {reader.share.round_size} samples of "
                f"{reader.samples.seq_len} tokens over all ranks. Add data, or lower validation.local_batch_size or "
                "validation.seq_len."
            )

    def __iter__(self) -> Iterator[Batch]:
        with closing(self._reader.rounds(self._start)) as rounds:
            for samples, position in rounds:
                if position.epoch > 0 and not self._infinite:
                    return
                yield self._reader.batch(samples)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """There is no position to restore."""
