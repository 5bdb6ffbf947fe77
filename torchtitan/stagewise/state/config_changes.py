"""How a job differs from the one that its weights come from, in its config, and in what shapes cannot show."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from stagewise.checkpoint import without_secrets
from torchtitan.stagewise.config import JobConfig

_NOT_COMPARED = frozenset(
    {
        *("hidden_dim", "multiple_of", "ffn_dim_multiplier", "n_kv_heads"),  # Several spellings give one shape.
        *("max_seq_len", "depth_init", "eos_id", "use_grouped_mm", "attn_type"),  # The function stays the same.
        *("transformers_version", "dtype", "_name_or_path", "use_cache"),
    }
)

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


def differences(origin: Mapping[str, Any], job: Mapping[str, Any]) -> Iterator[str]:
    """Compare two checkpoints' ``details``. What one of them does not record counts as equal."""
    then, now = (_settings(details.get("model", {}).get("args", {})) for details in (origin, job))
    if changed := [f"{key} was {then[key]} and is {now[key]}" for key in then if now.get(key, then[key]) != then[key]]:
        yield f"The weights fit, but the model's settings have changed: {'; '.join(changed)}."
    if len({details.get("tokenizer_fingerprint") for details in (origin, job)} - {None}) > 1:
        files = origin.get("tokenizer") or ["unrecorded"]
        yield f"The weights come with another tokenizer file ({files[0]}). Check model.hf_assets_path."


def _settings(args: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in args.items():
        if isinstance(value, Mapping):
            found |= _settings(value)
        elif key not in _NOT_COMPARED:
            found[key] = value
    return found
