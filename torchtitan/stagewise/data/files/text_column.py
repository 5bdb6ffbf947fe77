"""Picks the text out of a record, by one rule for every format."""

from collections.abc import Iterable

from stagewise.errors import ConfigError
from stagewise.names import printable


def same_name(name: str, other: str) -> bool:
    """Whether two column names differ only in letter case and in the spaces around them."""
    return name.strip().casefold() == other.strip().casefold()


def find_column(names: Iterable[str], wanted: str, place: str) -> str:
    """The one of ``names`` that is ``wanted``, or else the one that is nearly so."""
    names = list(names)
    matches = [name for name in names if name == wanted] or [name for name in names if same_name(name, wanted)]
    if len(matches) > 1:
        raise ConfigError(f"{place} has {len(matches)} columns named {wanted!r}. Rename all but one.")
    if not matches:
        raise missing_column(names, wanted, place)
    return matches[0]


def missing_column(names: list[str], wanted: str, place: str) -> ConfigError:
    listed = ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")
    return ConfigError(
        f"{place} has no column {wanted!r}; it has {listed or 'none'}. "
        "Name the one that holds the text with --training.text_column. A chat needs 'messages' or 'conversations', "
        "or both 'prompt' and 'completion'."
    )


def as_text(value: object, column: str, place: str) -> str:
    """Refuse numbers and lists, whose spelling as text would be a guess."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ConfigError(
            f"{place}: {column!r} holds {printable(repr(value)[:60])}, which is not text. "
            "Mend it, or name another column with --training.text_column."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"{place}: {column!r} holds half of a character ({value[error.start]!a}). Mend or remove it."
        ) from None
    return value
