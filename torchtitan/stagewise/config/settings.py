"""A setting is a value that remembers where it was given, so that a message can point there."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum
from typing import Any, NamedTuple

from stagewise.errors import ConfigError
from stagewise.names import printable


class Source(IntEnum):
    """A later source overrides an earlier one."""

    FILE = 1
    FLAGS = 2


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    source: Source
    where: str
    """The file's path, or the flag."""

    def error(self, text: str) -> ConfigError:
        return ConfigError(printable(f"{self.where}: {text}"))


Settings = dict[str, Setting]


class Problem(NamedTuple):
    """Why values cannot be used, with the keys that hold them."""

    keys: tuple[str, ...]
    text: str

    def error(self, settings: Mapping[str, Setting], otherwise: str) -> ConfigError:
        """Name each place that set one of the keys, or ``otherwise`` if all of them are defaults."""
        given = [settings[key] for key in self.keys if key in settings]
        return ConfigError(printable(f"{places(given) or otherwise}: {self.text}"))


def places(settings: Iterable[Setting]) -> str:
    """The file and the flags that these settings come from, each once."""
    return ", ".join(dict.fromkeys(setting.where for setting in sorted(settings, key=lambda setting: setting.source)))


def as_toml(value: Any) -> str:
    """Write a value as a user would in a file."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return "a table"
    return str(value).lower() if isinstance(value, Decimal) else str(value)
