"""A corpus that is tokenized while the job trains.

Where a sample begins depends on the length of every document before it. So every rank tokenizes the whole stream
and keeps its own share: that is the price of a position that all ranks agree on without talking.
"""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain, count, islice
from typing import Any

import numpy as np

from torchtitan.stagewise.data.corpus import Corpus, content_of, in_blocks
from torchtitan.stagewise.data.disk_cache import digest
from torchtitan.stagewise.data.files.records import Document
from torchtitan.stagewise.data.samples import (
    Position,
    RankShare,
    Rounds,
    Sample,
    Samples,
    changed_data,
    text_sample,
)
from torchtitan.stagewise.data.shuffling import Order
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer

logger = logging.getLogger("stagewise.data")

# Documents are shuffled within a block. Unlike a shuffle buffer, a block can be read again, so a resume loses none.
_BLOCK_ROWS = 1024
_NO_TOKENS = np.empty(0, np.uint32)


@dataclass(frozen=True)
class Cursor:
    """A block, and how far into it reading has come."""

    shards_done: int = 0
    row: int = 0
    tokens_used: int = 0
    text: str = ""
    """The digest of the block, by which a resume notices that the stream has changed."""

    tokenizer: str = ""

    def order_within(self, order: Order) -> Order:
        return replace(order, seed=int(digest(order.seed, self.shards_done, self.row), 16))


Taken = tuple[Sample, int, Cursor]
"""A sample, its epoch, and the cursor after it."""


class Stream(Samples):
    """A resume opens one shard, passes over its rows up to the block, and tokenizes from there."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, seq_len: int) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        self.name, self.seq_len = corpus.name, seq_len
        self.fingerprint = digest("stream", corpus.shard_count, content_of(corpus.first))

    @abstractmethod
    def _samples(self, start: Position) -> Iterator[Taken]: ...

    def read(self, start: Position, share: RankShare) -> Rounds:
        stream = self._samples(start)
        for samples in count(start.samples + share.round_size, share.round_size):
            taken = list(islice(stream, share.round_size))
            _, epoch, cursor = taken[-1]
            yield [taken[place][0] for place in share.places], Position(start.order, samples, epoch, asdict(cursor))

    def seek(self, order: Order, samples: int) -> Position:
        start = Position(order, cursor=asdict(Cursor()))
        if not samples:
            return start
        logger.info(f"Tokenizing {self.name} from its start to find sample {samples:,}")
        _, epoch, cursor = next(islice(self._samples(start), samples - 1, None))
        return Position(order, samples, epoch, asdict(cursor))

    def carry_over(self, saved: Position) -> tuple[Position, str]:
        restarted = replace(saved, cursor=saved.cursor | {"tokens_used": 0})
        return restarted, f"The stream goes back to the start of its block, at most {_BLOCK_ROWS:,} documents."

    def _documents(self, order: Order, epoch: int, start: Cursor) -> Iterator[tuple[Cursor, list[Any]]]:
        """Yield the blocks from ``start`` to the end of the epoch, each with a document for every row."""
        shards, row, expected, used = self._corpus.shard_count, start.row, start.text, start.tokens_used
        for shards_done in range(start.shards_done, shards):
            blocks = in_blocks(self._corpus.read_shard(order.item_at(shards_done, shards, epoch), row), _BLOCK_ROWS)
            first = list(islice(blocks, 1))
            if expected and [_digest_of(block) for block in first] != [expected]:
                raise changed_data(f"{self.name} has other text at the saved position, row {row + 1:,} of its shard")
            for block in chain(first, blocks):
                yield Cursor(shards_done, row, used, _digest_of(block), self._tokenizer.fingerprint), block
                row, used = row + len(block), 0
            row, expected = 0, ""


def _digest_of(block: list[Document]) -> str:
    return digest([content_of(document) for document in block])


class StreamedText(Stream):
    def carry_over(self, saved: Position) -> tuple[Position, str]:
        if saved.cursor["tokenizer"] == self._tokenizer.fingerprint:
            return saved, "The stream goes on at the next token."
        return super().carry_over(saved)

    def _samples(self, start: Position) -> Iterator[Taken]:
        size, cursor = self.seq_len + 1, Cursor(**start.cursor)
        for epoch in count(start.epoch):
            rest, total = _NO_TOKENS, 0
            for block, texts in self._documents(start.order, epoch, cursor):
                tokens = self._tokenize(texts, block.order_within(start.order), epoch)
                joined = np.concatenate([rest, tokens[block.tokens_used :]])
                for end in range(size, len(joined) + 1, size):
                    after = replace(block, tokens_used=block.tokens_used + end - len(rest))
                    yield text_sample(joined[end - size : end]), epoch, after
                rest, total = joined[len(joined) - len(joined) % size :], total + len(tokens)
            if total < size and cursor == Cursor():
                raise self._corpus.too_small(total, self.seq_len)
            cursor = Cursor()

    def _tokenize(self, texts: list[str], order: Order, epoch: int) -> np.ndarray:
        shuffled = (texts[order.item_at(place, len(texts), epoch)] for place in range(len(texts)))
        return np.concatenate([_NO_TOKENS, *self._tokenizer.encode_documents(filter(None, shuffled))])
