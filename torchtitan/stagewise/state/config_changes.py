"""The config as a checkpoint records it, and how a later launch's differs."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from stagewise.checkpoint import without_secrets
from torchtitan.stagewise.config import JobConfig

_SECRET_KEY = re.compile(
    r"(^|_)(token|password|passwd|secret|credentials?|auth|key|webhook)(_|$)|api_?key", re.IGNORECASE
)


def config_record(config: JobConfig) -> dict[str, Any]:
    """The config as JSON data, without the credentials in its URLs or the text of a key that is named like a secret."""
    return _redacted("", json.loads(json.dumps(dataclasses.asdict(config), default=str)))


def config_changes(before: Any, now: Mapping[str, Any]) -> list[str]:
    """Each key that two records both have, with different values."""
    if not isinstance(before, Mapping):
        return []
    changes = []
    for key, value in now.items():
        old = before.get(key, value)
        if isinstance(value, Mapping):
            changes += [f"{key}.{change}" for change in config_changes(old, value)]
        elif old != value:
            changes.append(f"{key} was {json.dumps(old)} and is {json.dumps(value)}")
    return changes


def _redacted(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {inner: _redacted(f"{key}_{inner}", each) for inner, each in value.items()}
    if isinstance(value, list):
        return [_redacted(key, each) for each in value]
    if isinstance(value, str) and value:
        return "***" if _SECRET_KEY.search(key) else without_secrets(value)
    return value
