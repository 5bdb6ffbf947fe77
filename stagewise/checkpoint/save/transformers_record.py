"""What a checkpoint records of a transformers model, so that it can be exported with nothing else at hand.

Neither transformers nor peft is imported here: a process that holds such a model has done so already.
"""

import base64
import json
import logging
import os
import re
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import nn

from stagewise.checkpoint.state.items import keys_by_parameter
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
    *("vocab.json", "vocab.txt", "spm.model", "sentencepiece.model", "prophetnet.tokenizer", "vocab-src.json"),
)
"""The files of which a tokenizer needs at least one."""

TOKENIZER_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("normalizer.json", "source.spm", "target.spm", "target_vocab.json", "vocab-tgt.json", "spm_char.model"),
    *("bpe.codes", "dict.txt", "entity_vocab.json", "emoji.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json"),
    *("chat_template.jinja", "chat_template.json", *VOCABULARY_FILES),
)
"""The files that a tokenizer may have, beside its folder of further chat templates."""

PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
"""The files that say how a model's images, videos and sound are prepared."""

_SOURCE_CONFIG = "config.json"
_TEMPLATE = re.compile(r"additional_chat_templates/[^/\\\x00]+\.jinja")
_SECOND_TOKENIZER = re.compile(r"\w+_tokenizer/(?P<file>.+)")
_LARGEST_ASSET = 256 << 20
_ATTRIBUTE = "_stagewise_assets"


def is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or bool(_TEMPLATE.fullmatch(name))


def is_processor_file(name: str) -> bool:
    second = _SECOND_TOKENIZER.fullmatch(name)
    return name in PROCESSOR_FILES or bool(second and second["file"] in TOKENIZER_FILES)


def is_asset(name: str) -> bool:
    """Whether a path in a model's folder is one of its small files. The source's config tells what has changed."""
    return name in (GENERATION_FILE, _SOURCE_CONFIG) or is_tokenizer_file(name) or is_processor_file(name)


def asset_names(folder: Store) -> list[str]:
    names = folder.names()
    for inner in [name for name in names if name.endswith(("_chat_templates", "_tokenizer"))]:
        if folder.size(inner) is None:
            names += [f"{inner}/{name}" for name in folder.child(inner).names()]
    return sorted(filter(is_asset, names))


def read_tokenizer_files(folder: Store) -> dict[str, bytes]:
    """The files of the tokenizer in a folder, with all of its chat templates, by their paths there."""
    return {name: content for name, content in Assets.read(folder, "").files.items() if is_tokenizer_file(name)}


@dataclass(frozen=True)
class Assets:
    """The small files of a model's folder, kept in memory because the folder may move."""

    source: str
    files: dict[str, bytes]
    own: tuple[str, ...] = ()
    """The files that the user gave in place of the source's."""
    absent: tuple[str, ...] = ()
    """The model's tensors that the source lacks, such as a new head."""

    @classmethod
    def read(cls, folder: Store, source: str) -> Self:
        contents = {name: folder.read(name) for name in asset_names(folder)}
        return cls(source, {name: content for name, content in contents.items() if content is not None})

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """A record comes from a checkpoint, so only known names and bounded sizes are taken."""
        files = {}
        for name, packed in record.get("assets", {}).items():
            if is_asset(name):
                stream = zlib.decompressobj()
                files[name] = stream.decompress(base64.b64decode(packed), _LARGEST_ASSET)
                if not stream.eof:
                    raise CorruptCheckpointError(f"the checkpoint's copy of {name!r} is not whole. Pass --tokenizer.")
        own = tuple(name for name in record.get("own_assets", ()) if name in files)
        return cls(str(record.get("source") or ""), files, own, tuple(record.get("absent", ())))

    def with_own_files(self, own: Mapping[str, bytes]) -> Self:
        """A tokenizer replaces all of the earlier one, and leaves the processor. A processor may replace both."""
        kept = self.files
        for is_of_kind in (is_tokenizer_file, is_processor_file):
            if any(map(is_of_kind, own)):
                kept = {name: content for name, content in kept.items() if not is_of_kind(name)}
        return replace(self, files=kept | dict(own), own=(*(name for name in self.own if name in kept), *own))

    def attach_to(self, model: nn.Module) -> None:
        """As an attribute, which the parts of a split inherit."""
        vars(model)[_ATTRIBUTE] = self

    @cached_property
    def packed(self) -> dict[str, str]:
        return {name: base64.b64encode(zlib.compress(content, 3)).decode() for name, content in self.files.items()}


