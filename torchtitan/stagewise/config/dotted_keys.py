"""The schema seen as dotted keys: which there are, which is nearest to a wrong one, and back to a config."""

import copy
import difflib
import importlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass, make_dataclass
from typing import Any, get_type_hints

import torchtitan.config as upstream

from stagewise.names import suggest
from torchtitan.stagewise.config.legacy_keys import OLD_KEYS, same_value_key
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.config.settings import Setting


class Keys:
    """The type and the default of every key of a job config class."""

    def __init__(self, schema: type[JobConfig] = JobConfig) -> None:
        self.schema = schema
        leaves = list(_leaves(schema, schema()))
        self.types = {key: kind for key, kind, _ in leaves}
        self.defaults = {key: default for key, _, default in leaves}


def custom_keys(module: Setting) -> Keys:
    """Our keys, merged with those of the ``JobConfig`` in a user's module."""
    try:
        custom = importlib.import_module(module.value).JobConfig
        merged = Keys(upstream.ConfigManager._merge_configs(JobConfig, _with_resolved_types(custom)))
    except Exception as error:  # Importing the user's code can raise anything.
        raise module.error(
            f"{module.key} = {module.value!r} cannot be used ({type(error).__name__}: {error}). Give the dotted name "
            "of an importable module with a dataclass JobConfig, all of whose fields have defaults."
        ) from error
    # A class that derives from upstream's brings upstream's defaults along, which must not undo ours.
    ours = Keys().defaults
    for key, _, default in _leaves(upstream.JobConfig, upstream.JobConfig()):
        if merged.defaults.get(key) == default:
            merged.defaults[key] = ours[key]
    return merged


def nearest_key(wrong: str, known: Collection[str]) -> str | None:
    """The key that was most likely meant: the same name in another section, or a similar name."""
    section, _, name = wrong.strip().lower().replace("-", "_").replace(" ", "_").rpartition(".")

    def likeness(key: str) -> float:
        its_section, _, its_name = key.rpartition(".")
        of_names = _likeness(name, its_name)
        if section == its_section and {*name.split("_")} < {*its_name.split("_")}:
            of_names = max(of_names, 0.8)  # Words were left out, as in `microbatch_size`.
        of_sections = _likeness(section, its_section)
        if of_names < (0.6 if of_sections > 0.8 else 0.8):
            return 0.0
        return of_names + 0.15 * of_sections - (0.1 if key in OLD_KEYS else 0.0)

    best = max(known, key=likeness)
    return same_value_key(best) if likeness(best) else None


def list_keys_near(wrong: str, known: Collection[str]) -> str:
    """For a key like no other: what its section holds, or which sections there are."""
    section = wrong.rpartition(".")[0]
    known = [key for key in known if key not in OLD_KEYS]
    if names := [key.rpartition(".")[2] for key in known if key.rpartition(".")[0] == section]:
        return f"[{section}] has {', '.join(names)}."
    sections = sorted({key.partition(".")[0] for key in known})
    return suggest(section or wrong, sections).strip() or f"The sections are {', '.join(sections)}."


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def _leaves(cls: Any, section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for field in fields(cls):
        value = getattr(section, field.name)
        if is_dataclass(field.type):
            yield from _leaves(field.type, value, f"{prefix}{field.name}.")
        elif field.init:
            yield prefix + field.name, field.type, value


def build(cls: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """Make a config from a value for every key."""
    arguments = {}
    for field in fields(cls):
        key = prefix + field.name
        if field.init:
            arguments[field.name] = build(field.type, values, f"{key}.") if is_dataclass(field.type) else values[key]
    return cls(**arguments)


def _with_resolved_types(cls: Any) -> type:
    """Upstream's merge tells a section by its annotation, which is a string under ``from __future__``."""
    hints = get_type_hints(cls)
    resolved = []
    for field in fields(cls):
        kind = hints[field.name]
        resolved.append((field.name, _with_resolved_types(kind) if is_dataclass(kind) else kind, copy.copy(field)))
    return make_dataclass(cls.__name__, resolved, bases=(cls,))
