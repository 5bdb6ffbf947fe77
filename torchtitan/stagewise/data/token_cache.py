"""Tokenizes a corpus, of text or of conversations, into an entry of the cache."""

import json
import logging
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from torchtitan.stagewise.data.chat.cached_chats import write_chats
from torchtitan.stagewise.data.corpus import Corpus, content_of
from torchtitan.stagewise.data.disk_cache import CacheEntry, digest
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer
from torchtitan.stagewise.data.tokenizer.transformers_tokenizer import settings_fingerprint

logger = logging.getLogger("stagewise.data")

_READER_VERSION = 2
"""Raise this when the same files would give other tokens, so that old caches are not used."""

_PROGRESS_SECONDS = 30


def token_cache(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> CacheEntry:
    """The entry for a corpus and a tokenizer. It serves every ``seq_len``, seed and layout."""
    write = partial(_tokenize, corpus, tokenizer)
    key = digest(_READER_VERSION, corpus.version(), tokenizer.fingerprint, settings_fingerprint(tokenizer.files))
    entry = CacheEntry(cache / "tokens" / key, write)
    if tokenizer.repeats_markers and not (entry.is_whole() and facts_of(entry)["with_markers"] == 0):
        return CacheEntry(cache / "tokens" / digest(1, corpus.version(), tokenizer.fingerprint), write)
    return entry


def facts_of(entry: CacheEntry) -> dict[str, Any]:
    """What is known of the tokenized corpus. That of conversations has a ``preview``."""
    return json.loads((entry.fill() / "corpus.json").read_bytes())


def _tokenize(corpus: Corpus, tokenizer: Tokenizer, folder: Path) -> None:
    dtype = "<u2" if tokenizer.get_vocab_size() <= 2**16 else "<u4"
    facts: dict[str, Any] = {"name": corpus.name, "dtype": dtype, "documents": 0, "with_markers": 0}
    text_hash, tokens = xxhash.xxh3_64(), 0

    def counted() -> Iterator[Any]:
        for document in corpus.documents():
            text_hash.update(f"{content_of(document)}\0".encode())
            facts["documents"] += 1
            facts["with_markers"] += isinstance(document, str) and any(tokenizer.markers_in(document))
            yield document

    started = reported = time.monotonic()
    rest = counted()
    first = next(rest, None)
    if first is None:
        raise corpus.too_small(0, 0)
    documents = chain([first], rest)
    if isinstance(first, str):
        arrays = tokenizer.encode_documents(documents)
    else:
        arrays = write_chats(documents, tokenizer, folder, facts)
    with (folder / "tokens.bin").open("wb") as file:
        for ids in arrays:
            file.write(ids.astype(dtype).data)
            tokens += len(ids)
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info(f"Tokenizing {corpus.name}: {tokens:,} tokens in {reported - started:.0f} s so far")
    if not tokens:
        raise corpus.too_small(0, 0)
    (folder / "corpus.json").write_text(json.dumps(facts | {"text": text_hash.hexdigest()}, indent=2))
    seconds = time.monotonic() - started
    logger.info(f"Tokenized {corpus.name}: {facts['documents']:,} documents, {tokens:,} tokens, {seconds:.1f} s")
