"""One tokenizer interface over SentencePiece, Hugging Face's ``tokenizers`` and tiktoken."""

import base64
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from torchtitan.components.tokenizer import BaseTokenizer

from torchtitan.stagewise.data.corpus import in_blocks
from torchtitan.stagewise.data.disk_cache import digest
from torchtitan.stagewise.data.tokenizer.segments import encode_segments, split_document

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")

_BATCH_SEGMENTS = 16_384
_BATCH_CHARACTERS = 2_000_000
_USUAL_TOKENS = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "<|startoftext|>", "[BOS]", "[CLS]"),
    "eos_token": ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>", "[EOS]", "[SEP]"),
}
# A tiktoken file holds only the merges. The rule that cuts text into words and the special tokens are Llama 3's.
_LLAMA3_WORDS = "|".join(
    (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)
_LLAMA3_ORDINARY_COUNT = 128_000
_LLAMA3_SPECIAL_COUNT = 256
_LLAMA3_SPECIAL = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}


class Tokenizer(BaseTokenizer):
    """Upstream's interface, plus what the token cache and an export need."""

    files: list[Path]
    """The local files that make up the tokenizer; the vocabulary comes first."""

    fingerprint: str
    """Follows the vocabulary's content, not its path."""

    repeats_markers = False
    """Whether a document gets a BOS and an EOS even if its text has them already."""

    def __init__(self, files: list[Path], size: int, bos_id: int | None, eos_id: int | None) -> None:
        super().__init__()
        self.files, self.vocab_size, self.bos_id, self.eos_id = files, size, bos_id, eos_id
        rules = [files[0], *(file for file in files[1:] if file.name == "merges.txt")]
        self.fingerprint = digest([xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in rules], bos_id, eos_id)

    def get_vocab_size(self) -> int:
        return self.vocab_size

    def encode(self, text: str, add_bos: bool = False, add_eos: bool = False) -> list[int]:
        return self._framed(self._encode_all([text])[0], add_bos, add_eos)

    def encode_document(self, text: str) -> list[int]:
        return np.concatenate(list(self.encode_documents([text]))).tolist()

    def encode_documents(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        """The tokens of many texts, each between BOS and EOS, in arrays of a bounded size. It uses several cores."""
        segments = chain.from_iterable(split_document(text, self._encode_all) for text in texts)
        for block in in_blocks(segments, _BATCH_SEGMENTS, _BATCH_CHARACTERS):
            tokens: list[int] = []
            for segment, ids in zip(block, encode_segments(block, self._encode_all), strict=True):
                has_bos, has_eos = (False, False) if self.repeats_markers else self.markers_in(segment.text)
                add_bos, add_eos = not (segment.context or has_bos), segment.is_last and not has_eos
                tokens += self._framed(ids, add_bos, add_eos)
            yield np.array(tokens, np.uint32)

    def encode_ordinary(self, text: str) -> list[int]:
        """The ids that the text would have with no added tokens."""
        return self._encode_all([text])[0]

    def ordinary_tokens(self) -> list[str]:
        """The vocabulary by id, in the format's own spelling. Empty if the tokenizer does not tell."""
        return []

    def added_tokens(self) -> dict[str, int]:
        """The tokens that are found in a text before the vocabulary's rules apply."""
        return {}

    def markers_in(self, text: str) -> tuple[bool, bool]:
        """Whether a text begins with BOS and whether it ends with EOS, as one that a chat template rendered may."""
        return False, False

    def decode_with_markers(self, token_ids: Sequence[int]) -> str:
        text = self.decode(list(token_ids))
        return f"{text}<EOS>" if token_ids[-1] == getattr(self, "eos_id", None) else text

    def _framed(self, ids: list[int], add_bos: bool, add_eos: bool) -> list[int]:
        head = [self.bos_id] if add_bos and self.bos_id is not None else []
        tail = [self.eos_id] if add_eos and self.eos_id is not None else []
        return head + ids + tail

    @abstractmethod
    def _encode_all(self, texts: list[str]) -> list[list[int]]: ...


class SentencePieceTokenizer(Tokenizer):
    """A ``tokenizer.model`` as Llama 2 has it."""

    def __init__(self, files: list[Path]) -> None:
        import sentencepiece

        self._model = sentencepiece.SentencePieceProcessor(model_proto=files[0].read_bytes())
        bos_id, eos_id = (token if token >= 0 else None for token in (self._model.bos_id(), self._model.eos_id()))
        super().__init__(files, self._model.vocab_size(), bos_id, eos_id)

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        return self._model.encode(texts)

    def ordinary_tokens(self) -> list[str]:
        return self._model.id_to_piece(list(range(self._model.vocab_size())))

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._model.decode(list(token_ids))


class TiktokenTokenizer(Tokenizer):
    """A ``tokenizer.model`` as Llama 3 has it: one token in base64 and its rank on each line."""

    def __init__(self, files: list[Path]) -> None:
        import tiktoken

        rows = (line.split() for line in files[0].read_text("utf-8-sig").splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
        count = len(ranks)
        if sorted(ranks.values()) != list(range(count)) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("some tokens are missing")
        self.is_llama3 = count == _LLAMA3_ORDINARY_COUNT
        special = {
            f"<|{_LLAMA3_SPECIAL.get(index, f'special_token_{index}')}|>": count + index
            for index in range(_LLAMA3_SPECIAL_COUNT)
        }
        self.ranks, self.word_pattern, self.special_tokens = ranks, _LLAMA3_WORDS, list(special)
        self._model = tiktoken.Encoding("llama3", pat_str=_LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens=special)
        super().__init__(files, count + len(special), bos_id=count, eos_id=count + 1)

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        return self._model.encode_ordinary_batch(texts)

    def encode_ordinary(self, text: str) -> list[int]:
        return self._model.encode_ordinary(text)

    def ordinary_tokens(self) -> list[str]:
        return [token.decode("latin-1") for token in sorted(self.ranks, key=self.ranks.__getitem__)]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._model.decode([token for token in token_ids if token < self.vocab_size - _LLAMA3_SPECIAL_COUNT])


class JsonTokenizer(Tokenizer):
    """A ``tokenizer.json``, or the older pair of ``vocab.json`` and ``merges.txt``."""

    def __init__(self, files: list[Path]) -> None:
        if files[0].name == "vocab.json":
            definition = tokenizers.ByteLevelBPETokenizer(str(files[0]), str(files[0].with_name("merges.txt"))).to_str()
        else:
            definition = files[0].read_text("utf-8-sig")
        self._model = tokenizers.Tokenizer.from_str(definition)
        # A file saved after fine-tuning may keep these on, which would cut, pad or randomly split every document.
        if isinstance(self._model.model, tokenizers.models.BPE):
            self._model.model.dropout = None
        self._model.no_truncation()
        self._model.no_padding()
        settings = [json.loads(file.read_bytes()) for file in files if file.name in SETTINGS_FILES]
        bos_id, eos_id = (self._special_id(role, settings) for role in ("bos_token", "eos_token"))
        super().__init__(files, max(self._model.get_vocab().values()) + 1, bos_id, eos_id)
        names = {number: name for name, number in self.added_tokens().items()}
        self._bos_text, self._eos_text = (None if each is None else names.get(each) for each in (bos_id, eos_id))

    def markers_in(self, text: str) -> tuple[bool, bool]:
        has_bos = self._bos_text is not None and text.lstrip().startswith(self._bos_text)
        has_eos = self._eos_text is not None and text.rstrip().endswith(self._eos_text)
        return has_bos, has_eos

    def _special_id(self, role: str, settings: list[dict[str, Any]]) -> int | None:
        declared = [each[role] for each in settings if role in each]
        if not declared:
            usual = (self._model.token_to_id(token) for token in _USUAL_TOKENS[role])
            return next((token_id for token_id in usual if token_id is not None), None)
        token = declared[0]["content"] if isinstance(declared[0], dict) else declared[0]
        if token is None:
            return None
        if self._model.token_to_id(token) is None:
            self._model.add_special_tokens([token])
        return self._model.token_to_id(token)

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        if len(texts) == 1:  # A batch would start a pool of threads that never ends.
            return [self._model.encode(texts[0], add_special_tokens=False).ids]
        return [encoding.ids for encoding in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_ordinary(self, text: str) -> list[int]:
        bare = tokenizers.Tokenizer(self._model.model)
        bare.normalizer, bare.pre_tokenizer = self._model.normalizer, self._model.pre_tokenizer
        return bare.encode(text).ids

    def ordinary_tokens(self) -> list[str]:
        tokens = {number: token for token, number in self._model.get_vocab(with_added_tokens=False).items()}
        return [tokens.get(number, "") for number in range(max(tokens, default=-1) + 1)]

    def added_tokens(self) -> dict[str, int]:
        return {token.content: number for number, token in sorted(self._model.get_added_tokens_decoder().items())}

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._model.decode(list(token_ids))


class CustomTokenizer(Tokenizer):
    """The tokenizer of a custom ``TrainSpec``, which has only upstream's interface and no files that we know of."""

    def __init__(self, custom: BaseTokenizer) -> None:
        self._custom, self.files, self.vocab_size = custom, [], custom.get_vocab_size()
        self.fingerprint = digest(type(custom).__qualname__, self.vocab_size)

    def encode_documents(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        """Whole and one by one, as upstream's loader does: only the tokenizer knows how it frames a document."""
        for text in texts:
            yield np.array(self.encode(text, add_bos=True, add_eos=True), np.uint32)

    def encode(self, text: str, add_bos: bool = False, add_eos: bool = False) -> list[int]:
        return self._custom.encode(text, add_bos=add_bos, add_eos=add_eos)

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._custom.decode(list(token_ids))


def adapted(tokenizer: BaseTokenizer) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else CustomTokenizer(tokenizer)
