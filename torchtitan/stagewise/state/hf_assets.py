"""The small files beside exported weights: the config and the tokenizer."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stagewise.checkpoint.storage import open_store
from stagewise.checkpoint.storage.files import locate_file
from stagewise.errors import ConfigError
from stagewise.huggingface.model_config import CONFIG_FILE, ModelConfig, read_json
from stagewise.names import printable
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.data import Tokenizer, build_tokenizer, tokenizer_record
from torchtitan.stagewise.models.from_hf_config import same_architecture
from torchtitan.stagewise.models.hf_repository import GENERATION_FILE

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "merges.txt", "added_tokens.json", "chat_template.jinja"),
)


def find_tokenizer(location: str) -> list[str]:
    """The files of the tokenizer at a path, a URL or a name on the Hub. The vocabulary comes first."""
    if "://" not in location:
        return [str(file) for file in _open_tokenizer(location).files]
    folder = open_store(location)
    names = folder.names()
    if not set(names) & set(_VOCABULARIES):
        raise ConfigError(f"{folder} holds no tokenizer.json or tokenizer.model. Give the tokenizer's folder.")
    return [f"{folder}/{name}" for name in _TOKENIZER_FILES if name in names]


def tokenizer_details(location: str) -> dict[str, Any]:
    """What a checkpoint records of the tokenizer there, if there is one."""
    try:
        if "://" in location:
            return {"tokenizer": find_tokenizer(location)}
        return tokenizer_record(_open_tokenizer(location))
    except ConfigError:
        return {"tokenizer": []}


def companion_files(
    config: dict[str, Any] | None, dtype: str, tokenizer: Sequence[str], notes: list[str]
) -> dict[str, bytes]:
    """Each file's content by its name, with ``config.json`` last: a folder counts as a model once it has that."""
    files = _tokenizer_files(tokenizer, notes)
    if config is None:
        notes.append(f"No {CONFIG_FILE} was written, as none is known for this model. Copy the original's there.")
        return files
    origin = locate_file(tokenizer[0])[0] if files else None
    original = read_json(origin, CONFIG_FILE) if origin else None
    if origin and original and same_architecture(ModelConfig("", original), ModelConfig("", config)):
        # A job overwrites the context length with its own, and knows nothing of padding or stop tokens.
        longest = max(each.get("max_position_embeddings", 0) for each in (original, config))
        config = {key: value for key, value in original.items() if key != "quantization_config"}
        config["max_position_embeddings"] = longest
        if generation := origin.read(GENERATION_FILE):
            files[GENERATION_FILE] = generation
    else:
        config = (_special_tokens(files) if files else {}) | config
        if rope := config["rope_scaling"]:  # Transformers wants a context beyond the one that is being stretched.
            stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
            config["max_position_embeddings"] = max(config["max_position_embeddings"], stretched)
    config |= {"dtype": dtype, "torch_dtype": dtype}
    return files | {CONFIG_FILE: (json.dumps(config, indent=2) + "\n").encode()}


def _tokenizer_files(paths: Sequence[str], notes: list[str]) -> dict[str, bytes]:
    files = {}
    for position, path in enumerate(paths):
        folder, name = locate_file(path)
        if name not in _TOKENIZER_FILES and position == 0 and name.endswith((".json", ".model", ".tiktoken")):
            target = "tokenizer.json" if name.endswith(".json") else "tokenizer.model"
        else:
            target = name
        # The paths come from the checkpoint, so only what is named like a tokenizer's file is ever copied.
        if target not in _TOKENIZER_FILES or (content := folder.read(name)) is None:
            notes.append(f"The tokenizer's file {printable(path)} is not there, so none was written. Pass --tokenizer.")
            return {}
        files[target] = content
    if not files:
        notes.append("The checkpoint names no tokenizer, so none was written. Pass --tokenizer.")
        return files
    try:
        _special_tokens(files)
    except ConfigError:
        notes.append(f"{printable(paths[0])} is not a tokenizer, so none was written. Pass --tokenizer.")
        return {}
    return files


def _special_tokens(files: dict[str, bytes]) -> dict[str, int | None]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        tokenizer = _open_tokenizer(folder)
    return {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}


def _open_tokenizer(location: str) -> Tokenizer:
    job = JobConfig()
    job.model.hf_assets_path = location
    return build_tokenizer(job)
