"""``load(rename=)``: a checkpoint's index under the model's names, and the rename that would make one fit."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from stagewise.checkpoint.format.index import Contents, Entry, Role
from stagewise.checkpoint.format.key_patterns import split_optimizer_key
from stagewise.checkpoint.format.keys import find_model_keys, model_container
from stagewise.checkpoint.format.subclasses.entries import outer_name
from stagewise.errors import ConfigError, KeyCollisionError
from stagewise.names import natural_key, printable

Rename = Mapping[str, str] | Callable[[str], str]

_MOST_SUGGESTED_RULES = 8
_MOST_CANDIDATES = 32


def renamed(contents: Contents, rename: Rename) -> tuple[Contents, dict[str, str]]:
    """The index with the model's and the optimizer's entries renamed, and each model key's new name."""
    is_prefixes = isinstance(rename, Mapping) and all(isinstance(x, str) for pair in rename.items() for x in pair)
    if not (is_prefixes or callable(rename)):
        raise ConfigError("rename must be a function, or a dict of prefixes such as {'backbone.': 'encoder.'}.")
    container = model_container(contents)
    new_keys: dict[str, str] = {}
    moved: dict[str, tuple[str, Entry]] = {}
    for names in find_model_keys(contents, (), "").values():
        for name in names:
            moved[name] = _renamed_weight(name, contents.entries[name], container, rename, new_keys)
    for name in contents.names(Role.OPTIMIZER):
        moved[name] = _renamed_optimizer_entry(name, contents.entries[name], new_keys)

    entries: dict[str, Entry] = {}
    old_names: dict[str, str] = {}
    for name, entry in contents.entries.items():
        new_name, new_entry = moved.get(name, (name, entry))
        if old_names.setdefault(new_name, name) != name:
            raise KeyCollisionError(
                printable(f"rename maps both {old_names[new_name]} and {name} to {new_name}. ")
                + "Nothing was loaded. Give one of them another name; strict=False then leaves it out."
            )
        entries[new_name] = new_entry
    ties = tuple(tuple(moved[name][0] if name in moved else name for name in tie) for tie in contents.ties)
    return dataclasses.replace(contents, entries=entries, ties=ties), new_keys


def apply_prefixes(prefixes: Mapping[str, str], name: str) -> str:
    """The longest prefix that fits counts. It never ends within a word, so ``layers.1`` is none of ``layers.10``."""
    for old in sorted(prefixes, key=len, reverse=True):
        rest = name[len(old) :]
        if name.startswith(old) and not (old[-1:].isalnum() and rest[:1] not in ("", ".")):
            return prefixes[old] + rest
    return name


def suggest_prefixes(stored: Mapping[str, Any], missing: Mapping[str, Any], surplus: Collection[str]) -> dict[str, str]:
    """A few prefixes under which the ``surplus`` keys become the ``missing`` ones, or none.

    ``stored`` and ``missing`` have each key's shape.
    """
    prefixes: dict[str, str] = {}
    left, wanted = sorted(surplus, key=natural_key), dict(missing)
    while left and wanted and len(prefixes) < _MOST_SUGGESTED_RULES:
        rules = [_rule(left[0], name) for name, shape in wanted.items() if shape == stored[left[0]]]
        best: dict[str, str] = {}
        best_rule = None
        for rule in sorted(filter(None, rules), key=lambda rule: len("".join(rule)))[:_MOST_CANDIDATES]:
            trial = prefixes | dict([rule])
            fits = {name: new for name in left if wanted.get(new := apply_prefixes(trial, name), 0) == stored[name]}
            if len(fits) > len(best):
                best, best_rule = fits, rule
        if best_rule is None:
            return {}
        prefixes |= dict([best_rule])
        left = [name for name in left if name not in best]
        for name in best.values():
            del wanted[name]
    new_names = {name: apply_prefixes(prefixes, name) for name in stored}
    harmless = all(new == name or name in surplus for name, new in new_names.items())
    distinct = len(set(new_names.values())) == len(new_names)
    return prefixes if harmless and distinct and not (left and wanted) else {}


def _rule(old: str, new: str) -> tuple[str, str] | None:
    """What is left of two names without the ending that they share."""
    old_parts, new_parts = old.split("."), new.split(".")
    if old_parts[-1] != new_parts[-1]:
        return None
    while old_parts and new_parts and old_parts[-1] == new_parts[-1]:
        del old_parts[-1], new_parts[-1]
    return "".join(f"{part}." for part in old_parts), "".join(f"{part}." for part in new_parts)


def _renamed_weight(
    name: str, entry: Entry, container: tuple[str, ...], rename: Rename, new_keys: dict[str, str]
) -> tuple[str, Entry]:
    """Stock DCP may keep the model in a dict of its own, ``container``. A prefix may include that or leave it out."""
    inside = entry.path[: len(container)] == container
    prefix = "".join(f"{level}." for level in container) if inside else ""
    whole = outer_name(name)
    key = whole.removeprefix(prefix)
    if isinstance(rename, Mapping):
        new_key = apply_prefixes(rename, key)
        if new_key == key and (new_whole := apply_prefixes(rename, whole)) != whole:
            new_key = new_whole.removeprefix(prefix)
    elif not isinstance(new_key := rename(key), str):
        raise ConfigError(f"rename returned {new_key!r} for {printable(key)}. Return the name itself to keep it.")
    if new_key == key:
        return name, entry
    if inside:
        new_keys[key] = new_key
    # A module's extra state lies further down, in levels that keep their names.
    below = entry.path[len(container) + 1 :] if inside else ()
    ending = "".join(f".{level}" for level in below)
    path = (*(container if inside else ()), new_key.removesuffix(ending), *below) if entry.path else ()
    return prefix + new_key + name[len(whole) :], entry._replace(path=path)


def _renamed_optimizer_entry(name: str, entry: Entry, new_keys: Mapping[str, str]) -> tuple[str, Entry]:
    whole = outer_name(name)
    key = split_optimizer_key(whole)
    if key is None or (key := key.among(new_keys)).parameter not in new_keys:
        return name, entry
    new_name = f"{key.optimizer}.{key.table}.{new_keys[key.parameter]}{key.slot}{name[len(whole) :]}"
    return new_name, entry._replace(path=())
