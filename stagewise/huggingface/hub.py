"""From a model's name on the Hub, its folder or its URL to a folder that holds its files."""

import logging
import re
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.save.transformers_record import PROCESSOR_FILES, VOCABULARY_FILES, is_asset
from stagewise.checkpoint.storage import LocalStore, PathLike, Store, open_store
from stagewise.checkpoint.storage.files import is_file
from stagewise.checkpoint.storage.store import location_of
from stagewise.errors import ConfigError
from stagewise.huggingface.model_config import ADAPTER_CONFIG_FILE, CONFIG_FILE, read_json
from stagewise.huggingface.safetensors_files import ADAPTER_FILE, INDEX_FILE, SINGLE_FILE, indexed_files

logger = logging.getLogger("stagewise")

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {".model", ".json", ".txt", ".tiktoken"}
_CONFIG_FILES = (CONFIG_FILE, ADAPTER_CONFIG_FILE)
_WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, ADAPTER_FILE)
_SIGNS_OF_A_PROCESSOR = {"vision_config", "audio_config", "image_size", "num_mel_bins"}
_TIMEOUT_SECONDS = 10


def could_be_hub_name(location: str) -> bool:
    """Whether something that is not on the disk is better taken for ``owner/name`` than for a mistyped path."""
    path = Path(location)
    in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    return bool(_NAME.fullmatch(location)) and path.suffix not in _FILE_SUFFIXES and not in_local_folder


def is_hub_name(location: str) -> bool:
    """Whether a model's location is a name on the Hub. A path that exists wins."""
    return could_be_hub_name(location) and not Path(location).exists()


def model_folder(source: PathLike, *, weights: bool = True, download: bool = True) -> Store:
    """The folder of a model that is given by its name on the Hub, its path or its URL.

    A whole copy in the Hub's cache is used as it is: no request is made, and it cannot change under a running job.
    Otherwise the files are downloaded in this process, with the Hub client's retries and its waits for a rate limit.

    Args:
        weights: Whether the weights are needed, or only the config, the generation config and the tokenizer.
        download: If false, a model that is not in the cache is an error.
    """
    location = location_of(source)
    if not is_hub_name(location):
        return _existing_folder(open_store(location))
    folder = _cached_model(location, weights)
    if download and not (folder and _has_preprocessing(folder)):
        try:
            _download_model(location, weights)
        except ConfigError as error:
            if folder is None:
                raise
            logger.warning("The cached copy of %s lacks its tokenizer or processor. %s", location, error)
        folder = _cached_model(location, weights)
    if folder is None:
        wanted = f"{CONFIG_FILE} with safetensors weights" if weights else CONFIG_FILE
        raise ConfigError(f"The Hugging Face model {location} has no {wanted}. Choose one that does.")
    return folder


def source_name(source: PathLike, folder: Store) -> str:
    """What to record of a model's source: its name on the Hub, or its location without any secret."""
    return location_of(source) if is_hub_name(location_of(source)) else str(folder)


def model_folder_on_all_ranks(source: PathLike, collectives: Collectives, *, weights: bool = True) -> Store:
    """As ``model_folder``, with one download for each node, or for the job if the nodes share their cache."""
    with collectives.all_or_none("finding the pretrained model"):
        on_hub = is_hub_name(location_of(source))
    nodes = collectives.all_gather((socket.gethostname(), on_hub))
    if len({found for _, found in nodes}) > 1:
        raise ConfigError(f"{source} is a folder on some ranks only. Put it where every rank can read it.")
    first_on_node = nodes.index(nodes[collectives.rank]) == collectives.rank
    if on_hub:
        for my_turn in (collectives.is_coordinator, first_on_node and not collectives.is_coordinator):
            with collectives.all_or_none("downloading the pretrained model"):
                if my_turn:
                    model_folder(source, weights=weights)
    with collectives.all_or_none("finding the pretrained model"):
        folder = model_folder(source, weights=weights, download=False)
    if on_hub and len(revisions := set(collectives.all_gather(folder.name))) > 1:
        raise ConfigError(
            f"The nodes' caches hold different revisions of {source} ({', '.join(sorted(revisions))}). "
            f"Run `hf download {source}` on each node."
        )
    return folder


