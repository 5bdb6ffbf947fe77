"""Text from anywhere, in one shape: a `datasets` data set, and a way to get the text out of its rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stagewise.errors import ConfigError, StagewiseError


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
        shard = self._stream.shard(self.shard_count, index) if self.shard_count > 1 else self._stream
        try:
            for row in shard.skip(first_row) if first_row else shard:
                text = self.text_of(row)
                yield "" if text.isspace() else text
        except StagewiseError:
            raise
        except Exception as error:  # A user's loader, or any file system, may raise anything.
            raise ConfigError(f"Cannot read shard {index} of {self.name}: {type(error).__name__}: {error}") from error

    def documents(self) -> Iterator[str]:
        """Yield every text that is not blank, in the order in which it is stored."""
        for index in range(self.shard_count):
            yield from filter(None, self.read_shard(index))

    def too_small(self, tokens: int, seq_len: int) -> ConfigError:
        """The error for a corpus that does not fill one sample."""
        if tokens == 0:
            return ConfigError(f"{self.name} holds no text: it is empty, or all of its rows are.")
        return ConfigError(
            f"{self.name} holds {tokens} tokens, and one sample of seq_len {seq_len} takes {seq_len + 1}. "
            "Add text, or lower seq_len."
        )
