"""The files of a model's folder that its modules do not hold: the tokenizer, the processor, the generation config."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationConfig

from stagewise.checkpoint.save.transformers_record import (
    GENERATION_FILE,
    VOCABULARY_FILES,
    Assets,
    is_processor_file,
    is_tokenizer_file,
    kept_assets,
    own_generation_config,
    transformers_model,
)
from stagewise.checkpoint.storage import Store, open_store
from stagewise.checkpoint.storage.files import locate_file
from stagewise.checkpoint.storage.store import location_of
from stagewise.errors import ConfigError
from stagewise.huggingface.hub import model_folder
from stagewise.huggingface.model_config import read_json


def adopt_assets(
    parts: Sequence[nn.Module],
    folder: Store,
    source: str,
    tokenizer: Any,
    is_coordinator: bool,
    absent: Sequence[str] = (),
) -> None:
    """Give the parts the source's generation config, as ``from_pretrained`` does, and keep its other files."""
    models = [transformers_model(part)[0] for part in parts]
    if is_coordinator:
        assets, earlier = replace(Assets.read(folder, source), absent=tuple(absent)), kept_assets(models[0])
        if tokenizer is not None:
            assets = assets.with_own_files(files_of(tokenizer))
        elif earlier and earlier.own:
            assets = assets.with_own_files({name: earlier.files[name] for name in earlier.own})
        for model in models:
            assets.attach_to(model)
    generation = read_json(folder, GENERATION_FILE)
    for model in models:
        if generation and model.can_generate() and own_generation_config(model) is None:
            model.generation_config = GenerationConfig.from_dict(dict(generation))


def files_of(tokenizer: Any) -> dict[str, bytes]:
    """The files of a tokenizer or processor of transformers, or of the one in a folder, at a URL or on the Hub."""
    if hasattr(tokenizer, "save_pretrained"):
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer.save_pretrained(scratch)
            outermost = {file.name: file.read_bytes() for file in Path(scratch).iterdir() if file.is_file()}
            return Assets.read(open_store(scratch), "").files | outermost
    location = location_of(tokenizer)
    folder, name = locate_file(location)
    if name not in VOCABULARY_FILES or folder.size(name) is None:
        folder = model_folder(location, weights=False)
    files = preprocessing_files(Assets.read(folder, location).files)
    if not files:
        raise ConfigError(f"{tokenizer} holds no tokenizer.json or tokenizer.model. Give the tokenizer's folder.")
    return files


def preprocessing_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The processor's files among these, and the tokenizer's if it has its vocabulary."""
    has_vocabulary = any(name in files for name in VOCABULARY_FILES)
    chosen = {}
    for name, content in files.items():
        if is_processor_file(name) or (has_vocabulary and is_tokenizer_file(name)):
            chosen[name] = content
    return chosen
