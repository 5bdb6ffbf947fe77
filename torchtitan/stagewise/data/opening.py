"""Chooses how the data of a section is read: as text or as conversations, cached or streamed, packed or not."""

import copy
from dataclasses import replace
from functools import cached_property

from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.data.cached_samples import CachedText
from torchtitan.stagewise.data.chat.cached_chats import CachedChats
from torchtitan.stagewise.data.chat.isolation import isolation_check, obstacle_to_packing
from torchtitan.stagewise.data.chat.packing import Packing
from torchtitan.stagewise.data.chat.streamed_chats import StreamedChats
from torchtitan.stagewise.data.corpus import Corpus
from torchtitan.stagewise.data.disk_cache import CacheEntry, cache_root, digest
from torchtitan.stagewise.data.reading import Reading
from torchtitan.stagewise.data.samples import Samples
from torchtitan.stagewise.data.sources import Section, find_corpus
from torchtitan.stagewise.data.streamed_samples import StreamedText
from torchtitan.stagewise.data.token_cache import facts_of, token_cache
from torchtitan.stagewise.data.tokenizer.backends import CustomTokenizer, Tokenizer
from torchtitan.stagewise.data.tokenizer.loading import locate_assets
from torchtitan.stagewise.data.tokenizer.transformers_tokenizer import settings_fingerprint


class SectionData:
    """The data of ``[training]`` or of ``[validation]``. Nothing is read until it is asked for."""

    def __init__(self, job_config: JobConfig, section: Section, tokenizer: Tokenizer, reading: Reading) -> None:
        self._job, self._section, self._reading = job_config, section, reading
        self._seq_len: int = getattr(job_config, section).seq_len
        self._cache = cache_root(job_config.training.cache_folder)
        self._tokenizer = copy.copy(tokenizer) if reading.repeats_markers else tokenizer
        self._tokenizer.repeats_markers = reading.repeats_markers

    @cached_property
    def corpus(self) -> Corpus:
        corpus = find_corpus(self._job, self._section, self._reading.revisions)
        if isinstance(self._tokenizer, CustomTokenizer):  # Nothing tells when it has changed, so nothing is cached.
            return replace(corpus, streamed=True, caches_chats=False)
        return corpus

    def is_prepared(self) -> bool:
        """Whether cached data can be opened without tokenizing it or trying the model."""
        if not self._entry.is_whole():
            return False
        return not self._holds_cached_chats() or self._isolation is None or self._isolation.is_whole()

    def open(self) -> Samples:
        corpus, tokenizer = self.corpus, self._tokenizer
        streamed = corpus.streamed
        if streamed and corpus.caches_chats:
            streamed = not self._holds_cached_chats() and isinstance(corpus.first, str)
        if streamed and isinstance(corpus.first, str):
            return StreamedText(corpus, tokenizer, self._seq_len)
        if not streamed:
            facts = facts_of(self._entry)
            if not self._holds_cached_chats():
                return CachedText(corpus, self._entry.folder, facts, self._seq_len)
        training = self._job.training
        obstacle = self._obstacle_to_packing()
        packing = Packing(self._seq_len, shares_rows=not obstacle, skips_long=training.skip_long_conversations)
        form = digest(settings_fingerprint(tokenizer.files), packing.shares_rows)
        chats: Samples
        if streamed:
            chats = StreamedChats(corpus, tokenizer, packing, form)
        else:
            chats = CachedChats(corpus.name, self._entry.folder, facts, packing, form)
        if obstacle:
            chats.summary += f" They are not packed, as {obstacle}."
        return chats

    @cached_property
    def _entry(self) -> CacheEntry:
        return token_cache(self.corpus, self._tokenizer, self._cache)

    def _holds_cached_chats(self) -> bool:
        return self._entry.is_whole() and "preview" in facts_of(self._entry)

    @cached_property
    def _isolation(self) -> CacheEntry | None:
        """Only transformers' models are given the positions of their tokens."""
        model = self._job.model
        if not self._job.training.pack_conversations or model.name.lower() != "transformers":
            return None
        return isolation_check(locate_assets(model.hf_assets_path), self._seq_len, self._cache)

    def _obstacle_to_packing(self) -> str:
        if not self._job.training.pack_conversations:
            return "training.pack_conversations is off"
        if self._isolation is None:
            return f'{self._job.model.name} attends across a whole sample, unlike most with model.name = "transformers"'
        return obstacle_to_packing(self._isolation)
