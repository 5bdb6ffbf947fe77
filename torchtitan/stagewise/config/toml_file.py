"""Reading a TOML file as editors save it, and saying why one cannot be read."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import tomli
from charset_normalizer.utils import identify_sig_or_bom

from stagewise.errors import ConfigError
from stagewise.names import printable, suggest
from torchtitan.stagewise.config.dotted_keys import list_keys_near, nearest_key
from torchtitan.stagewise.config.settings import Setting, Source
from torchtitan.stagewise.config.type_conversion import CURLY_QUOTES

_LARGEST_FILE = 1 << 20
# Patterns for the line that the parser refused, the most telling first.
_CAUSES = {
    r"^(<{7}|={7}|>{7})": "This is the marker of a merge conflict; resolve it.",
    r"^\s*(```|---)": "This Markdown or YAML marker is not TOML; delete it.",
    r"^\s*(//|;)": "A comment starts with #.",
    rf"^[^#\"']*[{CURLY_QUOTES}]|^[^#\"]*\"[^\"]*[{CURLY_QUOTES}]\s*$": 'Replace curly quotes with straight ones (").',
    "[\u00a0\u2000-\u200f\u202f\u2060\u3000\ufeff]": "It holds a no-break space or an invisible character; retype it.",
    "=\\s*[0-9.e]*[\u2212\u2013\u2014]": "Replace the typographic dash with a plain minus (-).",
    r"=\s*\"[^\"]*\\": "Between double quotes a backslash starts an escape. Use forward slashes in paths.",
    r"=\s*(True|False|TRUE|FALSE)\b|=\s*(?i:yes|no|on|off)\s*(#|$)": "Write true or false, in lower case.",
    r"=\s*(None|null|nil)\b": 'TOML has no null: leave the key out, or write "None" in quotes.',
    r"=\s*(#|$)": "The value is missing.",
    r"=\s*[+-]?[0-9]+[, '][0-9]": "Write a number without commas or spaces, and with a point for decimals.",
    r"=\s*[+-]?(\.[0-9]|[0-9]+\.(?![0-9]))": "A decimal point needs a digit on each side, as in 0.5.",
    r"=\s*[+-]?0[0-9]+\s*(#|$)": "Write the number without leading zeros.",
    r"=.*\s(//|;)": "A comment starts with #.",
    r"=[^\[]*[,;]\s*$": "Delete the comma or semicolon at the end of the line.",
    r"=\s*(\"[^\"]*|'[^']*)$": "The closing quote is missing.",
    r"=\s*(?!true\b|false\b)([A-Za-z~/.]|[0-9]+[A-DF-Za-df-z])": "Put text in quotes; write numbers in digits only.",
    r"^\s*[\w.-]+\s*:": "Write key = value, with an equals sign.",
    r"^\s*\[[^\]]*$": "The closing bracket is missing.",
}


def read_tables(path: str) -> dict[str, Any]:
    """Parse the file. Floats stay ``Decimal``, which remembers how they were written."""
    text = re.sub(r"\r+\n?", "\n", _decode(path, _read(path))).removesuffix("\x1a")
    try:
        tables = tomli.loads(text, parse_float=Decimal)
    except tomli.TOMLDecodeError as error:
        raise _error(path, _explain(str(error), text)) from None
    if not tables:
        raise _error(path, "the config file is empty. To run the default job, give no config file.")
    return tables


def file_settings(path: str, tables: Mapping[str, Any], known: Collection[str]) -> Iterator[Setting]:
    """One setting for each key of the file, its value still as written."""
    sections = {key[:position] for key in known for position, char in enumerate(key) if char == "."}

    def walk(table: Mapping[str, Any], prefix: str) -> Iterator[Setting]:
        for name, value in table.items():
            key = prefix + name
            if key in known:
                yield Setting(key, value, Source.FILE, path)
            elif isinstance(value, dict):
                yield from walk(value, f"{key}.")
            elif key in sections and isinstance(value, list):
                raise _error(path, f"{key} is a section. Write [{key}] once, in single brackets.")
            else:
                raise _error(path, _unknown_key(key, known, sections))

    return walk(tables, "")


def _unknown_key(key: str, known: Collection[str], sections: Collection[str]) -> str:
    section, _, name = key.rpartition(".")
    if key in sections and not section:
        return f"{key} is a section, not a key. {list_keys_near(f'{key}.', known)}"
    if not section:
        fault = f"{name} stands above the first section"
    elif section not in sections:
        fault = f"there is no section [{section}], so {key} is unknown"
    else:
        fault = f"there is no key {key}"
    if nearest := nearest_key(key, known):
        home, _, right_name = nearest.rpartition(".")
        return f"{fault}. Did you mean {nearest} ({right_name} under [{home}])?"
    return f"{fault}. {list_keys_near(key, known)}"


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except FileNotFoundError:
        beside = [os.path.join(os.path.dirname(path), other.name) for other in Path(path).parent.glob("*.toml*")]
        start = "" if os.path.isabs(path) else f" in {os.getcwd()}"
        raise _error(path, f"there is no such config file{start}.{suggest(path, beside)}") from None
    except OSError as error:
        raise _error(path, f"the config file cannot be read: {error.strerror}.") from None
    if len(content) > _LARGEST_FILE:
        raise _error(path, "this is over 1 MB, too large for a config file. Give the job's TOML file.")
    return content


def _decode(path: str, content: bytes) -> str:
    encoding = identify_sig_or_bom(content)[0] or "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        # Guessing a code page could change a path without a word.
        line = content.count(b"\n", 0, error.start) + 1
        raise _error(path, f"line {line} is not {error.encoding.upper()} text. Save the file as UTF-8.") from None
    if "\x00" in text:
        raise _error(path, "this holds NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    return text.lstrip("\ufeff")


def _explain(complaint: str, text: str) -> str:
    lines = text.rstrip().split("\n")
    position = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", complaint)
    number = min(int(position[1]), len(lines)) if position and position[1] else len(lines)
    line = lines[number - 1]
    complaint = complaint[: position.start()] if position else complaint
    if text.lstrip().startswith("{"):
        cause = "This looks like JSON; a config is TOML."
    elif re.search("overwrite|twice", complaint):
        cause = "It is given twice; keep one."
    else:
        cause = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, line)), f"{complaint}.")
    return f"line {number} is not valid TOML. {cause} The line is: {line.strip(' ')[:120]}"


def _error(path: str, text: str) -> ConfigError:
    return ConfigError(printable(f"{path}: {text}"))
