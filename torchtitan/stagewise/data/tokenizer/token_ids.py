"""Whether two tokenizers give the same text the same ids, judged from a small record of the earlier one.

The files cannot tell: one tokenizer has many spellings, and added tokens change the file but no other id.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from stagewise.names import summarize_names
from torchtitan.stagewise.data.disk_cache import digest
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer, adapted

_SAMPLED_WORDS = 4096
# Records are compared by the ids of this text, so it can never change. Formats differ on space at either end.
_SAMPLE = (
    "The quick brown fox doesn't jump over 1234567 lazy dogs, and I'll tell you WHY: it's 3.14159 metres high!\n"
    "def total(values):\n    return sum(x ** 2 for x in values if x is not None)  # $100 (50%)\n\n"
    "Größe, déjà vu, mañana. Привет, мир. 你好世界。 こんにちは 🙂 end"
)


def tokenizer_record(tokenizer: Any) -> dict[str, Any]:
    """What a checkpoint's ``details`` say of a tokenizer. A custom train spec's may have no files, or be ``None``."""
    return {
        "tokenizer": [str(file) for file in getattr(tokenizer, "files", ())],
        "tokenizer_fingerprint": getattr(tokenizer, "fingerprint", None),
        "tokenizer_ids": _ids_record(adapted(tokenizer)) if hasattr(tokenizer, "get_vocab_size") else None,
    }


def _ids_record(tokenizer: Tokenizer) -> dict[str, Any]:
    tokens, added = tokenizer.ordinary_tokens(), tokenizer.added_tokens()
    return {
        "format": type(tokenizer).__name__,
        "size": len(tokens),
        "vocabulary": _vocabulary_digest(tokenizer, tokens, added.values()),
        "sample": _sample_digest(tokenizer),
        "added": added,
    }


def tokenizer_difference(record: Mapping[str, Any], tokenizer: Any) -> str | None:
    """How it gives text other ids than ``record``, a ``tokenizer_ids``. New tokens and renamed spare ones are none."""
    if not hasattr(tokenizer, "get_vocab_size"):
        return None
    tokenizer = adapted(tokenizer)
    if len({record["sample"], _sample_digest(tokenizer)} - {None}) > 1:
        return "it gives the same text other ids"
    if record["format"] != type(tokenizer).__name__:  # Each format spells its tokens in its own way.
        return None
    tokens, added = tokenizer.ordinary_tokens(), tokenizer.added_tokens()
    if record["vocabulary"] != _vocabulary_digest(tokenizer, tokens[: record["size"]], record["added"].values()):
        return "its vocabulary or its merges differ"
    moved = []
    for token, number in record["added"].items():
        if added.get(token, number) != number or number >= tokenizer.get_vocab_size():
            moved.append(token)
    return f"it lacks or has moved {summarize_names(moved)}" if moved else None


def _vocabulary_digest(tokenizer: Tokenizer, tokens: list[str], added_ids: Collection[int]) -> str:
    """Words from all over the vocabulary are encoded too, since the merges decide which of its tokens are used."""
    skipped = set(added_ids)
    kept = ["" if number in skipped else token for number, token in enumerate(tokens)]
    words = re.findall("[A-Za-z]+", " ".join(kept[:: 1 + len(kept) // _SAMPLED_WORDS]))
    return digest(kept, tokenizer.encode_ordinary(" ".join(words)) if words else [])


def _sample_digest(tokenizer: Tokenizer) -> str | None:
    try:
        return digest([int(number) for number in tokenizer.encode_ordinary(_SAMPLE)])
    except Exception:  # A tokenizer that was made for one alphabet may fail in any way on another.
        return None
