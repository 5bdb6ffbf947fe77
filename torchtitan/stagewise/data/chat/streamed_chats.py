"""Conversations that are tokenized and packed while the job trains, a block at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from stagewise.errors import ConfigError
from torchtitan.stagewise.data.chat.encoding import ChatEncoder, EncodedChat
from torchtitan.stagewise.data.chat.packing import Packing
from torchtitan.stagewise.data.corpus import Corpus
from torchtitan.stagewise.data.samples import Position
from torchtitan.stagewise.data.shuffling import Order
from torchtitan.stagewise.data.streamed_samples import Cursor, Stream, Taken
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer


class StreamedChats(Stream):
    """No sample reaches across two blocks, so the cursor's ``tokens_used`` is a whole number of samples."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, packing: Packing, form: str) -> None:
        super().__init__(corpus, tokenizer, packing.seq_len)
        self.form, self._packing, self._encoder = form, packing, ChatEncoder(tokenizer)
        blocks = self._documents(Order(seed=0, shuffle=False), 0, Cursor())
        chats = next(filter(None, (self._encode(documents) for _, documents in blocks)))
        kept = [chat for chat in chats if len(chat) <= self.seq_len]
        summary = packing.summary(
            conversations=len(kept),
            skipped=len(chats) - len(kept),
            rows=len(packing.rows([len(chat) for chat in chats])),
            tokens=sum(map(len, kept)),
            trained=sum(int(chat.trained[1:].sum()) for chat in kept),
        )
        self.summary, self.preview = f"{self.name} begins with {summary}", self._encoder.preview(chats[0])

    def _samples(self, start: Position) -> Iterator[Taken]:
        cursor = Cursor(**start.cursor)
        for epoch in count(start.epoch):
            total = 0
            for block, documents in self._documents(start.order, epoch, cursor):
                chats = self._encode(documents)
                rows = self._packing.rows([len(chat) for chat in chats])
                order = block.order_within(start.order)
                for place in range(block.tokens_used // self.seq_len, len(rows)):
                    row = rows[order.item_at(place, len(rows), epoch)]
                    sample = self._packing.sample(chats[index] for index in row)
                    yield sample, epoch, replace(block, tokens_used=(place + 1) * self.seq_len)
                total += len(rows)
            if not total and cursor == Cursor():
                raise ConfigError(f"No conversation of {self.name} fits in seq_len {self.seq_len:,}. Raise seq_len.")
            cursor = Cursor()

    def _encode(self, documents: list[Any]) -> list[EncodedChat]:
        conversations = list(filter(None, documents))
        chats = self._encoder.encode(conversations)
        for conversation, chat in zip(conversations, chats, strict=True):
            if len(chat) > self.seq_len and not self._packing.skips_long:
                raise self._packing.too_long(conversation.place, len(chat))
        return chats
