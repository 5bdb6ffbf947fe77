"""From a file's bytes to lines of text: compression, encodings and line ends. Nothing is guessed or replaced."""

import codecs
import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from charset_normalizer.utils import identify_sig_or_bom

from stagewise.errors import ConfigError

LFS_POINTER = b"version https://git-lfs"

_NOT_TEXT = {
    LFS_POINTER: "is a Git LFS pointer, not the data itself. Fetch it with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is an Office document. Save it as CSV or as plain text",
    b"%PDF-": "is a PDF. Extract its text first",
    b"{\\rtf": "is rich text. Save it as plain text",
}
_UNDECODED = re.compile("[\x00\udc80-\udcff]")


@contextmanager
def _open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file, and unpack it if it is compressed."""
    from xopen import xopen

    try:
        # Given no name, xopen goes by the content. A download is often unpacked on its way and still ends in `.gz`.
        with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as stream:
            yield stream
    except ConfigError:
        raise
    except Exception as error:  # The errors of the decompressors have no narrower class in common.
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise ConfigError(f"Cannot read {path}: {cause}.") from error


def read_head(path: Path) -> bytes:
    """The first bytes of the file's content."""
    with _open_bytes(path) as stream:
        return stream.read(1024)


def read_lines(path: Path, default_encoding: str, longest: int = -1) -> Generator[str, None, None]:
    """Yield the lines, with every kind of line end as ``\\n``. A byte-order mark overrides ``default_encoding``.

    Args:
        longest: A line of more characters comes in several pieces.
    """
    encoding = _encoding_of(path, default_encoding)
    # Bad bytes are let through as lone surrogates, so that the message can name their line.
    with _open_bytes(path) as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
        number, starts_line = 0, True
        try:
            for line in iter(partial(text.readline, longest), ""):
                number += starts_line
                if found := _UNDECODED.search(line):
                    raise _misencoded(f"{path}, line {number}", encoding, ord(found[0]) & 0xFF)
                # Files that were joined end to end have a mark at each seam, and DOS ends a file with Ctrl-Z.
                yield (line.removeprefix("\ufeff") if starts_line else line).removesuffix("\x1a")
                starts_line = line.endswith("\n")
        except UnicodeError as error:
            raise ConfigError(f"{path} is not valid {encoding} after line {number}: {error}.") from error


def refuse_other_formats(path: Path, head: bytes) -> None:
    """Say what a file is, if it is one of the kinds that people take for data."""
    for start, verdict in _NOT_TEXT.items():
        if head.startswith(start):
            raise ConfigError(f"{path} {verdict}.")
    if head[257:262] == b"ustar" and b"\0" in head:
        raise ConfigError(f"{path} is a tar archive. Unpack it and give the folder.")


def _encoding_of(path: Path, default: str) -> str:
    try:
        return codecs.lookup(identify_sig_or_bom(read_head(path))[0] or default).name
    except LookupError:
        raise ConfigError(f"training.text_encoding is {default!r}, which is not the name of an encoding.") from None


def _misencoded(place: str, encoding: str, byte: int) -> ConfigError:
    if byte == 0:
        return ConfigError(
            f"{place} holds a zero byte, so the file is binary, or UTF-16 without a byte-order mark. "
            "Save it as UTF-8, or pass --training.text_encoding utf-16-le (or utf-16-be)."
        )
    return ConfigError(
        f"{place} is not valid {encoding} (byte 0x{byte:02x}). Save the file as UTF-8, "
        "or name its encoding, as in --training.text_encoding cp1252."
    )
