"""Text from anywhere, in one shape: a `datasets` data set, and a way to get the text out of its rows."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from stagewise.errors import ConfigError, StagewiseError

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


@dataclass(frozen=True)
class Corpus:
    """Nothing is opened, and `datasets` is not imported, until the text is asked for."""

    name: str
    """What the user called it."""

    version: Callable[[], object]
    """Plain data that changes when the text may have, and is found without reading the text."""

    open: Callable[[], Any]
    """Returns a ``datasets.Dataset`` or a ``datasets.IterableDataset``."""

    text_of: Callable[[dict[str, Any]], str]
    streamed: bool

    @cached_property
    def _stream(self) -> Any:
        dataset = self.open()
        return dataset.to_iterable_dataset() if hasattr(dataset, "to_iterable_dataset") else dataset

    @property
    def shard_count(self) -> int:
        return self._stream.num_shards

    def read_shard(self, index: int, first_row: int = 0) -> Iterator[str]:
        """Yield one text for each row, so that rows can be counted. That of a blank row is empty."""
        return self._read(self.shard_count, index, first_row)

    def documents(self) -> Iterator[str]:
        """Yield every text that is not blank, in the order in which it is stored."""
        return filter(None, self._read(parts=1, index=0, first_row=0))

    def _read(self, parts: int, index: int, first_row: int) -> Iterator[str]:
        stream = self._stream
        try:
            # Even the whole is taken as a part: that is a new object, and iterators of one object share a position.
            rows = stream.shard(parts, index)
            for row in rows.skip(first_row) if first_row else rows:
                text = self.text_of(row)
                yield "" if text.isspace() else text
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
