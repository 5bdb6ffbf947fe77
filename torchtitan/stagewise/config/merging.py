"""Merging a file's settings with flags, in either spelling, into one setting for each of today's keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchtitan.stagewise.config.dotted_keys import Keys
from torchtitan.stagewise.config.legacy_keys import (
    MICROBATCH_COUNTS,
    OLD_KEYS,
    OLD_SCHEDULES,
    Derived,
    Renamed,
    Retired,
    old_defaults,
    same_value_key,
    todays_converters,
)
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.config.settings import Setting, Settings, Source, as_toml, places
from torchtitan.stagewise.config.type_conversion import convert

_MICROBATCH_SIZE = "parallelism.pipeline_parallel_microbatch_size"
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
# Two ways to say one thing, so a flag that uses one of them overrides a file that uses the other.
_ALTERNATIVES = (
    *((count, _MICROBATCH_SIZE) for count in MICROBATCH_COUNTS),
    ("parallelism.pipeline_parallel_split_points", "parallelism.module_fqns_per_model_part"),
)


@dataclass
class Translation:
    """The merged settings, and what the user should hear about them."""

    settings: Settings = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def accepted_types(keys: Keys) -> dict[str, Any]:
    """The type of every key that may be written: today's first, then the older ones."""
    return keys.types | {old: rule.kind or keys.types[same_value_key(old)] for old, rule in _old_keys(keys).items()}


def translate(written: Sequence[Setting], keys: Keys) -> Translation:
    """Check the type of each setting, let flags override the file, and respell the older keys."""
    types, rules = accepted_types(keys), _old_keys(keys)
    given = {}
    for setting in written:
        meaning = same_value_key(setting.key) if setting.key in rules else setting.key
        given[setting.source, setting.key] = convert(setting, types[setting.key], meaning)
    result = Translation()
    # Today's spellings go first, so that an old one finds the setting that it may contradict.
    for setting in sorted(given.values(), key=lambda setting: (setting.source, setting.key in rules)):
        rule = rules.get(setting.key)
        if not isinstance(rule, Renamed):
            result.settings[setting.key] = setting
        elif setting.value not in ("", None) or setting.key not in keys.types:
            _respell(result, setting, {rule.key: rule.to_value(setting.value)})
    _drop_overridden_alternatives(result.settings)
    _rename_values(result, keys)
    _derive(result, rules, keys)
    _retire(result, rules)
    _add_old_defaults(result, {key: setting for (source, key), setting in given.items() if source is Source.FILE}, keys)
    return result


def values_of(settings: Settings, keys: Keys) -> dict[str, Any]:
    return keys.defaults | {key: setting.value for key, setting in settings.items()}


def _old_keys(keys: Keys) -> dict[str, Renamed | Derived | Retired]:
    """An old name that a user's custom config has taken for a key of its own is theirs."""
    theirs = set() if keys.schema is JobConfig else keys.types.keys() - Keys().types.keys()
    return {old: rule for old, rule in OLD_KEYS.items() if old not in theirs}


def _respell(result: Translation, old: Setting, values: Mapping[str, Any]) -> None:
    applied = []
    for key, value in values.items():
        other = result.settings.get(key)
        if other and other.source == old.source and other.value != value:
            raise old.error(
                f"{old.key} = {as_toml(old.value)} is the older way to say {key} = {as_toml(value)}, "
                f"but that is also given as {as_toml(other.value)}. Keep one of the two."
            )
        if not other or other.source <= old.source:
            where = f"{old.where} ({old.key})" if old.source is Source.FILE else old.where
            result.settings[key] = Setting(key, value, old.source, where)
            applied.append(key if key == same_value_key(old.key) else f"{key} = {as_toml(value)}")
    if applied:
        result.changes.append(f"{old.key} -> {' and '.join(applied)}")


def _drop_overridden_alternatives(settings: Settings) -> None:
    for pair in _ALTERNATIVES:
        if all(key in settings for key in pair):
            earlier, later = sorted((settings[key] for key in pair), key=lambda setting: setting.source)
            if earlier.source < later.source and later.value:
                del settings[earlier.key]


def _rename_values(result: Translation, keys: Keys) -> None:
    job = values_of(result.settings, keys)
    today = {"model.converters": todays_converters(job), _SCHEDULE: OLD_SCHEDULES.get(job[_SCHEDULE], job[_SCHEDULE])}
    for key, value in today.items():
        if (setting := result.settings.get(key)) and setting.value != value:
            result.settings[key] = replace(setting, value=value)
            result.changes.append(f"{key} = {as_toml(setting.value)} -> {as_toml(value)}")


def _derive(result: Translation, rules: Mapping[str, object], keys: Keys) -> None:
    job = values_of(result.settings, keys)
    for key, rule in rules.items():
        if isinstance(rule, Derived) and (old := result.settings.pop(key, None)):
            values = rule.derive(old, job)
            if rule.rereads in values and (reread := result.settings.pop(rule.rereads, None)):
                old = replace(old, source=max(old.source, reread.source))
            _respell(result, old, values)


def _retire(result: Translation, rules: Mapping[str, object]) -> None:
    harmless = []
    for key, rule in rules.items():
        if isinstance(rule, Retired) and (old := result.settings.pop(key, None)):
            if refusal := rule.refusal(old.value):
                raise old.error(f"{key} = {as_toml(old.value)} would be ignored: {refusal}.")
            if consequence := rule.consequence(old.value):
                result.warnings.append(f"{old.where}: {key} = {as_toml(old.value)} is ignored: {consequence}.")
            else:
                harmless.append(old)
    if harmless:
        names = ", ".join(setting.key for setting in harmless)
        result.warnings.append(f"{places(harmless)}: ignored, with no meaning today: {names}.")


def _add_old_defaults(result: Translation, in_file: Settings, keys: Keys) -> None:
    for key, value in old_defaults(in_file, values_of(result.settings, keys)).items():
        if key not in result.settings:
            result.settings[key] = Setting(key, value, Source.FILE, places(in_file.values()))
            result.changes.append(f"the default of 2024 -> {key} = {as_toml(value)}")
