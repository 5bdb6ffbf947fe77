"""From a model's name, folder or URL to a folder that holds its files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.store import location_of
from stagewise.errors import ConfigError
from stagewise.tools.model_config import CONFIG_FILE, ModelConfig, read_model_config
from stagewise.tools.paths import describe_non_checkpoint, is_file
from torchtitan.stagewise.data import hub
from torchtitan.stagewise.data.child_process import run_in_child
from torchtitan.stagewise.huggingface.tensor_files import INDEX_FILE, SINGLE_FILE, indexed_files

GENERATION_FILE = "generation_config.json"


def config_of(model: PathLike) -> ModelConfig:
    """The config at a path or URL, or of a model on the Hub. No weights are fetched."""
    location = location_of(model)
    return read_model_config(_fetch(location, [CONFIG_FILE], [GENERATION_FILE]) if is_hub_name(location) else location)


def weights_folder(model: PathLike) -> Store:
    location = location_of(model)
    if is_hub_name(location):
        folder = _fetch(location, [INDEX_FILE, SINGLE_FILE], [CONFIG_FILE, GENERATION_FILE])
        if absent := [file for file in indexed_files(open_store(folder)) if not (folder / file).is_file()]:
            _in_child(lambda: hub.download(location, [], absent), location)
        return open_store(folder)
    store = open_store(location)
    if is_file(store):
        raise ConfigError(f"{store} is a single file. Give the model's folder, which also has its {CONFIG_FILE}.")
    if not store.names():
        problem = describe_non_checkpoint(store).partition(".")[0]
        raise ConfigError(f"{store} {problem}. Give a Hugging Face model's folder, or its name on the Hub.")
    return store


def is_hub_name(location: str) -> bool:
    return "://" not in location and not Path(location).expanduser().exists() and hub.could_be_name(location)


def _fetch(name: str, alternatives: Sequence[str], companions: Sequence[str]) -> Path:
    """A copy in the Hub's cache is used as it is, so the ranks of a job agree and make no request."""
    if not hub.cached_folder(name, alternatives):
        _in_child(lambda: hub.download(name, alternatives, companions), name)
    if folder := hub.cached_folder(name, alternatives):
        return folder
    raise ConfigError(f"The Hugging Face model {name} has no {' or '.join(alternatives)}. Choose one that does.")


def _in_child(download: Callable[[], None], name: str) -> None:
    run_in_child(download, f"download {name}")
