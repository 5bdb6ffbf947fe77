"""Data sets on the Hugging Face Hub."""

from stagewise.huggingface import hub_errors

_TIMEOUT_SECONDS = 10


def require_dataset(name: str) -> None:
    """Fail at once where `datasets` would retry for minutes."""
    from huggingface_hub import HfApi

    with hub_errors(name, "data set"):
        HfApi().dataset_info(name, timeout=_TIMEOUT_SECONDS, expand=["sha"])
