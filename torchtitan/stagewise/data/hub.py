"""Data sets on the Hugging Face Hub."""

import contextlib
import os
from pathlib import Path

import torch.distributed as dist

from stagewise.errors import ConfigError
from stagewise.huggingface import repository_facts
from torchtitan.stagewise.data.disk_cache import digest


def require_dataset(name: str) -> None:
    """Fail at once where `datasets` would retry for minutes."""
    if not dist.is_initialized():  # The check before the launch has asked, and each request counts against the limit.
        repository_facts(name, "data set")


def current_revision(name: str, cache: Path) -> str:
    """The newest commit of a data set. In the Hub client's offline mode, it is the last one that ``cache`` saw."""
    from huggingface_hub import constants

    last_seen = cache / "revisions" / digest(name)
    if constants.HF_HUB_OFFLINE and last_seen.is_file():
        return last_seen.read_text()
    try:
        revision = repository_facts(name, "data set")["sha"]
    except ConfigError as error:
        if last_seen.is_file():
            raise ConfigError(f"{error} To use the cached copy, which may be old, set HF_HUB_OFFLINE=1.") from error
        raise
    with contextlib.suppress(OSError):  # A stream needs no cache that it can write to.
        last_seen.parent.mkdir(parents=True, exist_ok=True)
        partial = last_seen.with_suffix(f".{os.urandom(4).hex()}")
        partial.write_text(revision)
        partial.replace(last_seen)
    return revision