def kept_assets(model: nn.Module) -> Assets | None:
    return vars(model).get(_ATTRIBUTE)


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
    if kept_assets(model) is None and (folder := source if os.path.isdir(source) else _cached_folder(source)):
        Assets.read(open_store(folder), source).attach_to(model)
    return kept_assets(model)


def _cached_folder(name: str) -> str | None:
    """The copy of a model on the Hub that ``from_pretrained`` left in the cache."""
    try:
        found = sys.modules["huggingface_hub"].try_to_load_from_cache(name, _SOURCE_CONFIG)
    except ValueError:  # It is no such name.
        return None
    return os.path.dirname(found) if isinstance(found, str) else None


def is_merged(parts: Sequence[nn.Module]) -> bool:
    """Whether peft's ``merge_adapter()`` has added an adapter to these parts' base weights."""
    return any(vars(module).get("merged_adapters") for part in parts for module in part.modules())


def trainable_names(parts: Sequence[nn.Module]) -> list[str]:
    return [key.name for keys in keys_by_parameter(parts).values() for key in keys if key.value.requires_grad]


def trained_beside_adapter(parts: Sequence[nn.Module]) -> list[str]:
    """The weights of a peft model's parts that train and are not LoRA's. An export of the adapter needs them too."""
    has_adapter = bool(parts) and transformers_model(parts[0])[1] is not None
    return [name for name in trainable_names(parts) if ".lora_" not in name] if has_adapter else []


def own_generation_config(model: Any) -> Any:
    """The model's generation config, unless it is only what ``from_config`` derives from the model's config."""
    config = getattr(model, "generation_config", None)
    if config is None or config.to_json_string() == type(config).from_model_config(model.config).to_json_string():
        return None
    return config


def transformers_details(parts: Sequence[nn.Module], trained: Iterable[str]) -> dict[str, Any]:
    """The ``details`` that describe the model of these parts: none, unless it is one of transformers.

    ``trained`` has what ``trained_beside_adapter`` gave on all ranks.
    """
    try:
        model, peft_model = transformers_model(parts[0]) if parts else (None, None)
        return {RECORD_KEY: _record(parts, model, peft_model, trained)} if model is not None else {}
    except Exception as error:  # The weights matter more, so nothing here may fail a save.
        logger.warning("The checkpoint will not record its model (%s). To export it, pass --config.", error)
        return {}


def _record(parts: Sequence[nn.Module], model: Any, peft_model: Any, trained: Iterable[str]) -> dict[str, Any]:
    assets, generation = assets_of(model), own_generation_config(model)
    record = {
        "architecture": architecture_of(model).__name__,
        "config": json.loads(model.config.to_json_string()),
        "generation_config": json.loads(generation.to_json_string()) if generation else None,
        "source": assets.source if assets else str(model.config.name_or_path),
        "assets": assets.packed if assets else {},
        "own_assets": list(assets.own) if assets else [],
    }
    if peft_model is not None:
        adapters = {name: config.to_dict() for name, config in peft_model.peft_config.items()}
        record["adapters"] = json.loads(json.dumps(adapters, default=sorted))  # Target modules are a set.
        record["active_adapters"] = list(peft_model.active_adapters)
        record["absent"] = list(assets.absent) if assets else []
        record["trainable"] = sorted(set(trained))
        record["merged"] = is_merged(parts)
    return record
