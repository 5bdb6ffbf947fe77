"""Conversations that are tokenized once into flat files, and packed once for each ``seq_len``."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.stagewise.data.cached_samples import IndexedSamples
from torchtitan.stagewise.data.chat.encoding import ChatEncoder, EncodedChat
from torchtitan.stagewise.data.chat.packing import Packing
from torchtitan.stagewise.data.corpus import in_blocks
from torchtitan.stagewise.data.disk_cache import CacheEntry, digest
from torchtitan.stagewise.data.files.conversations import Conversation
from torchtitan.stagewise.data.samples import Sample
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer

_ENCODED_TOGETHER = 256
_ENCODED_CHARACTERS = 1_000_000
_PACKED_TOGETHER = 4096
_CHAT = np.dtype([("start", "<u8"), ("length", "<u4"), ("trained", "<u4")])
_INDEX = "<u8"


def write_chats(
    conversations: Iterable[Conversation], tokenizer: Tokenizer, folder: Path, facts: dict[str, Any]
) -> Iterator[np.ndarray]:
    """Yield each conversation's tokens, and write what else is known of it into ``folder`` and ``facts``."""
    encoder = ChatEncoder(tokenizer)
    start, longest = 0, 0
    with (folder / "trained.bin").open("wb") as masks, (folder / "chats.bin").open("wb") as table:
        for block in in_blocks(conversations, _ENCODED_TOGETHER, _ENCODED_CHARACTERS):
            for conversation, chat in zip(block, encoder.encode(block), strict=True):
                if not start:
                    facts["preview"] = encoder.preview(chat)
                if len(chat) > longest:
                    longest = len(chat)
                    facts["longest"] = [conversation.place, longest]
                masks.write(chat.trained.tobytes())
                table.write(np.array((start, len(chat), chat.trained[1:].sum()), _CHAT).tobytes())
                start += len(chat)
                yield chat.ids


def _write_rows(tokenized: Path, packing: Packing, folder: Path) -> None:
    totals = dict.fromkeys(("conversations", "skipped", "rows", "tokens", "trained"), 0)
    with (
        (tokenized / "chats.bin").open("rb") as table,
        (folder / "members.bin").open("wb") as members,
        (folder / "row_ends.bin").open("wb") as row_ends,
    ):
        while len(block := np.frombuffer(table.read(_PACKED_TOGETHER * _CHAT.itemsize), _CHAT)):
            first = totals["conversations"] + totals["skipped"]
            for row in packing.rows(block["length"].tolist()):
                totals["conversations"] += len(row)
                totals["rows"] += 1
                members.write((np.array(row) + first).astype(_INDEX).tobytes())
                row_ends.write(np.array(totals["conversations"], _INDEX).tobytes())
            kept = block[block["length"] <= packing.seq_len]
            totals["skipped"] += len(block) - len(kept)
            totals["tokens"] += int(kept["length"].sum())
            totals["trained"] += int(kept["trained"].sum())
    (folder / "totals.json").write_text(json.dumps(totals))


class CachedChats(IndexedSamples):
    def __init__(self, name: str, tokenized: Path, facts: dict[str, Any], packing: Packing, form: str) -> None:
        key = digest(tokenized.name, facts["text"], (tokenized / "tokens.bin").stat().st_size, astuple(packing))
        packed = CacheEntry(tokenized.parents[1] / "packing" / key, partial(_write_rows, tokenized, packing)).fill()
        totals = json.loads((packed / "totals.json").read_bytes())
        if totals["skipped"] and not (packing.skips_long and totals["rows"]):
            place, length = facts["longest"]
            raise packing.too_long(place, length, totals["skipped"] - 1, none_fits=not totals["rows"])
        self.name, self.seq_len, self.fingerprint, self.form = name, packing.seq_len, facts["text"], form
        self.per_epoch = totals["rows"]
        self.summary, self.preview = f"{name} holds {packing.summary(**totals)}", facts["preview"]
        self._packing = packing
        self._tokens = np.memmap(tokenized / "tokens.bin", facts["dtype"], mode="r")
        self._trained = np.memmap(tokenized / "trained.bin", bool, mode="r")
        self._chats = np.memmap(tokenized / "chats.bin", _CHAT, mode="r")
        self._members = np.memmap(packed / "members.bin", _INDEX, mode="r")
        self._row_ends = np.memmap(packed / "row_ends.bin", _INDEX, mode="r")

    def _sample(self, index: int) -> Sample:
        first = self._row_ends[index - 1] if index else 0
        chats = []
        for start, length, _ in self._chats[self._members[first : self._row_ends[index]]].tolist():
            chats.append(EncodedChat(self._tokens[start : start + length], self._trained[start : start + length]))
        return self._packing.sample(chats)
