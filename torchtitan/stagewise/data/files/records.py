"""Tells whether a record holds text or a conversation, by one rule for every source."""

from collections.abc import Iterable
from typing import Any

from stagewise.errors import ConfigError
from torchtitan.stagewise.data.files.conversations import (
    SETTINGS_COLUMNS,
    Conversation,
    as_text,
    from_messages,
    from_pair,
)

Document = str | Conversation
"""That of a blank record is the empty string."""

DEFAULT_COLUMN = "text"

_CHAT_COLUMNS = (("messages",), ("conversations",), ("conversation",), ("prompt", "completion"))


def content_columns(names: Iterable[str], column: str) -> tuple[str, ...]:
    """Which columns hold the document, if any: ``column`` or, unless the user has named another, those of a chat."""
    present = set(map(_folded, names))
    for wanted in ((column,), *(_CHAT_COLUMNS if column == DEFAULT_COLUMN else ())):
        if present.issuperset(map(_folded, wanted)):
            return wanted
    return ()


def columns_to_read(names: list[str], column: str, place: str) -> dict[str, str]:
    """The columns that ``document_of`` looks at: each one's usual name, with its spelling among ``names``."""
    wanted = content_columns(names, column)
    if not wanted:
        raise missing_column(names, column, place)
    spellings = {}
    for usual in (*wanted, *SETTINGS_COLUMNS):
        alike = [name for name in names if _folded(name) == _folded(usual)]
        matches = [name for name in alike if name == usual] or alike
        if len(matches) > 1:
            raise ConfigError(f"{place} has {len(matches)} columns named {usual!r}. Rename all but one.")
        if matches:
            spellings[usual] = matches[0]
    return spellings


def _folded(name: str) -> str:
    """Column names may differ in letter case and in the spaces around them."""
    return name.strip().casefold()


def missing_column(names: list[str], wanted: str, place: str) -> ConfigError:
    listed = ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")
    return ConfigError(
        f"{place} has no column {wanted!r}; it has {listed or 'none'}. "
        "Name the one that holds the text with --training.text_column. A chat needs 'messages' or 'conversations', "
        "or both 'prompt' and 'completion'."
    )


def document_of(record: dict[str, Any], column: str, place: str) -> Document:
    if not record:
        return ""
    if isinstance(record.get(column), str):
        return as_text(record[column], column, place)
    values = {usual: record[name] for usual, name in columns_to_read(list(record), column, place).items()}
    if column in values:
        return document_in(values[column], values, column, place)
    if "completion" in values:
        return from_pair(values["prompt"], values["completion"], values, place) or ""
    return from_messages(next(iter(values.values())), values, place) or ""


def document_in(value: object, settings: dict[str, Any], column: str, place: str) -> Document:
    """The document in one value: text, or a list of messages."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return from_messages(value, settings, place) or ""
    return as_text(value, column, place)


def document_of_arrow(column: str, row: dict[str, Any], place: str) -> Document:
    return document_of({name: without_nulls(value) for name, value in row.items()}, column, place)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all others in its column, so one tool would get another's arguments."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
