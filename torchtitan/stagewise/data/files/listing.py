"""Finds the data files that a path, a folder or a glob stands for, in an order that every machine agrees on."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from stagewise.errors import ConfigError
from stagewise.names import natural_key, suggest, summarize_names
from torchtitan.stagewise.data.files.readers import READERS, format_suffix

logger = logging.getLogger("stagewise.data")

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "_SUCCESS")
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev)(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")


def find_files(location: str) -> list[Path]:
    """The files at ``location``. A path that exists is never read as a pattern, whatever brackets it holds."""
    path = Path(location).expanduser().absolute()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _data_files_in(path)
    elif path.exists():
        raise ConfigError(f"{path} is a pipe or a device. The data is read more than once, so it must be a file.")
    else:
        found = _matches(path)
    return sorted(set(found), key=lambda file: (natural_key(str(file)), file))


def _matches(pattern: Path) -> list[Path]:
    existing = next(parent for parent in pattern.parents if parent.is_dir())
    rest = str(pattern.relative_to(existing))
    matches = [existing / name for name in glob.glob(rest, root_dir=existing, recursive=True)]
    files = [match for match in matches if not match.is_dir()]
    if found := files or [file for folder in matches for file in _data_files_in(folder)]:
        return found
    if re.search(r"[*?]", rest):
        raise ConfigError(f"No data file matches {pattern}.")
    near = suggest(Path(rest).parts[0], os.listdir(existing)) if os.access(existing, os.R_OK) else ""
    raise ConfigError(f"The data file or folder {pattern} does not exist.{near}")


def _data_files_in(folder: Path) -> list[Path]:
    files = [file for file in _walk(folder) if not _ABOUT_THE_DATA.fullmatch(file.name)]
    data = [file for file in files if format_suffix(file) in READERS]
    others = summarize_names(file.name for file in files if format_suffix(file) not in READERS)
    if not data:
        raise ConfigError(
            f"{folder} holds no text, JSON Lines, CSV or Parquet file"
            + (f", only {others}. A glob such as '{folder}/*' reads files of any name as text." if others else ".")
        )
    if others:
        _warn_once(f"Leaving out the files in {folder} that are of no known format: {others}")
    _refuse_mixed_splits(folder, [str(file.relative_to(folder)) for file in data])
    return data


def _walk(folder: Path) -> Iterator[Path]:
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(_HIDDEN_PREFIXES)]
    except OSError as error:
        raise ConfigError(f"Cannot list {folder}: {error.strerror}.") from error
    for entry in entries:
        if not entry.is_dir():
            yield entry
        elif not (entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())):
            yield from _walk(entry)


def _refuse_mixed_splits(folder: Path, names: list[str]) -> None:
    held_out = [name for name in names if _HELD_OUT.search(name.lower())]
    if held_out and any(_TRAINING.search(name.lower()) for name in names):
        raise ConfigError(
            f"{folder} holds both training data and {summarize_names(held_out)}, and all of it would be one corpus. "
            f"Give a glob for the files that you mean, such as '{folder}/**/*train*'."
        )


@cache
def _warn_once(message: str) -> None:
    """The files are listed by the launcher and again by the ranks that it forks."""
    logger.warning(message)
