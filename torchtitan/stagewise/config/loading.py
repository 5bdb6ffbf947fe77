"""From a command line to a checked job config."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtitan.config import ConfigManager

from stagewise.names import printable
from torchtitan.stagewise.config.conflict_checks import combination_problems, idle_settings, overruled_settings
from torchtitan.stagewise.config.dotted_keys import Keys, build, custom_keys
from torchtitan.stagewise.config.flags import Flag, flag_settings, split_flags
from torchtitan.stagewise.config.legacy_keys import PP_DEGREE
from torchtitan.stagewise.config.merging import Translation, accepted_types, translate, values_of
from torchtitan.stagewise.config.parallel_degrees import fill_in_replicas
from torchtitan.stagewise.config.range_checks import limit_problems
from torchtitan.stagewise.config.registered_names import registered_name_problems
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.config.settings import Problem, Setting, Settings, Source
from torchtitan.stagewise.config.toml_file import file_settings, read_tables
from torchtitan.stagewise.config.type_conversion import convert

logger = logging.getLogger("stagewise.config")

_DEFAULT_JOB = Path(__file__).with_name("default_job.toml")
_HELP = ("-h", "--help")
_CONFIG_FILE = "job.config_file"
_CUSTOM_MODULE = ("job.custom_config_module", "experimental.custom_args_module")


def load_config(argv: Sequence[str], changes: Mapping[str, Any] | None = None) -> JobConfig:
    """Read the job that ``argv`` describes: flags override the config file, which overrides the defaults.

    Without ``--job.config_file``, the packaged default job is the file. Raises `ConfigError` for all that can be
    known to fail without the model, the data, the number of ranks or what a user's module registers. ``--help`` prints
    every key and exits. ``changes`` are values by dotted key that override all else.
    """
    flags = split_flags([argument for argument in argv if argument not in _HELP])
    chosen = _last_flag(flags, _CONFIG_FILE)
    path = chosen.value if chosen and chosen.value else None
    name = path or "the default job"
    tables = read_tables(path or str(_DEFAULT_JOB))
    module = _custom_module(flags, name, tables)
    keys = custom_keys(module) if module else Keys()
    if any(argument in _HELP for argument in argv):
        ConfigManager(keys.schema).parse_args(["--help"])

    types = accepted_types(keys)
    world_size = _world_size()
    written = list(file_settings(name, tables, types))
    if path is None and world_size == 1:
        written.append(Setting(PP_DEGREE, 1, Source.FILE, name))
    translation = translate([*written, *flag_settings(flags, types)], keys)

    values = values_of(translation.settings, keys) | {_CONFIG_FILE: path}
    for leaf in ("local_batch_size", "seq_len"):
        if f"validation.{leaf}" not in translation.settings:
            values[f"validation.{leaf}"] = values[f"training.{leaf}"]
    values |= changes or {}
    _refuse(limit_problems(values), translation.settings, name)
    config = _build(keys, values, name)
    _refuse(combination_problems(config, values), translation.settings, name)
    _refuse(overruled_settings(values, translation.settings), translation.settings, name)
    if not module and not config.experimental.custom_import:
        _refuse(registered_name_problems(config, spec=None), translation.settings, name)
    if world_size:
        fill_in_replicas(config, world_size)
    _report(translation, values)
    return config


def _last_flag(flags: Sequence[Flag], key: str) -> Setting | None:
    """Read one flag ahead of the rest, because it decides which others there are."""
    settings = list(flag_settings([flag for flag in flags if flag.key == key], {key: str}))
    return convert(settings[-1], str | None) if settings else None


def _custom_module(flags: Sequence[Flag], name: str, tables: Mapping[str, Any]) -> Setting | None:
    candidates = [_last_flag(flags, key) for key in _CUSTOM_MODULE]
    for key in _CUSTOM_MODULE:
        section, _, leaf = key.partition(".")
        if isinstance(table := tables.get(section), dict) and table.get(leaf):
            candidates.append(convert(Setting(key, table[leaf], Source.FILE, name), str))
    module = next(filter(None, candidates), None)
    return module if module and module.value else None


def _world_size() -> int | None:
    """The number of ranks, if this process is one of them."""
    count = os.environ.get("WORLD_SIZE", "")
    return int(count) if count.isdecimal() else None


def _build(keys: Keys, values: Mapping[str, Any], name: str) -> JobConfig:
    try:
        return build(keys.schema, values)
    except (AssertionError, ValueError) as error:  # A custom section checks itself in `__post_init__`.
        raise Problem((), str(error)).error({}, name) from error


def _refuse(problems: Iterable[Problem], settings: Settings, name: str) -> None:
    for problem in problems:
        raise problem.error(settings, name)


def _report(translation: Translation, values: Mapping[str, Any]) -> None:
    if translation.changes:
        logger.info("Translated from older spellings: %s", printable("; ".join(translation.changes)))
    for warning in (*translation.warnings, *idle_settings(values)):
        logger.warning("%s", printable(warning))
