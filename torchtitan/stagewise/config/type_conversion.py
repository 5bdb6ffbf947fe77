"""From a value as it was written, in a file or as a flag, to the type of its key.

Any spelling with one possible meaning is taken (``"8"``, ``1e3``, ``1f1b``); the rest is refused with the right form.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import tomli

from stagewise.names import suggest
from torchtitan.stagewise.config.legacy_keys import OLD_SCHEDULES
from torchtitan.stagewise.config.pipeline_schedules import SCHEDULES
from torchtitan.stagewise.config.registered_names import COMPILED_COMPONENTS, OPTIMIZERS
from torchtitan.stagewise.config.settings import Setting, as_toml

# Upstream types these as plain strings, and finds a wrong one only after the ranks have started. Where a user's
# module can add choices, the known ones only settle the spelling, and `registered_names` checks the rest.
_NARROWER_TYPES: dict[str, Any] = {
    "optimizer.name": Literal[OPTIMIZERS] | str,
    "parallelism.pipeline_parallel_schedule": Literal[SCHEDULES] | Literal[tuple(OLD_SCHEDULES)],
    "parallelism.context_parallel_load_balancer": Literal["headtail", "ptrr"] | None,
    "checkpoint.exclude_from_loading": list[
        Literal["model", "optimizer", "lr_scheduler", "dataloader", "train_state", "rng"]
    ],
    "activation_checkpoint.determinism_check": Literal["default", "none"],
    "compile.components": list[Literal[COMPILED_COMPONENTS] | str],  # type: ignore[valid-type]
}
_PLAIN_TEXT = (str, str | None, list[str])  # A key with any other type has it from a custom config, whose choices hold.
_PATH_KEY = re.compile(r"[._](path|folder|file|dir|csv)$|\.dataset$")
_NUMBER = re.compile(r"[+-]?(([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,3})?|inf)", re.IGNORECASE)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"


class _WrongValueError(Exception):
    """Its text completes the sentence "key = value ..."."""


def convert(setting: Setting, kind: Any, meaning: str | None = None) -> Setting:
    """Give ``setting`` a value of type ``kind``. ``meaning`` is today's key, if the setting has an older one."""
    key = meaning or setting.key
    value = setting.value
    if key == "activation_checkpoint.selective_ac_option" and type(value) is int:
        value = str(value)
    try:
        value = _convert(value, _NARROWER_TYPES.get(key, kind) if kind in _PLAIN_TEXT else kind)
        if isinstance(value, str) and _PATH_KEY.search(key):
            value = _path(value)
    except _WrongValueError as error:
        raise setting.error(f"{setting.key} = {as_toml(setting.value)} {error}") from None
    return replace(setting, value=value)


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or the type itself."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return _first_that_fits(value, arguments)
    if origin is Literal:
        return _choice(value, arguments)
    if origin is list:
        return [_convert(item, arguments[0] if arguments else Any) for item in _items(value)]
    if origin is tuple:
        return _tuple(_items(value), arguments)
    if origin is dict and isinstance(value, dict):
        return {name: _convert(item, arguments[1] if arguments else Any) for name, item in value.items()}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind[_choice(value, kind.__members__)]
    if kind in _SCALARS:
        return _SCALARS[kind](value)
    return float(value) if isinstance(value, Decimal) else value


def _first_that_fits(value: Any, kinds: tuple[Any, ...]) -> Any:
    # TOML has no null, so the word stands for it in files as it does in flags.
    if NoneType in kinds and isinstance(value, str) and value.strip().lower() == "none":
        return None
    errors = []
    for kind in kinds:
        if kind is not NoneType:
            try:
                return _convert(value, kind)
            except _WrongValueError as error:
                errors.append(error)
    raise errors[0]


def _choice(value: Any, choices: Iterable[Any]) -> Any:
    by_name = {str(choice): choice for choice in choices}
    for same in (str, _letters):
        for name, choice in by_name.items():
            if same(name) == same(value):
                return choice
    hint = suggest(str(value), by_name)
    raise _WrongValueError(f"is not allowed: {as_toml(value)} is not one of {', '.join(by_name)}.{hint}")


def _letters(value: Any) -> str:
    return re.sub(r"[\s_-]", "", str(value)).lower()


def _items(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        raise _WrongValueError('must be a list, such as ["a", "b"].')
    if not value.lstrip().startswith("["):
        return [item for item in value.split(",") if item.strip()]
    try:
        return tomli.loads(f"items = {value}", parse_float=Decimal)["items"]
    except tomli.TOMLDecodeError:
        raise _WrongValueError('is not a list. Write a,b or ["a", "b"]; in a shell, quote the latter.') from None


def _tuple(items: list[Any], kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    if not kinds or kinds[-1] is Ellipsis:
        kinds = (kinds[0] if kinds else Any,) * len(items)
    if len(items) != len(kinds):
        raise _WrongValueError(f"must have {len(kinds)} items.")
    return tuple(map(_convert, items, kinds))


def _truth(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUTH:
        raise _WrongValueError("must be true or false.")
    return _TRUTH[word]


def _number(value: Any, wanted: str) -> Decimal:
    text = str(value).strip().replace("Infinity", "inf")
    if not _NUMBER.fullmatch(text):
        hint = " Write it without a comma, and with a point for decimals." if re.search(r"\d,\d", text) else ""
        raise _WrongValueError(f"must be {wanted}.{hint if isinstance(value, str) else ''}")
    return Decimal(text)


def _whole_number(value: Any) -> int:
    number = _number(value, "a whole number, such as 8")
    if not number.is_finite() or number != number.to_integral_value():
        raise _WrongValueError("must be a whole number, such as 8.")
    if re.fullmatch(r"[0-9]{1,3}\.000", str(number)):
        raise _WrongValueError(f"could be {int(number)} or {int(number) * 1000}. Write it without the point.")
    return int(number)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        example = "" if isinstance(value, list | dict) else f', such as "{as_toml(value)}"'
        raise _WrongValueError(f"must be one string in quotes{example}.")
    return value.strip()


def _path(path: str) -> str:
    if "://" in path:
        return path
    if re.search(r"[\x00-\x1f]", path):
        raise _WrongValueError(
            "holds a control character: between double quotes a backslash starts an escape. Use forward slashes."
        )
    if path and path[0] in CURLY_QUOTES:
        raise _WrongValueError("is in curly quotes, which would become part of the name. Use straight ones.")
    if os.sep == "/" and re.match(r"[A-Za-z]:[\\/]", path):
        raise _WrongValueError("is a path on a Windows drive. Give the path as this machine sees it.")
    if os.sep == "/" and "\\" in path:
        forward = re.sub(r"\\+", "/", path)
        raise _WrongValueError(f"has backslashes, which do not separate folders here. Write {as_toml(forward)}.")
    return os.path.expanduser(path)


_SCALARS: dict[Any, Any] = {
    bool: _truth,
    int: _whole_number,
    float: lambda value: float(_number(value, "a number, such as 0.5 or 3e-4")),
    str: _text,
    Path: lambda value: Path(_path(_text(value))),
}
