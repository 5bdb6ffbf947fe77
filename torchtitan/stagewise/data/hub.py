"""Data sets on the Hugging Face Hub."""

import contextlib
import os
from pathlib import Path

import torch.distributed as dist

from stagewise.errors import ConfigError
from stagewise.huggingface import hub_errors
from torchtitan.stagewise.data.disk_cache import digest

_TIMEOUT_SECONDS = 10


def require_dataset(name: str) -> None:
    """Fail at once where `datasets` would retry for minutes."""
    if not dist.is_initialized():  # The check before the launch has asked, and each request counts against the limit.
        _ask_for_revision(name)


def current_revision(name: str, cache: Path) -> str:
    """The newest commit of a data set. In the Hub client's offline mode, it is the last one that ``cache`` saw."""
    from huggingface_hub import constants

    last_seen = cache / "revisions" / digest(name)
    if constants.HF_HUB_OFFLINE and last_seen.is_file():
        return last_seen.read_text()
    try:
        revision = _ask_for_revision(name)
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


def _ask_for_revision(name: str) -> str:
    """Only a rate limit or a busy server is waited out."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, validate_repo_id

    with hub_errors(name, "data set"):
        validate_repo_id(name)
        url = f"{constants.ENDPOINT}/api/datasets/{name}?expand=sha"
        answer = http_backoff("GET", url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS, retry_on_exceptions=())
        hf_raise_for_status(answer)
        return answer.json()["sha"]
