"""What a loader needs from cached and from streamed data alike: samples in one global sequence."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stagewise.errors import ConfigError
from torchtitan.stagewise.data.shuffling import Order

Sample = dict[str, np.ndarray]
"""``input`` and ``labels``, and for packed conversations ``positions``, each of ``seq_len`` values."""

TEXT = "text"


def text_sample(window: np.ndarray) -> Sample:
    """The sample in ``seq_len + 1`` tokens of text."""
    return {"input": window[:-1], "labels": window[1:]}


def changed_data(how: str) -> ConfigError:
    return ConfigError(
        f"The data changed since the checkpoint: {how}. Give the run its own data again or, to read the new data "
        "from its start, add --checkpoint.exclude_from_loading dataloader."
    )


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


Rounds = Generator[tuple[list[Sample], Position], None, None]


class Samples(ABC):
    """An endless sequence of samples. Of text, the tokens left over in an epoch are dropped."""

    name: str
    seq_len: int
    fingerprint: str
    """Follows the text: not its path, its file format or the tokenizer."""

    form: str = TEXT
    """``TEXT``, or what follows the chat template and whether conversations are packed."""

    summary: str = ""
    preview: str = ""
    """With ``summary``, what the start of a job shows of conversations. Both are empty for text."""

    @abstractmethod
    def read(self, start: Position, share: RankShare) -> Rounds:
        """For each round, yield this rank's samples and the position after the whole round."""

    @abstractmethod
    def seek(self, order: Order, samples: int) -> Position:
        """The position after so many samples."""

    @abstractmethod
    def carry_over(self, saved: Position) -> tuple[Position, str]:
        """The nearest thing to a position saved with another tokenizer, form or ``seq_len``, and what that means."""
