"""From a job's config to its loaders, and the check of tokenizer and data that comes before any rank starts."""

import logging
import os
from functools import partial

from torchtitan.components.tokenizer import BaseTokenizer

from stagewise.errors import ConfigError
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.data.cached_samples import IndexedSamples
from torchtitan.stagewise.data.child_process import run_in_child
from torchtitan.stagewise.data.disk_cache import digest
from torchtitan.stagewise.data.loader import BatchReader, TrainingLoader, ValidationLoader
from torchtitan.stagewise.data.opening import SectionData
from torchtitan.stagewise.data.reading import Reading, reading_for
from torchtitan.stagewise.data.samples import RankShare
from torchtitan.stagewise.data.shuffling import Order
from torchtitan.stagewise.data.sources import Section, is_registered
from torchtitan.stagewise.data.tokenizer.backends import CustomTokenizer, TiktokenTokenizer, Tokenizer
from torchtitan.stagewise.data.tokenizer.loading import build_tokenizer

logger = logging.getLogger("stagewise.data")

# Ranks inherit this variable, forked or not, and so do not ask a remote source again what their launcher has asked.
_CHECKED_SOURCES = "_STAGEWISE_CHECKED_SOURCES"


def build_dataloader(
    dp_world_size: int, dp_rank: int, tokenizer: BaseTokenizer, job_config: JobConfig
) -> TrainingLoader:
    """The training loader of one data-parallel rank. No rank talks to another, here or later."""
    training, tokenizer = job_config.training, _adapted(tokenizer)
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
    samples = SectionData(job_config, "validation", _adapted(tokenizer), reading_for(job_config)).open()
    if samples.summary:
        logger.info("For validation, %s", samples.summary)
    share = RankShare(dp_rank, dp_world_size, validation.local_batch_size)
    return ValidationLoader(BatchReader(samples, share, validation.dataloader), infinite)


def prepare_data(job_config: JobConfig, vocab_size: int, custom_tokenizer: BaseTokenizer | None = None) -> None:
    """Check tokenizer and data, and fill the caches. The calling process is left without new threads."""
    tokenizer = build_tokenizer(job_config) if custom_tokenizer is None else _adapted(custom_tokenizer)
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
    checked = os.environ.get(_CHECKED_SOURCES, "").split()
    if request not in checked:
        run_in_child(partial(_read_one_sample, data), purpose)
        os.environ[_CHECKED_SOURCES] = " ".join([*checked, request])


def _read_one_sample(data: SectionData) -> None:
    samples = data.open()
    next(samples.read(samples.seek(Order(seed=0, shuffle=False), 0), RankShare(rank=0, ranks=1, batch_size=1)))


def _adapted(tokenizer: BaseTokenizer) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else CustomTokenizer(tokenizer)
