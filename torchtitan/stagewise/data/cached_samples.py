"""A corpus that was tokenized into a flat file, where any sample is one read away."""

from abc import abstractmethod
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.stagewise.data.corpus import Corpus
from torchtitan.stagewise.data.samples import Position, RankShare, Rounds, Sample, Samples, text_sample
from torchtitan.stagewise.data.shuffling import Order


class IndexedSamples(Samples):
    """The position is a count of samples, and a rank reads only its own."""

    per_epoch: int

    @abstractmethod
    def _sample(self, index: int) -> Sample: ...

    def read(self, start: Position, share: RankShare) -> Rounds:
        for first in count(start.samples, share.round_size):
            places = (divmod(first + place, self.per_epoch) for place in share.places)
            samples = [self._sample(start.order.item_at(place, self.per_epoch, epoch)) for epoch, place in places]
            yield samples, self.seek(start.order, first + share.round_size)

    def seek(self, order: Order, samples: int) -> Position:
        return Position(order, samples, max(samples - 1, 0) // self.per_epoch, {"per_epoch": self.per_epoch})

    def carry_over(self, saved: Position) -> tuple[Position, str]:
        samples = saved.samples * self.per_epoch // saved.cursor["per_epoch"]
        epoch, place = divmod(samples, self.per_epoch)
        outcome = (
            f"The text is cut into new samples, and reading goes on {place / self.per_epoch:.0%} into epoch {epoch + 1}"
        )
        caveat = "; until that epoch ends, some text may be repeated or missed." if saved.order.shuffle else "."
        return self.seek(saved.order, samples), outcome + caveat


class CachedText(IndexedSamples):
    def __init__(self, corpus: Corpus, tokenized: Path, facts: dict[str, Any], seq_len: int) -> None:
        tokens = np.memmap(tokenized / "tokens.bin", facts["dtype"], mode="r")
        self.name, self.seq_len, self.fingerprint = corpus.name, seq_len, facts["text"]
        self.per_epoch = len(tokens) // (seq_len + 1)
        if not self.per_epoch:
            raise corpus.too_small(len(tokens), seq_len)
        self._windows = tokens[: self.per_epoch * (seq_len + 1)].reshape(self.per_epoch, seq_len + 1)

    def _sample(self, index: int) -> Sample:
        return text_sample(self._windows[index])
