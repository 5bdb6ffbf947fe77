"""A Hugging Face model's config and small files, by its name, folder or URL."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stagewise.checkpoint.storage import PathLike
from stagewise.checkpoint.storage.store import location_of
from stagewise.errors import ConfigError
from stagewise.huggingface.model_config import CONFIG_FILE, ModelConfig, read_model_config
from torchtitan.stagewise.data import hub
from torchtitan.stagewise.data.child_process import run_in_child

GENERATION_FILE = "generation_config.json"


def config_of(model: PathLike) -> ModelConfig:
    """The config at a path or URL, or of a model on the Hub. No weights are fetched."""
    location = location_of(model)
    return read_model_config(fetch(location, [CONFIG_FILE], [GENERATION_FILE]) if is_hub_name(location) else location)


def is_hub_name(location: str) -> bool:
    return "://" not in location and not Path(location).expanduser().exists() and hub.could_be_name(location)


def fetch(name: str, alternatives: Sequence[str], companions: Sequence[str]) -> Path:
    """A copy in the Hub's cache is used as it is, so the ranks of a job agree and make no request."""
    if not hub.cached_folder(name, alternatives):
        in_child(lambda: hub.download(name, alternatives, companions), name)
    if folder := hub.cached_folder(name, alternatives):
        return folder
    raise ConfigError(f"The Hugging Face model {name} has no {' or '.join(alternatives)}. Choose one that does.")


def in_child(download: Callable[[], None], name: str) -> None:
    run_in_child(download, f"download {name}")
