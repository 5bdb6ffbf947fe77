"""A corpus that is tokenized once into a flat file, where any sample is one read away."""

import json
import logging
import time
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import xxhash

from torchtitan.stagewise.data.corpus import Corpus, in_blocks
from torchtitan.stagewise.data.disk_cache import CacheEntry, digest
from torchtitan.stagewise.data.samples import Position, RankShare, Rounds
from torchtitan.stagewise.data.shuffling import Order
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer

logger = logging.getLogger("stagewise.data")

_READER_VERSION = 1
"""Raise this when the same files would give other tokens, so that old caches are not used."""

_BLOCK_ROWS = 16_384
_PROGRESS_SECONDS = 30


def token_cache(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> CacheEntry:
    """The entry for a corpus and a tokenizer. It serves every ``seq_len``, seed and layout."""
    key = digest(_READER_VERSION, corpus.version(), tokenizer.fingerprint)
    return CacheEntry(cache / "tokens" / key, partial(_tokenize, corpus, tokenizer))


def _tokenize(corpus: Corpus, tokenizer: Tokenizer, folder: Path) -> None:
    dtype = "<u2" if tokenizer.get_vocab_size() <= 2**16 else "<u4"
    text_hash, documents, tokens = xxhash.xxh3_64(), 0, 0
    started = reported = time.monotonic()
    with (folder / "tokens.bin").open("wb") as file:
        for texts in in_blocks(corpus.documents(), _BLOCK_ROWS):
            text_hash.update("\0".join([*texts, ""]).encode())
            documents += len(texts)
            for ids in tokenizer.encode_documents(texts):
                file.write(ids.astype(dtype).data)
                tokens += len(ids)
                if time.monotonic() - reported > _PROGRESS_SECONDS:
                    reported = time.monotonic()
                    logger.info(f"Tokenizing {corpus.name}: {tokens:,} tokens in {reported - started:.0f} s so far")
    if not tokens:
        raise corpus.too_small(0, 0)
    facts = {"name": corpus.name, "dtype": dtype, "documents": documents, "text": text_hash.hexdigest()}
    (folder / "corpus.json").write_text(json.dumps(facts, indent=2))
    logger.info(
        f"Tokenized {corpus.name}: {documents:,} documents, {tokens:,} tokens, {time.monotonic() - started:.1f} s"
    )


class CachedSamples:
    """The position is a count of samples, and a rank reads only its own."""

    def __init__(self, corpus: Corpus, entry: CacheEntry, seq_len: int) -> None:
        folder = entry.fill()
        facts = json.loads((folder / "corpus.json").read_bytes())
        tokens = np.memmap(folder / "tokens.bin", facts["dtype"], mode="r")
        self.name, self.seq_len, self.fingerprint = corpus.name, seq_len, facts["text"]
        self.per_epoch = len(tokens) // (seq_len + 1)
        if not self.per_epoch:
            raise corpus.too_small(len(tokens), seq_len)
        self._windows = tokens[: self.per_epoch * (seq_len + 1)].reshape(self.per_epoch, seq_len + 1)

    def read(self, start: Position, share: RankShare) -> Rounds:
        for first in count(start.samples, share.round_size):
            places = (divmod(first + place, self.per_epoch) for place in share.places)
            rows = [start.order.item_at(place, self.per_epoch, epoch) for epoch, place in places]
            yield self._windows[rows], self.seek(start.order, first + share.round_size)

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