def cached_hub_folder(name: str, alternatives: Sequence[str]) -> Path | None:
    """The local copy of a model's repository, if it holds one of ``alternatives``."""
    from huggingface_hub import try_to_load_from_cache

    for file in alternatives:
        with hub_errors(name, "model"):
            found = try_to_load_from_cache(name, file)
        if isinstance(found, str):
            return Path(found.removesuffix(file))
    return None


def download_from_hub(name: str, choose: Callable[[Collection[str]], Sequence[str]]) -> None:
    """Fetch into the Hub's cache the files that ``choose`` picks from a model's, one after the other."""
    from huggingface_hub import hf_hub_download

    held = {each["rfilename"] for each in repository_facts(name, "model").get("siblings") or ()}
    with hub_errors(name, "model"):
        for file in choose(held):
            hf_hub_download(name, file)


def repository_facts(name: str, kind: Literal["model", "data set"]) -> dict[str, Any]:
    """A model's ``siblings`` or a data set's ``sha``. Only a rate limit or a busy server is waited out."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, validate_repo_id

    with hub_errors(name, kind):
        validate_repo_id(name)
        # HfApi gives up at the first 429. A Hub that cannot be reached at all is reported at once.
        url = f"{constants.ENDPOINT}/api/" + (f"models/{name}" if kind == "model" else f"datasets/{name}?expand=sha")
        answer = http_backoff("GET", url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS, retry_on_exceptions=())
        hf_raise_for_status(answer)
        return answer.json()


@contextmanager
def hub_errors(name: str, kind: str) -> Iterator[None]:
    """Turn what the Hub's client raises about the model or data set ``name`` into a ``ConfigError`` with a remedy."""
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


def _existing_folder(store: Store) -> Store:
    if is_file(store):
        raise ConfigError(f"{store} is a single file. Give the model's folder, which also has its {CONFIG_FILE}.")
    if not store.names():
        problem = "is empty" if isinstance(store, LocalStore) and store.path.is_dir() else "does not exist"
        raise ConfigError(f"{store} {problem}. Give a Hugging Face model's folder, or its name on the Hub.")
    return store


def _cached_model(name: str, weights: bool) -> Store | None:
    path = cached_hub_folder(name, _CONFIG_FILES)
    if path is None:
        return None
    folder = open_store(path)
    if weights and not (cached_hub_folder(name, _WEIGHT_FILES) and not _absent_shards(folder)):
        return None
    return folder


def _has_preprocessing(folder: Store) -> bool:
    needs_processor = _SIGNS_OF_A_PROCESSOR & (read_json(folder, CONFIG_FILE) or {}).keys()
    return any(
        folder.size(name) for name in (PROCESSOR_FILES if needs_processor else VOCABULARY_FILES + PROCESSOR_FILES)
    )


def _absent_shards(folder: Store) -> list[str]:
    return [] if folder.size(SINGLE_FILE) else [file for file in indexed_files(folder) if folder.size(file) is None]


def _download_model(name: str, weights: bool) -> None:
    def choose(held: Collection[str]) -> list[str]:
        # What marks a copy as whole comes last: the vocabulary and the processor, and then the weights.
        files = sorted(file for file in held if file in _CONFIG_FILES or is_asset(file))
        files.sort(key=lambda file: (file in PROCESSOR_FILES, file in VOCABULARY_FILES))
        return files + [file for file in _WEIGHT_FILES if weights and file in held][:1]

    download_from_hub(name, choose)
    path = cached_hub_folder(name, [INDEX_FILE]) if weights else None
    if path and (shards := _absent_shards(open_store(path))):
        download_from_hub(name, lambda _: shards)
