"""Tells whether a record holds text or a conversation, by one rule for every source."""

from collections.abc import Iterable
from typing import Any

from torchtitan.stagewise.data.files.conversations import SETTINGS_COLUMNS, Conversation, from_messages, from_pair
from torchtitan.stagewise.data.files.text_column import as_text, find_column, missing_column, same_name

Document = str | Conversation
"""That of a blank record is the empty string."""

DEFAULT_COLUMN = "text"

_CHAT_COLUMNS = (("messages",), ("conversations",), ("conversation",), ("prompt", "completion"))


def content_columns(names: Iterable[str], column: str) -> tuple[str, ...]:
    """Which columns hold the document, if any: ``column`` or, unless the user has named another, those of a chat."""
    names = list(names)
    for wanted in ((column,), *(_CHAT_COLUMNS if column == DEFAULT_COLUMN else ())):
        if all(any(same_name(name, each) for name in names) for each in wanted):
            return wanted
    return ()


def columns_to_read(names: list[str], column: str, place: str) -> dict[str, str]:
    """The columns that ``document_of`` looks at: each one's usual name, with its spelling among ``names``."""
    wanted = content_columns(names, column)
    if not wanted:
        raise missing_column(names, column, place)
    settings = [each for each in SETTINGS_COLUMNS if any(same_name(name, each) for name in names)]
    return {each: find_column(names, each, place) for each in (*wanted, *settings)}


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


def without_nested_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the fields of all others in its column, so one tool would get another's arguments."""
    return {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
