"""A corpus that is tokenized while the job trains.

Where a sample begins depends on the length of every document before it. So every rank tokenizes the whole stream
and keeps its own share: that is the price of a position that all ranks agree on without talking.
"""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain, count, islice

import numpy as np

from torchtitan.stagewise.data.corpus import Corpus, in_blocks
from torchtitan.stagewise.data.disk_cache import digest
from torchtitan.stagewise.data.samples import Position, RankShare, Rounds
from torchtitan.stagewise.data.shuffling import Order
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer

logger = logging.getLogger("stagewise.data")

# Documents are shuffled within a block. Unlike a shuffle buffer, a block can be read again, so a resume loses none.
_BLOCK_ROWS = 1024
_NO_TOKENS = np.empty(0, np.uint32)


@dataclass(frozen=True)
class _Cursor:
    """A block, and how far into it reading has come."""

    shards_done: int = 0
    row: int = 0
    tokens_used: int = 0
    text: str = ""
    """The digest of the block, by which a resume notices that the stream has changed."""

    tokenizer: str = ""


class StreamedSamples:
    """A resume opens one shard, passes over its rows up to the block, and tokenizes from there."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, seq_len: int) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        self.name, self.seq_len = corpus.name, seq_len
        first = next(corpus.documents(), None)
        if first is None:
            raise corpus.too_small(0, seq_len)
        self.fingerprint = digest("stream", corpus.shard_count, first)

    def read(self, start: Position, share: RankShare) -> Rounds:
        windows = self._windows(start)
        for samples in count(start.samples + share.round_size, share.round_size):
            taken = list(islice(windows, share.round_size))
            _, epoch, block, used = taken[-1]
            position = Position(start.order, samples, epoch, asdict(replace(block, tokens_used=used)))
            yield np.stack([taken[place][0] for place in share.places]), position

    def seek(self, order: Order, samples: int) -> Position:
        start = Position(order, cursor=asdict(_Cursor()))
        if not samples:
            return start
        logger.info(f"Tokenizing {self.name} from its start to find sample {samples:,}")
        _, epoch, block, used = next(islice(self._windows(start), samples - 1, None))
        return Position(order, samples, epoch, asdict(replace(block, tokens_used=used)))

    def carry_over(self, saved: Position) -> tuple[Position, str]:
        if saved.cursor["tokenizer"] == self._tokenizer.fingerprint:
            return saved, "The stream goes on at the next token."
        restarted = replace(saved, cursor=saved.cursor | {"tokens_used": 0})
        return restarted, f"The stream goes back to the start of its block, at most {_BLOCK_ROWS:,} documents."

    def _windows(self, start: Position) -> Iterator[tuple[np.ndarray, int, _Cursor, int]]:
        """Yield each sample with its epoch, the block that it ends in, and the tokens of that block used so far."""
        size, cursor = self.seq_len + 1, _Cursor(**start.cursor)
        for epoch in count(start.epoch):
            rest, total = _NO_TOKENS, 0
            for block, tokens in self._blocks(start.order, epoch, cursor):
                joined = np.concatenate([rest, tokens[block.tokens_used :]])
                for end in range(size, len(joined) + 1, size):
                    yield joined[end - size : end], epoch, block, block.tokens_used + end - len(rest)
                rest, total = joined[len(joined) - len(joined) % size :], total + len(tokens)
            if total < size and cursor == _Cursor():
                raise self._corpus.too_small(total, self.seq_len)
            cursor = _Cursor()

    def _blocks(self, order: Order, epoch: int, start: _Cursor) -> Iterator[tuple[_Cursor, np.ndarray]]:
        for index, (block, texts) in enumerate(self._texts(order, epoch, start)):
            resumed = index == 0 and block.text == start.text
            yield (
                replace(block, tokens_used=start.tokens_used if resumed else 0),
                self._tokenize(texts, order, epoch, block),
            )

    def _texts(self, order: Order, epoch: int, start: _Cursor) -> Iterator[tuple[_Cursor, list[str]]]:
        shards, row, expected = self._corpus.shard_count, start.row, start.text
        for shards_done in range(start.shards_done, shards):
            blocks = in_blocks(self._corpus.read_shard(order.item_at(shards_done, shards, epoch), row), _BLOCK_ROWS)
            first = list(islice(blocks, 1))
            if expected and [digest(texts) for texts in first] != [expected]:
                logger.warning(
                    f"The data changed since the checkpoint: {self.name} has other text at the saved position. Reading "
                    f"goes on at row {row:,} of the same shard, so some text may be repeated or missed."
                )
            for texts in chain(first, blocks):
                yield _Cursor(shards_done, row, 0, digest(texts), self._tokenizer.fingerprint), texts
                row += len(texts)
            row, expected = 0, ""

    def _tokenize(self, texts: list[str], order: Order, epoch: int, block: _Cursor) -> np.ndarray:
        own_order = replace(order, seed=int(digest(order.seed, block.shards_done, block.row), 16))
        shuffled = (texts[own_order.item_at(place, len(texts), epoch)] for place in range(len(texts)))
        return np.concatenate([_NO_TOKENS, *self._tokenizer.encode_documents(filter(None, shuffled))])
