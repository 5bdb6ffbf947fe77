"""Reads the rows of CSV and TSV files as spreadsheets and people write them."""

import csv
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from stagewise.errors import ConfigError
from torchtitan.stagewise.data.files.records import columns_to_read, content_columns, missing_column

logger = logging.getLogger("stagewise.data")

LONGEST_HEADER = 1_000_000
"""The characters of a line that are searched for the names of columns."""

_DELIMITERS = (",", "\t", ";", "|")
_NO_DELIMITER = "\0"  # No line holds one.
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_HEADER_SEARCH_LINES = 30
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    padded: bool
    """Whether a space follows each delimiter, as in ``id, text``."""


def read_table(lines: Iterator[str], column: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line and the cells of its document. A row that does not fit the header is an error."""
    csv.field_size_limit(_LONGEST_CELL)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    if head[0].startswith("```"):
        raise ConfigError(f"{path} starts with a Markdown code fence. Remove the fence's first and last line.")
    header = _find_header([line[:LONGEST_HEADER] for line in head], column, path)
    columns = columns_to_read(header.names, column, str(path))
    indices = {usual: header.names.index(name) for usual, name in columns.items()}
    content = [indices[usual] for usual in content_columns(header.names, column)]
    width = _width(header.names)
    for line, row in _rows(chain(head[header.line :], lines), header, path):
        if not _width(row) or (width > 1 and row == header.names):  # Files joined end to end repeat the header.
            continue
        spills = any(_spills(row, header.names, index) for index in content)
        if len(row) < width or _width(row) > len(header.names) or spills:
            raise ConfigError(
                f"{path}, line {line} does not fit the header in line {header.line}: {len(row)} cells for {width}. "
                f"Put text that holds {header.delimiter!r} or a line break in double quotes, "
                "and remove lines that are not data."
            )
        yield line, {usual: row[index] for usual, index in indices.items()}


def _width(row: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return next((count for count in range(len(row), 0, -1) if row[count - 1].strip()), 0)


def _spills(row: list[str], names: list[str], index: int) -> bool:
    """Whether the text seems to run on into a column that has no name."""
    return index + 1 < min(len(row), len(names)) and not names[index + 1].strip() and bool(row[index + 1].strip())


def _rows(lines: Iterator[str], header: _Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    start = header.line + 1
    try:
        for row in reader:
            yield start, row
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {start} has a double quote that is not closed at the end of its cell. "
            'Put the whole cell in double quotes, and write each quote inside it twice ("").'
        ) from error


def _find_header(head: list[str], column: str, path: Path) -> _Header:
    """The first line that names the column. What stands above it is a title or a comment."""
    hint = _EXCEL_HINT.fullmatch(head[0])
    delimiters = (hint[1],) if hint else _DELIMITERS
    readings = [
        _split(line, number, delimiter)
        for number, line in enumerate(head, 1)
        if line.strip() and not (hint and number == 1)
        for delimiter in [each for each in delimiters if each in line] or [_NO_DELIMITER]
    ]
    for header in readings:
        if content_columns(header.names, column):
            _check_title([above for above in readings if above.line < header.line], header, column, path)
            return header
    likeliest = max(readings[: len(_DELIMITERS)], key=lambda header: _width(header.names), default=None)
    raise missing_column(likeliest.names if likeliest else [], column, str(path))


def _check_title(title: list[_Header], header: _Header, column: str, path: Path) -> None:
    """A line above that is as full as ``header`` is the real header, and ``column`` only a value further down."""
    for above in title:
        if above.delimiter == header.delimiter and 1 < _filled(header.names) <= _filled(above.names):
            raise missing_column(above.names, column, str(path))
    if any(_filled(above.names) for above in title):
        logger.warning(f"Taking line {header.line} of {path} for the header, and leaving out the lines above it")


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _split(line: str, number: int, delimiter: str) -> _Header:
    padded = f"{delimiter} " in line
    return _Header(number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded)), delimiter, padded)
