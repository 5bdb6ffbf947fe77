"""From a job's config to its loaders: how each section's data is read, and its check before any rank starts."""

import copy
import logging
from dataclasses import replace
from functools import cached_property, partial

from torchtitan.components.tokenizer import BaseTokenizer

from stagewise.errors import ConfigError
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.data.cached_samples import CachedText, IndexedSamples
from torchtitan.stagewise.data.chat.cached_chats import CachedChats
from torchtitan.stagewise.data.chat.isolation import isolation_check, obstacle_to_packing
from torchtitan.stagewise.data.chat.packing import Packing
from torchtitan.stagewise.data.chat.streamed_chats import StreamedChats
from torchtitan.stagewise.data.child_process import once_per_launch, run_in_child
from torchtitan.stagewise.data.corpus import Corpus
from torchtitan.stagewise.data.disk_cache import CacheEntry, cache_root, digest
from torchtitan.stagewise.data.loader import BatchReader, TrainingLoader, ValidationLoader
from torchtitan.stagewise.data.reading import Reading, reading_for
from torchtitan.stagewise.data.samples import RankShare, Samples
from torchtitan.stagewise.data.shuffling import Order
from torchtitan.stagewise.data.sources import Section, find_corpus, is_registered
from torchtitan.stagewise.data.streamed_samples import StreamedText
from torchtitan.stagewise.data.token_cache import facts_of, token_cache
from torchtitan.stagewise.data.tokenizer.backends import CustomTokenizer, TiktokenTokenizer, Tokenizer, adapted
from torchtitan.stagewise.data.tokenizer.loading import build_tokenizer, locate_assets
from torchtitan.stagewise.data.tokenizer.transformers_tokenizer import settings_fingerprint

logger = logging.getLogger("stagewise.data")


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


def build_dataloader(
    dp_world_size: int, dp_rank: int, tokenizer: BaseTokenizer, job_config: JobConfig
) -> TrainingLoader:
    """The training loader of one data-parallel rank. No rank talks to another, here or later."""
    training, tokenizer = job_config.training, adapted(tokenizer)
    share = RankShare(dp_rank, dp_world_size, training.local_batch_size)

    def open_reader(reading: Reading) -> BatchReader:
        return BatchReader(SectionData(job_config, "training", tokenizer, reading).open(), share, training.dataloader)

    order = Order(job_config.debug.seed or 0, training.shuffle)
    loader = TrainingLoader(open_reader, reading_for(job_config), order, tokenizer.fingerprint)
    samples = loader.samples
    if samples.summary:
        logger.info(
            "%s\nThe first conversation, with its trained tokens in [[ ]]:\n%s", samples.summary, samples.preview
        )
    step_size = max(training.global_batch_size, share.round_size)
    if isinstance(samples, IndexedSamples) and samples.per_epoch < step_size:
        logger.warning(
            f"{samples.name} holds only {samples.per_epoch} samples and a step takes {step_size}, "
            "so samples are repeated within a step."
        )
    return loader


def build_validation_dataloader(
    dp_world_size: int, dp_rank: int, tokenizer: BaseTokenizer, job_config: JobConfig, infinite: bool = False
) -> ValidationLoader:
    """The loader for ``[validation]``. Unless ``infinite``, it ends with the last round that is full."""
    validation = job_config.validation
    samples = SectionData(job_config, "validation", adapted(tokenizer), reading_for(job_config)).open()
    if samples.summary:
        logger.info("For validation, %s", samples.summary)
    share = RankShare(dp_rank, dp_world_size, validation.local_batch_size)
    return ValidationLoader(BatchReader(samples, share, validation.dataloader), infinite)


def prepare_data(job_config: JobConfig, vocab_size: int, custom_tokenizer: BaseTokenizer | None = None) -> None:
    """Check tokenizer and data, and fill the caches. The calling process is left without new threads."""
    tokenizer = build_tokenizer(job_config) if custom_tokenizer is None else adapted(custom_tokenizer)
    _check_tokenizer(tokenizer, job_config, vocab_size)
    _prepare(job_config, "training", tokenizer)
    if job_config.validation.enable:
        _prepare(job_config, "validation", tokenizer)


def _check_tokenizer(tokenizer: Tokenizer, job_config: JobConfig, vocab_size: int) -> None:
    model, is_custom = job_config.model, isinstance(tokenizer, CustomTokenizer)
    if is_custom and model.added_tokens:
        raise ConfigError("model.added_tokens cannot change the TrainSpec's own tokenizer. Add the tokens there.")
    if tokenizer.get_vocab_size() > vocab_size:
        name = "of the TrainSpec" if is_custom else model.hf_assets_path or "that is built in"
        raise ConfigError(
            f"The tokenizer {name} has {tokenizer.get_vocab_size():,} tokens, but the vocabulary of {model.name} "
            f"{model.flavor} has only {vocab_size:,}. Choose a model with a larger vocabulary, "
            "or a smaller tokenizer with --model.hf_assets_path."
        )
    is_pretrained = model.flavor == "pretrained" or job_config.checkpoint.initial_load_in_hf
    if is_pretrained and isinstance(tokenizer, TiktokenTokenizer) and not tokenizer.is_llama3:
        raise ConfigError(
            f"{tokenizer.files[0]} is not Llama 3's tiktoken file, and does not say how its model splits words or "
            "which special tokens it has. Give model.hf_assets_path the pretrained model's tokenizer.json."
        )
    if not is_custom and tokenizer.bos_id is None and tokenizer.eos_id is None:
        logger.warning(
            f"{tokenizer.files[0]} has no token that begins or ends a text, so documents run into each other. "
            "Name an eos_token in a tokenizer_config.json beside it."
        )


def _prepare(job_config: JobConfig, section: Section, tokenizer: Tokenizer) -> None:
    settings, reading = getattr(job_config, section), reading_for(job_config)
    purpose = f"read {settings.dataset_path or settings.dataset}"
    data = SectionData(job_config, section, tokenizer, reading)
    if not is_registered(settings.dataset) and not data.corpus.streamed:
        if not data.is_prepared():
            run_in_child(partial(_read_one_sample, data), purpose)
        data.open()  # Refuses what does not fit this seq_len.
        return
    request = digest(section, repr(settings), repr(job_config.training), tokenizer.fingerprint, reading.state())
    once_per_launch(request, partial(_read_one_sample, data), purpose)


def _read_one_sample(data: SectionData) -> None:
    samples = data.open()
    next(samples.read(samples.seek(Order(seed=0, shuffle=False), 0), RankShare(rank=0, ranks=1, batch_size=1)))
