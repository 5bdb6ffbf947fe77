"""Data sets on the Hugging Face Hub."""

import torch.distributed as dist

from stagewise.huggingface import hub_errors

_TIMEOUT_SECONDS = 10


def require_dataset(name: str) -> None:
    """Fail at once where `datasets` would retry for minutes. Only a rate limit or a busy server is waited out."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, validate_repo_id

    if dist.is_initialized():  # The check before the launch has asked, and each request counts against the limit.
        return
    with hub_errors(name, "data set"):
        validate_repo_id(name)
        url = f"{constants.ENDPOINT}/api/datasets/{name}?expand=sha"
        headers = build_hf_headers()
        hf_raise_for_status(http_backoff("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, retry_on_exceptions=()))
