"""Models in Hugging Face's format: pretrained weights in and out of stages, safetensors files, and the Hub."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stagewise.checkpoint.save.transformers_record import (
    GENERATION_FILE,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    read_tokenizer_files,
)
from stagewise.huggingface.folder_writer import SHARD_BYTES, Written, main_dtype, write_model_folder
from stagewise.huggingface.hub import (
    cached_hub_folder,
    could_be_hub_name,
    download_from_hub,
    hub_errors,
    is_hub_name,
    model_folder,
    model_folder_on_all_ranks,
)
from stagewise.huggingface.local_shards import LocalWeight, local_weights
from stagewise.huggingface.model_config import (
    CONFIG_FILE,
    ModelConfig,
    read_json,
    read_model_config,
    readable_by_transformers_4,
)
from stagewise.huggingface.safetensors_files import SafetensorsFolder, TensorInfo

if TYPE_CHECKING:
    from stagewise.huggingface.building import build_on_meta
    from stagewise.huggingface.loading import PretrainedReport, load_pretrained
    from stagewise.huggingface.saving import save_pretrained

# These need transformers, which takes seconds to import; `stagewise verify` must not wait for it.
_ON_FIRST_USE = {
    "build_on_meta": "building",
    "PretrainedReport": "loading",
    "load_pretrained": "loading",
    "save_pretrained": "saving",
}

__all__ = [
    "CONFIG_FILE",
    "GENERATION_FILE",
    "SHARD_BYTES",
    "TOKENIZER_FILES",
    "VOCABULARY_FILES",
    "LocalWeight",
    "ModelConfig",
    "PretrainedReport",
    "SafetensorsFolder",
    "TensorInfo",
    "Written",
    "build_on_meta",
    "cached_hub_folder",
    "could_be_hub_name",
    "download_from_hub",
    "hub_errors",
    "is_hub_name",
    "load_pretrained",
    "local_weights",
    "main_dtype",
    "model_folder",
    "model_folder_on_all_ranks",
    "read_json",
    "read_model_config",
    "read_tokenizer_files",
    "readable_by_transformers_4",
    "save_pretrained",
    "write_model_folder",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
