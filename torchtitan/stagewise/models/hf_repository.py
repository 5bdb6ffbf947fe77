"""A Hugging Face model's files, fetched so that the launcher can still fork its ranks."""

import os

from stagewise import ConfigError
from stagewise.checkpoint import PathLike, Store
from stagewise.huggingface import ModelConfig, is_hub_name, model_folder, read_model_config
from torchtitan.stagewise.data.child_process import run_in_child


def config_of(source: PathLike) -> ModelConfig:
    """The config at a path or URL, or of a model on the Hub. No weights are fetched."""
    return read_model_config(fetch_model(source, weights=False) if is_hub_name(os.fspath(source)) else source)


def fetch_small_files(source: str) -> Store:
    """The folder of a model, with its config, tokenizer and processor, even if the Hub's cache held only some."""
    if is_hub_name(source):
        run_in_child(lambda: model_folder(source, weights=False), f"download {source}")
    return model_folder(source, weights=False, download=False)


def fetch_model(source: PathLike, weights: bool) -> Store:
    """The folder of a model, by its name, path or URL. A copy in the Hub's cache costs no request."""
    try:
        return model_folder(source, weights=weights, download=False)
    except ConfigError:
        if not is_hub_name(os.fspath(source)):
            raise
    run_in_child(lambda: model_folder(source, weights=weights), f"download {source}")
    return model_folder(source, weights=weights, download=False)
