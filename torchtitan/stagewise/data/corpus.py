"""Data from anywhere, in one shape: a `datasets` data set, and a way to get the documents out of its rows."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from stagewise.errors import ConfigError, StagewiseError
from torchtitan.stagewise.data.files.records import Document

_Text = TypeVar("_Text", bound=Sized)


def in_blocks(texts: Iterable[_Text], rows: int, characters: int = 8_000_000) -> Iterator[list[_Text]]:
    """Group texts to be tokenized together: so many rows at a time, or fewer where they are long."""
    block: list[_Text] = []
    size = 0
    for text in texts:
        block.append(text)
        size += len(text)
        if len(block) == rows or size >= characters:
            yield block
            block, size = [], 0
    if block:
        yield block


def content_of(document: Document) -> str:
    """What fingerprints are made of."""
    return document if isinstance(document, str) else document.content


@dataclass(frozen=True)
class Corpus:
    """Nothing is opened, and `datasets` is not imported, until the text is asked for."""

    name: str
    """What the user called it."""

    version: Callable[[], object]
    """Plain data that changes when the text may have, and is found without reading the text."""

    open: Callable[[], Any]
    """Returns a ``datasets.Dataset`` or a ``datasets.IterableDataset``."""

    document_of: Callable[[dict[str, Any], str], Document]
    """Takes a row and its place."""

    streamed: bool
    caches_chats: bool = False
    """Whether it is cached after all if it holds conversations, so that each is checked before the launch."""

    @cached_property
    def _stream(self) -> Any:
        dataset = self.open()
        return dataset.to_iterable_dataset() if hasattr(dataset, "to_iterable_dataset") else dataset

    @property
    def shard_count(self) -> int:
        return self._stream.num_shards

    @cached_property
    def first(self) -> Document:
        """The first document, which tells whether the corpus is of text or of conversations."""
        for document in self.documents():
            return document
        raise self.too_small(0, 0)

    def read_shard(self, index: int, first_row: int = 0) -> Iterator[Document]:
        """Yield one document for each row, so that rows can be counted. That of a blank row is empty."""
        return self._of_one_kind(self._read(self.shard_count, index, first_row), self.first)

    def documents(self) -> Iterator[Document]:
        """Yield every document that is not blank, in the order in which it is stored."""
        return filter(None, self._of_one_kind(self._read(parts=1, index=0, first_row=0), ""))

    def _of_one_kind(self, documents: Iterator[Document], previous: Document) -> Iterator[Document]:
        for document in documents:
            if document and previous and type(document) is not type(previous):
                if isinstance(document, str):
                    mixture = f"The record after {previous.place} is plain text"  # type: ignore[union-attr]
                else:
                    mixture = f"{document.place} is a conversation"
                raise ConfigError(f"{mixture}, unlike those before it. Give {self.name} only one of the two kinds.")
            previous = document or previous
            yield document

    def _read(self, parts: int, index: int, first_row: int) -> Iterator[Document]:
        stream = self._stream
        shard = f"{self.name}, shard {index + 1}" if parts > 1 else self.name
        try:
            # Even the whole is taken as a part: that is a new object, and iterators of one object share a position.
            rows = stream.shard(parts, index)
            for number, row in enumerate(rows.skip(first_row) if first_row else rows, first_row + 1):
                document = self.document_of(row, f"{shard}, row {number}")
                yield "" if isinstance(document, str) and document.isspace() else document
        except StagewiseError:
            raise
        except Exception as error:  # A user's loader, or any file system, may raise anything.
            raise ConfigError(f"Cannot read {self.name}: {type(error).__name__}: {error}") from error

    def too_small(self, tokens: int, seq_len: int) -> ConfigError:
        """The error for a corpus that does not fill one sample."""
        if tokens == 0:
            return ConfigError(f"{self.name} holds no text: it is empty, or all of its rows are.")
        return ConfigError(
            f"{self.name} holds {tokens} tokens, and one sample of seq_len {seq_len} takes {seq_len + 1}. "
            "Add text, or lower seq_len."
        )
