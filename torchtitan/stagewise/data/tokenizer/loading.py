"""From ``model.hf_assets_path`` to a tokenizer: finds the files and tells their format by content."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from stagewise.errors import ConfigError
from stagewise.huggingface import cached_hub_folder, could_be_hub_name, download_from_hub
from stagewise.names import summarize_names
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.data.builtin_text import builtin_tokenizer
from torchtitan.stagewise.data.child_process import run_in_child
from torchtitan.stagewise.data.disk_cache import cache_root
from torchtitan.stagewise.data.files.decoding import LFS_POINTER
from torchtitan.stagewise.data.tokenizer.backends import (
    SETTINGS_FILES,
    JsonTokenizer,
    SentencePieceTokenizer,
    TiktokenTokenizer,
    Tokenizer,
)
from torchtitan.stagewise.data.tokenizer.transformers_tokenizer import NAMED_TEMPLATES, with_added_tokens

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "original/tokenizer.model", "spiece.model", "vocab.json")
_COMPANIONS = (*SETTINGS_FILES, "merges.txt", "added_tokens.json", "chat_template.jinja")
_UPSTREAM_TEST_ASSET = re.compile(r"(^|/)tests?/assets/(tokenizer|test_tiktoken\.model)")
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* [0-9]+\s")
_ADVICE = (
    "Set --model.hf_assets_path to a tokenizer file, its folder or a Hugging Face model name, "
    'or to "" for the built-in tokenizer.'
)


def build_tokenizer(job_config: JobConfig) -> Tokenizer:
    """Open the tokenizer that ``model.hf_assets_path`` names, or the built-in one, with ``model.added_tokens``."""
    model, cache = job_config.model, cache_root(job_config.training.cache_folder)
    tokenizer = open_tokenizer(model.hf_assets_path or str(builtin_tokenizer(cache)))
    if not model.added_tokens:
        return tokenizer
    grown = with_added_tokens(tokenizer.files, tokenizer.fingerprint, model.added_tokens, cache)
    if not grown.is_whole():
        run_in_child(grown.fill, "add model.added_tokens to the tokenizer")
    return open_tokenizer(str(grown.folder))


def open_tokenizer(location: str) -> Tokenizer:
    """The tokenizer at a path, or of a model on the Hub."""
    path = locate_assets(location)
    vocabulary = _vocabulary_in(path) if path.is_dir() else path
    beside = [vocabulary.with_name(n) for n in _COMPANIONS if n != "merges.txt" or vocabulary.name == "vocab.json"]
    try:
        kind, description = _recognize(vocabulary)
    except OSError as error:
        raise ConfigError(f"Cannot read the tokenizer {vocabulary}: {error.strerror}.") from error
    try:
        return kind([vocabulary, *(file for file in beside if file.is_file() and file != vocabulary)])
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(
            f"{vocabulary} starts like {description}, but is not a whole one: {error}. {_ADVICE}"
        ) from error


def locate_assets(location: str) -> Path:
    """The local file or folder that ``model.hf_assets_path`` stands for."""
    path = Path(location).expanduser()
    if path.exists():
        return path.absolute()
    if _UPSTREAM_TEST_ASSET.search(location):
        raise ConfigError(
            f"The tokenizer {location} is a test file of a torchtitan checkout, and is not here. "
            'Pass --model.hf_assets_path "" to use the built-in tokenizer, which fits the debug model.'
        )
    if not could_be_hub_name(location):
        raise ConfigError(f"The tokenizer {path.absolute()} does not exist. {_ADVICE}")
    return _download(location)


def _download(name: str) -> Path:
    """A copy in the hub's cache is used as it is: no request is made, and it cannot change under a running job."""
    if not cached_hub_folder(name, _VOCABULARIES):
        run_in_child(lambda: download_from_hub(name, _wanted_files), f"download the tokenizer of {name}")
    if folder := cached_hub_folder(name, _VOCABULARIES):
        return folder
    raise ConfigError(f"The Hugging Face model {name} has none of {', '.join(_VOCABULARIES)}. {_ADVICE}")


def _wanted_files(held: Collection[str]) -> list[str]:
    """The vocabulary comes last, so that its presence in the cache means that the download ended."""
    settings = [name for name in held if name in _COMPANIONS or name.startswith(f"{NAMED_TEMPLATES}/")]
    return settings + [name for name in _VOCABULARIES if name in held][:1]


def _vocabulary_in(folder: Path) -> Path:
    for name in _VOCABULARIES:
        if (folder / name).is_file():
            return folder / name
    if len(models := list(folder.glob("*.model"))) == 1:
        return models[0]
    held = summarize_names(file.name for file in folder.iterdir()) or "nothing"
    raise ConfigError(f"{folder} holds no tokenizer.json or tokenizer.model; it holds {held}. {_ADVICE}")


def _recognize(file: Path) -> tuple[Callable[[list[Path]], Tokenizer], str]:
    with file.open("rb") as stream:
        head = stream.read(1024).removeprefix(b"\xef\xbb\xbf")
    if head.startswith(LFS_POINTER):
        raise ConfigError(f"{file} is a Git LFS pointer, not the tokenizer itself. Fetch it with `git lfs pull`.")
    if head.lstrip().startswith(b"{"):
        return JsonTokenizer, "a Hugging Face tokenizer"
    if _TIKTOKEN_LINE.match(head):
        return TiktokenTokenizer, "a tiktoken file"
    if head[:1] == head[2:3] == b"\n":  # The protobuf tags of the first piece and of its text.
        return SentencePieceTokenizer, "a SentencePiece model"
    raise ConfigError(f"{file} is not a SentencePiece model, a tokenizer.json or a tiktoken file. {_ADVICE}")
