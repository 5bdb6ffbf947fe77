"""Encodes a long document in segments, and still gives the tokens of the whole.

A tokenizer takes over a hundred bytes of memory for each character of a text. Encoding the parts of a text one by one
would change its tokens: a cut can fall inside a token, and SentencePiece puts a space in front of every text. So a cut
is made only where the tokenizer itself ends a token, and a segment is encoded behind the text that precedes it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

EncodeBatch = Callable[[list[str]], list[list[int]]]

_SEGMENT_CHARACTERS = 100_000
_WINDOW_CHARACTERS = 512
"""How far to each side of a cut its tokens are compared. Vocabularies hold runs of up to 128 spaces."""


@dataclass(frozen=True, slots=True)
class Segment:
    context: str
    """The text just before this segment. It is empty for the first segment of a document."""

    text: str
    is_last: bool

    def __len__(self) -> int:
        return len(self.text)


def split_document(document: str, encode: EncodeBatch) -> Iterator[Segment]:
    """Nearly every document is one segment."""
    context, start = "", 0
    while len(document) - start > _SEGMENT_CHARACTERS + _WINDOW_CHARACTERS:
        middle = start + _SEGMENT_CHARACTERS
        window_start = middle - _WINDOW_CHARACTERS
        cut = window_start + _token_boundary(document[window_start : middle + _WINDOW_CHARACTERS], encode)
        yield Segment(context, document[start:cut], is_last=False)
        context, start = document[window_start:cut], cut
    yield Segment(context, document[start:], is_last=True)


def encode_segments(segments: list[Segment], encode: EncodeBatch) -> Iterator[list[int]]:
    """The tokens of each segment's own text."""
    for segment, tokens in zip(segments, encode([each.context + each.text for each in segments]), strict=True):
        if segment.context:
            (before,) = encode([segment.context])
            # Where no token ended near the cut, the segment is encoded alone, so that none of its text is lost.
            yield tokens[len(before) :] if tokens[: len(before)] == before else encode([segment.text])[0]
        else:
            yield tokens


def _token_boundary(window: str, encode: EncodeBatch) -> int:
    """A place near the middle such that the text after it does not change the tokens before it. A space comes first."""
    middle = len(window) // 2
    space = window.rfind(" ", middle * 3 // 4, middle)
    (across,) = encode([window])
    for cut in range(middle if space < 0 else space, middle // 4, -1):
        (before,) = encode([window[:cut]])
        if across[: len(before)] == before:
            return cut
    return middle
