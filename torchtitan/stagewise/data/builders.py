"""From a job's config to its loaders, and the check of tokenizer and data that comes before any rank starts."""

import logging
import os
from dataclasses import replace
from functools import partial

from torchtitan.components.tokenizer import BaseTokenizer

from stagewise.errors import ConfigError
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.data.cached_samples import CachedSamples, token_cache
from torchtitan.stagewise.data.child_process import run_in_child
from torchtitan.stagewise.data.corpus import Corpus
from torchtitan.stagewise.data.disk_cache import cache_root, digest
from torchtitan.stagewise.data.loader import BatchReader, TrainingLoader, ValidationLoader
from torchtitan.stagewise.data.samples import RankShare, Samples
from torchtitan.stagewise.data.shuffling import Order
from torchtitan.stagewise.data.sources import Section, find_corpus, is_registered
from torchtitan.stagewise.data.streamed_samples import StreamedSamples
from torchtitan.stagewise.data.tokenizer.backends import CustomTokenizer, Tokenizer
from torchtitan.stagewise.data.tokenizer.loading import build_tokenizer

logger = logging.getLogger("stagewise.data")

# Ranks inherit this variable, forked or not, and so do not ask a remote source again what their launcher has asked.
_CHECKED_SOURCES = "_STAGEWISE_CHECKED_SOURCES"


def build_dataloader(
    dp_world_size: int, dp_rank: int, tokenizer: BaseTokenizer, job_config: JobConfig
) -> TrainingLoader:
    """The training loader of one data-parallel rank. No rank talks to another, here or later."""
    training, tokenizer = job_config.training, _adapted(tokenizer)
    samples = _open_samples(job_config, "training", tokenizer)
    share = RankShare(dp_rank, dp_world_size, training.local_batch_size)
    step_size = max(training.global_batch_size, share.round_size)
    if isinstance(samples, CachedSamples) and samples.per_epoch < step_size:
        logger.warning(
            f"{samples.name} holds only {samples.per_epoch} samples and a step takes {step_size}, "
            "so samples are repeated within a step."
        )
    order = Order(job_config.debug.seed or 0, training.shuffle)
    return TrainingLoader(BatchReader(samples, share, training.dataloader), order, tokenizer.fingerprint)


def build_validation_dataloader(
    dp_world_size: int, dp_rank: int, tokenizer: BaseTokenizer, job_config: JobConfig, infinite: bool = False
) -> ValidationLoader:
    """The loader for ``[validation]``. Unless ``infinite``, it ends with the last round that is full."""
    validation = job_config.validation
    samples = _open_samples(job_config, "validation", _adapted(tokenizer))
    share = RankShare(dp_rank, dp_world_size, validation.local_batch_size)
    return ValidationLoader(BatchReader(samples, share, validation.dataloader), infinite)


def prepare_data(job_config: JobConfig, vocab_size: int, custom_tokenizer: BaseTokenizer | None = None) -> None:
    """Check tokenizer and data, and fill the caches. The calling process is left without new threads."""
    tokenizer = build_tokenizer(job_config) if custom_tokenizer is None else _adapted(custom_tokenizer)
    if tokenizer.get_vocab_size() > vocab_size:
        name = "of the TrainSpec" if custom_tokenizer else job_config.model.hf_assets_path or "that is built in"
        raise ConfigError(
            f"The tokenizer {name} has "
            f"{tokenizer.get_vocab_size():,} tokens, but the vocabulary of {job_config.model.name} "
            f"{job_config.model.flavor} has only {vocab_size:,}. Choose a model with a larger vocabulary, "
            "or a smaller tokenizer with --model.hf_assets_path."
        )
    if custom_tokenizer is None and tokenizer.bos_id is None and tokenizer.eos_id is None:
        logger.warning(
            f"{tokenizer.files[0]} has no token that begins or ends a text, so documents run into each other. "
            "Name an eos_token in a tokenizer_config.json beside it."
        )
    _prepare(job_config, "training", tokenizer)
    if job_config.validation.enable:
        _prepare(job_config, "validation", tokenizer)


def _prepare(job_config: JobConfig, section: Section, tokenizer: Tokenizer) -> None:
    settings = getattr(job_config, section)
    purpose = f"read {settings.dataset_path or settings.dataset}"
    if not is_registered(settings.dataset) and not (corpus := _corpus_for(job_config, section, tokenizer)).streamed:
        entry = token_cache(corpus, tokenizer, cache_root(job_config.training.cache_folder))
        if not entry.is_whole():
            run_in_child(entry.fill, purpose)
        CachedSamples(corpus, entry, settings.seq_len)  # Refuses a corpus that is shorter than one sample.
        return
    request = digest(section, repr(settings), repr(job_config.training), tokenizer.fingerprint)
    checked = os.environ.get(_CHECKED_SOURCES, "").split()
    if request not in checked:
        run_in_child(partial(_read_one_sample, job_config, section, tokenizer), purpose)
        os.environ[_CHECKED_SOURCES] = " ".join([*checked, request])


def _read_one_sample(job_config: JobConfig, section: Section, tokenizer: Tokenizer) -> None:
    samples = _open_samples(job_config, section, tokenizer)
    next(samples.read(samples.seek(Order(seed=0, shuffle=False), 0), RankShare(rank=0, ranks=1, batch_size=1)))


def _open_samples(job_config: JobConfig, section: Section, tokenizer: Tokenizer) -> Samples:
    corpus = _corpus_for(job_config, section, tokenizer)
    seq_len = getattr(job_config, section).seq_len
    if corpus.streamed:
        return StreamedSamples(corpus, tokenizer, seq_len)
    return CachedSamples(corpus, token_cache(corpus, tokenizer, cache_root(job_config.training.cache_folder)), seq_len)


def _adapted(tokenizer: BaseTokenizer) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else CustomTokenizer(tokenizer)


def _corpus_for(job_config: JobConfig, section: Section, tokenizer: Tokenizer) -> Corpus:
    """Nothing tells when a custom tokenizer has changed, so its tokens are never cached."""
    corpus = find_corpus(job_config, section)
    return replace(corpus, streamed=True) if isinstance(tokenizer, CustomTokenizer) else corpus
