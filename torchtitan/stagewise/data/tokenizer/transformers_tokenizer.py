"""A job's tokenizer as transformers opens it, for what only transformers does: chat templates and added tokens."""

import json
from pathlib import Path
from typing import Any

import xxhash

from stagewise.errors import ConfigError
from torchtitan.stagewise.data.disk_cache import CacheEntry, digest

NAMED_TEMPLATES = "additional_chat_templates"


def has_chat_template(files: list[Path]) -> bool:
    for file in _with_named_templates(files):
        if file.suffix == ".jinja":
            return True
        if file.name == "tokenizer_config.json" and json.loads(file.read_bytes()).get("chat_template"):
            return True
    return False


def settings_fingerprint(files: list[Path]) -> str:
    """Follows what stands beside the vocabulary, such as the chat templates."""
    return digest([xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in _with_named_templates(files)[1:]])


def open_with_transformers(files: list[Path]) -> Any:
    from transformers import AutoTokenizer

    folder = files[0].parent
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class raises its own.
        cause = " ".join(str(error).split())[:200]
        raise ConfigError(
            f"Chat templates and model.added_tokens need a tokenizer that transformers opens, and it cannot open "
            f"{folder}: {cause} Give model.hf_assets_path a folder with tokenizer.json and tokenizer_config.json."
        ) from error


def with_added_tokens(files: list[Path], fingerprint: str, tokens: list[str], cache: Path) -> CacheEntry:
    """A copy of a tokenizer that has gained ``tokens``. As files, it is read and exported like any other."""
    for token in tokens:
        if not token.strip() or tokens.count(token) > 1:
            problem = "twice" if token.strip() else "which is blank"
            raise ConfigError(f"model.added_tokens holds {token!r}, {problem}. Remove it.")

    def write(folder: Path) -> None:
        from tokenizers import AddedToken

        tokenizer = open_with_transformers(files)
        new = [token for token in tokens if token not in tokenizer.get_added_vocab()]
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
        tokenizer.save_pretrained(folder)

    return CacheEntry(cache / "tokenizers" / digest(fingerprint, settings_fingerprint(files), tokens), write)


def _with_named_templates(files: list[Path]) -> list[Path]:
    return [*files, *sorted(files[0].parent.glob(f"{NAMED_TEMPLATES}/*.jinja"))] if files else []
