"""The small files beside a torchtitan model's exported weights: the configs and the tokenizer."""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch

from stagewise import ConfigError
from stagewise.checkpoint import locate_file, open_store
from stagewise.huggingface import (
    CONFIG_FILE,
    GENERATION_FILE,
    VOCABULARY_FILES,
    ModelConfig,
    read_json,
    read_tokenizer_files,
    readable_by_transformers_4,
)
from stagewise.names import printable
from torchtitan.stagewise.data import Tokenizer, tokenizer_record
from torchtitan.stagewise.data.tokenizer.backends import SETTINGS_FILES, TiktokenTokenizer
from torchtitan.stagewise.data.tokenizer.loading import open_tokenizer
from torchtitan.stagewise.models.from_hf_config import same_architecture


def find_vocabulary(location: str) -> str:
    """The main file of the tokenizer at a path, a URL or a name on the Hub."""
    if "://" not in location:
        return str(open_tokenizer(location).files[0])
    folder = open_store(location)
    if name := next(filter(folder.names().__contains__, VOCABULARY_FILES), None):
        return f"{folder}/{name}"
    raise ConfigError(f"{folder} holds no tokenizer.json or tokenizer.model. Give the tokenizer's folder.")


def tokenizer_details(location: str) -> dict[str, Any]:
    """What a checkpoint records of the tokenizer there, if there is one."""
    try:
        if "://" not in location:
            return tokenizer_record(open_tokenizer(location))
        vocabulary = find_vocabulary(location)
        return tokenizer_record(_open_files(_tokenizer_files(vocabulary, []))) | {"tokenizer": [vocabulary]}
    except ConfigError:
        return {"tokenizer": []}


def asset_files(
    config: dict[str, Any] | None, dtype: torch.dtype, vocabulary: str, notes: list[str]
) -> dict[str, bytes]:
    """Each file's content by its name. ``vocabulary`` is the path of the tokenizer's main file, or empty."""
    files = _tokenizer_files(vocabulary, notes) if vocabulary else {}
    if not vocabulary:
        notes.append("The checkpoint names no tokenizer, so none was written. Pass --tokenizer.")
    special_ids = {}
    if files:
        try:
            opened = _open_files(files)
        except ConfigError:
            notes.append(f"{printable(vocabulary)} is not a tokenizer, so none was written. Pass --tokenizer.")
            files = {}
        else:
            special_ids = {"bos_token_id": opened.bos_id, "eos_token_id": opened.eos_id}
            files |= _files_for_transformers(opened, files)
    if config is None:
        notes.append(f"No {CONFIG_FILE} was written, as none is known for this model. Copy the original's there.")
        return files
    if special_ids:
        files[GENERATION_FILE] = _json_file(special_ids)
    origin = locate_file(vocabulary)[0] if files else None
    original = read_json(origin, CONFIG_FILE) if origin else None
    if origin and original and same_architecture(ModelConfig("", original), ModelConfig("", config)):
        # A job overwrites the context length with its own, and knows nothing of padding or stop tokens.
        longest = max(each.get("max_position_embeddings", 0) for each in (original, config))
        config = {key: value for key, value in original.items() if key != "quantization_config"}
        config["max_position_embeddings"] = longest
        del files[GENERATION_FILE]
        if generation := origin.read(GENERATION_FILE):
            files[GENERATION_FILE] = generation
    else:
        config = special_ids | config
        if rope := config["rope_scaling"]:  # Transformers wants a context beyond the one that is being stretched.
            stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
            config["max_position_embeddings"] = max(config["max_position_embeddings"], stretched)
    config["dtype"] = str(dtype).removeprefix("torch.")
    return files | {CONFIG_FILE: _json_file(readable_by_transformers_4(config))}


def _tokenizer_files(path: str, notes: list[str]) -> dict[str, bytes]:
    """The vocabulary at ``path``, and what goes with it. Another vocabulary in its folder might win over it."""
    folder, name = locate_file(path)
    target = name
    if name not in VOCABULARY_FILES and name.endswith((".json", ".model", ".tiktoken")):
        target = "tokenizer.json" if name.endswith(".json") else "tokenizer.model"
    # The path comes from the checkpoint, so only what is named like a vocabulary is ever copied.
    if target not in VOCABULARY_FILES or (vocabulary := folder.read(name)) is None:
        notes.append(f"The tokenizer's file {printable(path)} is not there, so none was written. Pass --tokenizer.")
        return {}
    files = {target: vocabulary}
    for other, content in read_tokenizer_files(folder).items():
        if other not in VOCABULARY_FILES and (other != "merges.txt" or target == "vocab.json"):
            files[other] = content
    return files


def _files_for_transformers(tokenizer: Tokenizer, files: dict[str, bytes]) -> dict[str, bytes]:
    """A bare vocabulary does not say which tokens begin and end a text, and a tiktoken file does not even hold them."""
    if isinstance(tokenizer, TiktokenTokenizer):
        definition = _from_tiktoken(tokenizer)
        added = {"tokenizer.json": definition.to_str().encode()}
    elif "tokenizer.json" in files and not any(name in files for name in SETTINGS_FILES):
        definition, added = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig")), {}
    else:
        return {}
    settings = json.loads(files.get("tokenizer_config.json", b"{}")) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    for role, token_id in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)):
        settings[role] = None if token_id is None else definition.id_to_token(token_id)
    return added | {"tokenizer_config.json": _json_file(settings)}


def _from_tiktoken(tokenizer: TiktokenTokenizer) -> tokenizers.Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter: Any = TikTokenConverter(pattern=tokenizer.word_pattern, extra_special_tokens=tokenizer.special_tokens)
    converter.load_tiktoken_bpe = lambda _: tokenizer.ranks
    definition = converter.converted()
    bos = definition.id_to_token(tokenizer.bos_id)  # Every document began with it in training.
    framing = tokenizers.processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos}:1 $B:1", [(bos, tokenizer.bos_id)])
    definition.post_processor = tokenizers.processors.Sequence([definition.post_processor, framing])
    return definition


def _json_file(values: dict[str, Any]) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


def _open_files(files: dict[str, bytes]) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        return open_tokenizer(folder)
