"""What a checkpoint records of a transformers model, so that it can be exported with nothing else at hand.

Neither transformers nor peft is imported here: a process that holds such a model has done so already.
"""

import base64
import json
import logging
import os
import sys
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from stagewise.checkpoint.state.items import Models
from stagewise.checkpoint.storage import Store, open_store
from stagewise.errors import CorruptCheckpointError
from stagewise.pipeline.wrappers import canonical_names

logger = logging.getLogger("stagewise")

RECORD_KEY = "transformers"
"""Where the record stands in a checkpoint's ``details``."""

GENERATION_FILE = "generation_config.json"
"""The file of a model's folder that holds its settings for ``generate``."""

VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("vocab.json", "vocab.txt"),
)
"""The files of which a tokenizer needs at least one."""

TOKENIZER_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", *VOCABULARY_FILES),
)
"""Every file that a tokenizer may have."""

ASSET_FILES = (GENERATION_FILE, *TOKENIZER_FILES)
"""The files of a model's folder that neither its modules nor its config hold."""

_LARGEST_ASSET = 256 << 20


class Assets:
    """The tokenizer and generation config of a model's folder, kept in memory because the folder may move."""

    def __init__(self, folder: Store, source: str) -> None:
        self.source = source
        present = set(folder.names())
        contents = {name: folder.read(name) for name in ASSET_FILES if name in present}
        self.files = {name: content for name, content in contents.items() if content is not None}

    @cached_property
    def packed(self) -> dict[str, str]:
        return {name: base64.b64encode(zlib.compress(content, 3)).decode() for name, content in self.files.items()}


ASSETS_OF_MODEL: WeakKeyDictionary[nn.Module, Assets] = WeakKeyDictionary()


def unpack_assets(packed: Mapping[str, str]) -> dict[str, bytes]:
    """The files of a record. It comes from a checkpoint, so only known names and bounded sizes are taken."""
    files = {}
    for name in filter(packed.__contains__, ASSET_FILES):
        stream = zlib.decompressobj()
        files[name] = stream.decompress(base64.b64decode(packed[name]), _LARGEST_ASSET)
        if not stream.eof:
            raise CorruptCheckpointError(f"the checkpoint's copy of {name} is not whole. Pass --tokenizer.")
    return files


def without_assets(details: Mapping[str, Any]) -> Mapping[str, Any]:
    """``details`` fit to print: the record's files by name, without their megabytes."""
    record = details.get(RECORD_KEY)
    if not (isinstance(record, dict) and isinstance(record.get("assets"), dict)):
        return details
    return {**details, RECORD_KEY: record | {"assets": list(record["assets"])}}


def transformers_model(part: nn.Module) -> tuple[Any, Any]:
    """The ``PreTrainedModel`` that a part is, under any wrappers, and the ``PeftModel`` around it. Each may be None."""
    models, peft = sys.modules.get("transformers.modeling_utils"), sys.modules.get("peft.peft_model")
    if models is None:
        return None, None
    for path, module in part.named_modules():
        is_peft = peft is not None and isinstance(module, peft.PeftModel)
        if is_peft or isinstance(module, models.PreTrainedModel):
            if canonical_names(part)(f"{path}.key".removeprefix(".")) != "key":
                break
            base = next((each for each in module.modules() if isinstance(each, models.PreTrainedModel)), None)
            return base, module if is_peft and base is not None else None
    return None, None


def architecture_of(model: nn.Module) -> Any:
    """The model's class as transformers knows it. FSDP, for one, turns a module into a subclass of its own."""
    classes = [each for each in type(model).__mro__ if not each.__module__.startswith("torch.")]
    for each in classes:
        if each.__module__.startswith("transformers.models.") and not each.__name__.endswith("PreTrainedModel"):
            return each
    return next(each for each in classes if not each.__name__.startswith("FSDP"))


def assets_of(model: Any) -> Assets | None:
    """Those that ``load_pretrained`` found, or else those of the folder that the model's config came from."""
    source = str(model.config.name_or_path)
    if model not in ASSETS_OF_MODEL and os.path.isdir(source):
        ASSETS_OF_MODEL[model] = Assets(open_store(source), source)
    return ASSETS_OF_MODEL.get(model)


def own_generation_config(model: Any) -> Any:
    """The model's generation config, unless it is only what ``from_config`` derives from the model's config."""
    config = getattr(model, "generation_config", None)
    if config is None or config.to_json_string() == type(config).from_model_config(model.config).to_json_string():
        return None
    return config


def transformers_details(parts: Models) -> dict[str, Any]:
    """The ``details`` that describe the model of these parts: none, unless it is one of transformers."""
    first = parts[0] if isinstance(parts, list | tuple) and parts else parts
    try:
        model, peft_model = transformers_model(first) if isinstance(first, nn.Module) else (None, None)
        return {RECORD_KEY: _record(model, peft_model)} if model is not None else {}
    except Exception as error:  # The weights matter more, so nothing here may fail a save.
        logger.warning("The checkpoint will not record its model (%s). To export it, pass --config.", error)
        return {}


def _record(model: Any, peft_model: Any) -> dict[str, Any]:
    assets, generation = assets_of(model), own_generation_config(model)
    record = {
        "architecture": architecture_of(model).__name__,
        "config": json.loads(model.config.to_json_string()),
        "generation_config": json.loads(generation.to_json_string()) if generation else None,
        "source": assets.source if assets else str(model.config.name_or_path),
        "assets": assets.packed if assets else {},
    }
    if peft_model is not None:
        adapters = {name: config.to_dict() for name, config in peft_model.peft_config.items()}
        record["adapters"] = json.loads(json.dumps(adapters, default=sorted))  # Target modules are a set.
        record["active_adapters"] = list(peft_model.active_adapters)
    return record
