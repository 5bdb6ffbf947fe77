"""How a job differs from the one that its weights come from, in what their shapes cannot show."""

from collections.abc import Iterator, Mapping
from typing import Any

_NOT_COMPARED = frozenset(
    {
        *("hidden_dim", "multiple_of", "ffn_dim_multiplier", "n_kv_heads"),  # Several spellings give one shape.
        *("max_seq_len", "depth_init", "eos_id", "use_grouped_mm", "attn_type"),  # The function stays the same.
        *("transformers_version", "dtype", "_name_or_path", "use_cache"),
    }
)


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
