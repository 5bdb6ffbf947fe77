"""What a loader needs from cached and from streamed data alike: samples in one global sequence."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from torchtitan.stagewise.data.shuffling import Order


@dataclass(frozen=True)
class RankShare:
    """A rank's part of the sequence. In each round, the ranks take one local batch each, in rank order."""

    rank: int
    ranks: int
    batch_size: int

    @property
    def round_size(self) -> int:
        return self.ranks * self.batch_size

    @property
    def places(self) -> range:
        """Where this rank's samples stand within a round."""
        return range(self.rank * self.batch_size, (self.rank + 1) * self.batch_size)


@dataclass(frozen=True)
class Position:
    """A point in the sequence. It holds nothing about ranks or batches."""

    order: Order
    samples: int = 0
    epoch: int = 0
    """The epoch of the last sample that was handed out."""

    cursor: dict[str, Any] = field(default_factory=dict)
    """Whatever else the kind of data needs in order to go on from here, as plain data."""


Rounds = Generator[tuple[np.ndarray, Position], None, None]


class Samples(Protocol):
    """An endless sequence of windows of ``seq_len + 1`` tokens. The tokens left over in an epoch are dropped."""

    name: str
    seq_len: int
    fingerprint: str
    """Follows the text: not its path, its file format or the tokenizer."""

    def read(self, start: Position, share: RankShare) -> Rounds:
        """For each round, yield this rank's samples and the position after the whole round."""

    def seek(self, order: Order, samples: int) -> Position:
        """The position after so many samples."""

    def carry_over(self, saved: Position) -> tuple[Position, str]:
        """The nearest thing to a position saved with another tokenizer or ``seq_len``, and what that means."""
