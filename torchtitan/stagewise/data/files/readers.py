"""Reads the documents of one local file.

The file readers of `datasets` infer types, so that a text such as "NA" or "2024-01-01" stops being text, and they
report an error without its line. These readers take their place.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from stagewise.errors import ConfigError
from torchtitan.stagewise.data.files.csv_reader import LONGEST_HEADER, read_table
from torchtitan.stagewise.data.files.decoding import read_head, read_lines, refuse_other_formats
from torchtitan.stagewise.data.files.json_reader import read_records
from torchtitan.stagewise.data.files.records import (
    Document,
    columns_to_read,
    content_columns,
    document_of,
    document_of_arrow,
)

_COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
_BATCH_BYTES = 8_000_000
_BARE_DELIMITER = re.compile(r"[\t,;](?! )")  # Prose has a space after its commas.


@dataclass(frozen=True)
class ReadOptions:
    """The ``text_*`` keys of ``[training]``."""

    column: str
    unit: str
    encoding: str
    normalization: str


def format_suffix(path: Path) -> str:
    """The suffix that tells the format: ``.jsonl`` for ``a.JSONL.gz``."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def read_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    """Yield the file's documents in order. Some may be blank."""
    head = read_head(path)
    refuse_other_formats(path, head)
    is_parquet = head.startswith(b"PAR1\x15")
    documents = (_read_parquet if is_parquet else READERS.get(format_suffix(path), _read_text))(path, options)
    return documents if options.normalization == "none" else map(_normalized, documents)


def _normalized(document: Document) -> Document:
    return unicodedata.normalize("NFC", document) if isinstance(document, str) else document.normalized()


def _read_text(path: Path, options: ReadOptions) -> Iterator[str]:
    _refuse_records(path, options)
    lines = read_lines(path, options.encoding)
    if options.unit == "line":
        yield from (line.rstrip() for line in lines)
    elif options.unit == "paragraph":
        yield from ("".join(group).rstrip() for _, group in groupby(lines, key=str.isspace))
    else:
        yield "".join(lines).lstrip("\n").rstrip()


def _refuse_records(path: Path, options: ReadOptions) -> None:
    """Records under a name that says plain text would be trained on with their keys and delimiters."""
    first = next((line for line in read_lines(path, options.encoding) if line.strip()), "")
    cells = _BARE_DELIMITER.split(first[:LONGEST_HEADER].strip())
    if len(cells) > 1 and content_columns((cell.strip('"') for cell in cells), options.column):
        raise ConfigError(f"{path} starts with the header of a table. Rename it to end in .csv or .tsv.")
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(first), dict) and content_columns(record, options.column):
            raise ConfigError(f"{path} starts with a JSON record. Rename it to end in .jsonl.")


def _read_json(path: Path, options: ReadOptions) -> Iterator[Document]:
    for place, record in read_records(path, options.encoding):
        if record is not None and not isinstance(record, dict):
            raise ConfigError(
                f'{place} is not a record. Write each one as {{"{options.column}": "..."}} or {{"messages": [...]}}.'
            )
        yield document_of(record or {}, options.column, place)


def _read_table(path: Path, options: ReadOptions) -> Iterator[Document]:
    for line, record in read_table(read_lines(path, options.encoding), options.column, path):
        yield document_of(record, options.column, f"{path}, line {line}")


def _read_parquet(path: Path, options: ReadOptions) -> Iterator[Document]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            columns = list(columns_to_read(file.schema_arrow.names, options.column, str(path)).values())
            batches = file.iter_batches(batch_size=_rows_per_batch(file.metadata), columns=columns, use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield document_of_arrow(options.column, row, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is not a whole, uncompressed Parquet file: {error}") from error


def _rows_per_batch(metadata: Any) -> int:
    """Fewer where rows are long, so that a file of books is not held whole."""
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return max(1, min(1024, _BATCH_BYTES * metadata.num_rows // max(size, 1)))


READERS: dict[str, Callable[[Path, ReadOptions], Iterator[Document]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), _read_text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv", ".tab"), _read_table),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
}
