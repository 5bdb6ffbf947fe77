"""Reading ``--section.key value`` flags.

Upstream's parser needs the finished schema and exits on a mistake. Here older flags must be told from today's, and
a mistake must be a `ConfigError`, so flags become settings like those of a file and share all that follows.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args, get_origin

from stagewise.errors import ConfigError
from stagewise.names import printable
from torchtitan.stagewise.config.dotted_keys import list_keys_near, nearest_key
from torchtitan.stagewise.config.settings import Setting, Source
from torchtitan.stagewise.config.type_conversion import alternatives

# One hyphen, or the dash that a word processor makes of two, before a dotted name.
_NEARLY_A_FLAG = re.compile("[-\u2010-\u2015\u2212]+(?=[a-z_-]+\\.[a-z])")


@dataclass
class Flag:
    name: str
    """As typed, with its two hyphens."""

    words: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    def error(self, text: str) -> ConfigError:
        return ConfigError(printable(f"{self.name}: {text}"))


def split_flags(argv: Sequence[str]) -> list[Flag]:
    """Group the arguments into flags, each with the words that follow it."""
    flags: list[Flag] = []
    for argument in argv:
        name, equals, value = argument.partition("=")
        if argument == "--":
            continue
        if argument.startswith("--"):
            flags.append(Flag(name, [value] if equals else []))
        elif dashes := _NEARLY_A_FLAG.match(argument):
            raise Flag(name).error(f"a flag starts with two plain hyphens. Write --{name[dashes.end() :]}.")
        elif flags:
            flags[-1].words.append(argument)
        else:
            form = f"--job.config_file {argument}" if argument.endswith(".toml") else "--section.key value"
            raise Flag(argument).error(f"this is not a flag. Write {form}.")
    return flags


def flag_settings(flags: Sequence[Flag], types: Mapping[str, Any]) -> Iterator[Setting]:
    """One setting for each flag, its value still as typed."""
    for flag in flags:
        key, value = (flag.key, _value(flag, types[flag.key])) if flag.key in types else (_negated(flag, types), False)
        yield Setting(key, value, Source.FLAGS, flag.name)


def _value(flag: Flag, kind: Any) -> Any:
    kinds = alternatives(kind)
    listed = next((each for each in kinds if (get_origin(each) or each) in (list, tuple)), None)
    if not flag.words:
        if bool in kinds:
            return True
        raise flag.error(f"the value is missing. Write {flag.name} VALUE.")
    if listed is None:
        if len(flag.words) > 1:
            raise flag.error(
                f"this takes one value, but {flag.words[1]!r} follows it. Put a value with spaces in quotes, "
                "and start each flag with --."
            )
        return flag.words[0]
    if flag.words[0].lstrip().startswith("[") or flag.words == ["None"]:
        return " ".join(flag.words)
    # In a list of lists, each word is one inner list.
    return flag.words if any(get_origin(item) is list for item in get_args(listed)) else ",".join(flag.words)


def _negated(flag: Flag, types: Mapping[str, Any]) -> str:
    """The key that ``--section.no_key`` turns off."""
    key = re.sub(r"(^|\.)no_(?=[^.]*$)", r"\1", flag.key)
    if key not in types:
        raise flag.error(f"there is no such flag. {_advice(flag.key, key, types)}")
    if bool not in alternatives(types[key]):
        raise flag.error(f"{key} is not a switch. Write --{key} VALUE.")
    if flag.words:
        raise flag.error(f"this takes no value, but {flag.words[0]!r} follows it. Write it alone, or --{key} false.")
    return key


def _advice(typed: str, key: str, types: Mapping[str, Any]) -> str:
    key = key.removeprefix("no_")
    nearest = nearest_key(key, types)
    if nearest is None:
        return list_keys_near(key, types)
    if key != typed and types[nearest] is bool:
        nearest = ".no_".join(nearest.rsplit(".", 1))
    return f"Did you mean --{nearest}?"
