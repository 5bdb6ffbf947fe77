"""English that every CPython ships, and the tokenizer that is trained on it."""

import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from torchtitan.stagewise.data.disk_cache import CacheEntry, digest

_TRAINER_OPTIONS: dict[str, Any] = {
    "model_type": "bpe",
    "vocab_size": 2048,
    "hard_vocab_limit": False,
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "num_threads": 1,
    "minloglevel": 2,
}
# With this beside the model, `transformers` opens an exported checkpoint's tokenizer.
_TOKENIZER_CONFIG = {
    "tokenizer_class": "LlamaTokenizer",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "add_bos_token": True,
}
_HELD_OUT_MODULES = (
    *("argparse", "configparser", "difflib", "doctest", "ftplib", "gettext", "http.cookies", "inspect", "pickle"),
    *("pickletools", "pydoc", "random", "re", "sched", "shelve", "smtplib", "socketserver", "statistics", "timeit"),
)


def language_reference() -> list[str]:
    """The topics of ``help()``, one document each."""
    from pydoc_data.topics import topics

    return list(dict.fromkeys(topics[name] for name in sorted(topics)))


def library_introductions() -> list[str]:
    """The docstrings of some standard modules, which neither training nor the tokenizer has seen."""
    return [import_module(name).__doc__ or "" for name in _HELD_OUT_MODULES]


CORPORA: dict[str, Callable[[], list[str]]] = {"pydoc": language_reference, "pydoc_validation": library_introductions}


def builtin_tokenizer(cache: Path) -> Path:
    """The folder of the built-in SentencePiece model, which is trained if it is not cached."""
    import sentencepiece

    documents = language_reference()

    def train(folder: Path) -> None:
        lines = (line for document in documents for line in document.splitlines() if line)
        # Given a path, the trainer would write that path into the model, and no two models would be equal.
        with (folder / "tokenizer.model").open("wb") as model:
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **_TRAINER_OPTIONS)
        (folder / "tokenizer_config.json").write_text(json.dumps(_TOKENIZER_CONFIG, indent=2))

    key = digest(documents, _TRAINER_OPTIONS, _TOKENIZER_CONFIG)
    return CacheEntry(cache / "tokenizers" / key, train).fill()
