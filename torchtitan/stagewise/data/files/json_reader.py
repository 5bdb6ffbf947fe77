"""Reads the records of a JSON file one at a time, whether it has one on each line or all in one list."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from stagewise.errors import ConfigError
from torchtitan.stagewise.data.files.decoding import read_lines

_PIECE_CHARACTERS = 1 << 16
_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"\S")


def read_records(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """Yield each record with its place. Both forms go by the name ``.json``."""
    with closing(read_lines(path, encoding, longest=_PIECE_CHARACTERS)) as pieces:
        window = _Window(path, pieces)
        if window.peek() == "[":
            yield from _listed_records(window, path)
            return
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", _DECODER.decode(line.rstrip())
            except json.JSONDecodeError as error:
                raise _invalid(path, number, f"{error.msg} (column {error.colno})") from None


def _listed_records(window: "_Window", path: Path) -> Iterator[tuple[str, Any]]:
    window.take("[")
    number = 0
    while window.peek() != "]":
        if number:
            window.take(",")
        number += 1
        window.peek()
        yield f"{path}, line {window.line}, record {number}", window.take_value()
    window.take("]")
    if window.peek():
        raise _invalid(path, window.line, "Extra data after the list")


class _Window:
    """The part of a file that is being parsed. A list of records is often a single line, of any length."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._offset = "", 0
        self.line = 1

    def peek(self) -> str:
        """Pass over white space, and return the next character; at the end of the file, the empty string."""
        while not (found := _NOT_SPACE.search(self._text, self._offset)):
            if not self._extend():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> None:
        if self.peek() != character:
            raise _invalid(self._path, self.line, f"Expecting {character!r}")
        self._offset += 1

    def take_value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._offset, error.pos)
                if not self._extend():
                    raise _invalid(self._path, line, error.msg) from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, offset: int) -> None:
        self.line += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _extend(self) -> bool:
        """At least double what is left to parse, so that a long record is parsed only a few times."""
        parts, added = [self._text[self._offset :]], 0
        while added <= len(parts[0]) and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            added += len(piece)
        self._text, self._offset = "".join(parts), 0
        return added > 0


def _invalid(path: Path, line: int, cause: str) -> ConfigError:
    return ConfigError(
        f"{path}, line {line} is not valid JSON: {cause}. "
        "The file must hold one whole record on each line, or one list of records."
    )
