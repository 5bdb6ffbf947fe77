"""Puts whole conversations into samples of ``seq_len`` tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stagewise.errors import ConfigError
from torchtitan.stagewise.data.chat.encoding import EncodedChat
from torchtitan.stagewise.data.samples import Sample

_IGNORED = -100


@dataclass(frozen=True)
class Packing:
    seq_len: int
    shares_rows: bool
    """Whether a sample may hold several conversations."""

    skips_long: bool

    def rows(self, lengths: Sequence[int]) -> list[list[int]]:
        """The indices of the conversations in each sample, by best fit decreasing. Those too long are in none.

        A checkpoint's position counts these samples, so the result for the same lengths must never change.
        """
        fitting = [index for index, length in enumerate(lengths) if length <= self.seq_len]
        if not self.shares_rows:
            return [[index] for index in fitting]
        rows: list[list[int]] = []
        gaps: list[tuple[int, int]] = []  # The free tokens and the number of each row, in ascending order.
        for index in sorted(fitting, key=lambda index: -lengths[index]):
            tightest = bisect_left(gaps, (lengths[index], 0))
            if tightest < len(gaps):
                free, row = gaps.pop(tightest)
            else:
                free, row = self.seq_len, len(rows)
                rows.append([])
            rows[row].append(index)
            insort(gaps, (free - lengths[index], row))
        return sorted(sorted(row) for row in rows)

    def sample(self, chats: Iterable[EncodedChat]) -> Sample:
        """Labels are shifted within each conversation. A model tells conversations apart by their positions."""
        tokens, positions = np.zeros(self.seq_len, np.int64), np.zeros(self.seq_len, np.int64)
        labels = np.full(self.seq_len, _IGNORED, np.int64)
        start = 0
        for chat in chats:
            end = start + len(chat)
            tokens[start:end], positions[start:end] = chat.ids, np.arange(len(chat))
            labels[start : end - 1] = np.where(chat.trained[1:], tokens[start + 1 : end], _IGNORED)
            start = end
        positions[start:] = np.arange(self.seq_len - start)
        # A conversation that is alone in its row needs none: padding comes after it, where it cannot look.
        return {"input": tokens, "labels": labels} | ({"positions": positions} if self.shares_rows else {})

    def too_long(self, place: str, length: int, others: int = 0, none_fits: bool = False) -> ConfigError:
        more = f", and {others:,} more do not fit either" if others else ""
        skip = "" if none_fits else ", or leave such conversations out with --training.skip_long_conversations"
        return ConfigError(
            f"{place} is a conversation of {length:,} tokens, more than seq_len {self.seq_len:,}{more}. "
            f"Raise seq_len{skip}."
        )

    def summary(self, *, conversations: int, skipped: int, rows: int, tokens: int, trained: int) -> str:
        """What the start of a job says about its samples."""
        total = max(rows, 1) * self.seq_len
        how = "packed into" if self.shares_rows else "one in each of"
        left_out = f" {skipped:,} more are longer than that, and are left out." if skipped else ""
        return (
            f"{conversations:,} conversations, {how} {rows:,} samples of {self.seq_len:,} tokens.{left_out} "
            f"Of all tokens, {trained / total:.0%} are trained and {1 - tokens / total:.0%} are padding."
        )
