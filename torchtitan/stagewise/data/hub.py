"""The Hugging Face Hub: what may be a name on it, whether it answers, and downloads of single files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stagewise.errors import ConfigError

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {".model", ".json", ".txt", ".tiktoken"}
_TIMEOUT_SECONDS = 10


def could_be_name(location: str) -> bool:
    """Whether something that is not on the disk is better taken for ``owner/name`` than for a mistyped path."""
    path = Path(location)
    in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    return bool(_NAME.fullmatch(location)) and path.suffix not in _FILE_SUFFIXES and not in_local_folder


def require_dataset(name: str) -> None:
    """Fail at once where `datasets` would retry for minutes."""
    from huggingface_hub import HfApi

    with _explained(name, "data set"):
        HfApi().dataset_info(name, timeout=_TIMEOUT_SECONDS, expand=["sha"])


def cached_folder(model: str, names: Sequence[str]) -> Path | None:
    """The local copy of a model's repository, if it holds one of ``names``."""
    from huggingface_hub import try_to_load_from_cache

    for name in names:
        with _explained(model, "model"):
            found = try_to_load_from_cache(model, name)
        if isinstance(found, str):
            return Path(found.removesuffix(name))
    return None


def download(model: str, alternatives: Sequence[str], companions: Sequence[str]) -> None:
    """Fetch the first of ``alternatives`` that the model has, and those of ``companions`` that it has."""
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    with _explained(model, "model"):
        held = {file.rfilename for file in HfApi().model_info(model, timeout=_TIMEOUT_SECONDS).siblings or ()}
        # The main file comes last, so that its presence in the cache means that the download ended.
        for name in [name for name in companions if name in held] + [name for name in alternatives if name in held][:1]:
            hf_hub_download(model, name)


@contextmanager
def _explained(name: str, kind: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"The Hugging Face {kind} {name} is gated. Accept its terms on the Hub, then log in with `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ConfigError(
            f"{name} is neither a local path nor a {kind} on the Hugging Face Hub. "
            "Check the spelling; for a private one, log in with `hf auth login`."
        ) from error
    except Exception as error:  # Which HTTP library raises here depends on the client's version.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(
            f"{name} is not a local path, and the {kind} cannot be fetched from the Hugging Face Hub ({cause}). "
            "Check the spelling and the network, or copy its files here and give their path."
        ) from error
