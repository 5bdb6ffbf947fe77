"""Weights that fit a job's shapes, but were trained for another function or for other token ids."""

import os
import re
from collections.abc import Mapping
from typing import Any

from stagewise import ConfigError
from stagewise.names import printable
from torchtitan.stagewise.convert.assets import tokenizer_details
from torchtitan.stagewise.data import tokenizer_difference

_NOT_COMPARED = frozenset(
    {
        *("hidden_dim", "multiple_of", "ffn_dim_multiplier", "n_kv_heads"),  # Several spellings give one shape.
        *("max_seq_len", "depth_init", "eos_id", "use_grouped_mm", "attn_type"),  # The function stays the same.
        *("transformers_version", "dtype", "_name_or_path", "use_cache", "architectures", "moe_impl"),
        *("enable_weight_tying", "tie_word_embeddings", "max_position_embeddings", "vocab_size"),  # The load checks.
        *("attn_mask_type", "initializer_range", "load_balance_coeff", "output_router_logits"),  # How it is trained.
    }
)
_TRAINING_ONLY = re.compile(r"dropout|pdrop|layerdrop|jitter|_loss_coef|_token_id$|^_debug")


def mismatch_error(kind: str, source: str, difference: str) -> ConfigError:
    """``kind`` is a choice of ``checkpoint.allow_mismatch``."""
    keys = "model.hf_assets_path" if kind == "tokenizer" else "model.flavor and model.hf_assets_path"
    return ConfigError(
        printable(
            f"the job's {kind} is not the one that the weights in {source} were trained with: {difference}. "
            f"Check {keys}. If the change is meant, add --checkpoint.allow_mismatch {kind}."
        )
    )


def model_difference(origin: Mapping[str, Any], job: Mapping[str, Any]) -> str | None:
    """Compare two checkpoints' ``details``. What one of them does not record counts as equal."""
    then, now = (_settings(details.get("model", {}).get("args", {})) for details in (origin, job))
    changes = [f"{key} was {then[key]} and is {now[key]}" for key in then if now.get(key, then[key]) != then[key]]
    return "; ".join(changes) or None


def token_difference(origin: Mapping[str, Any], job: Mapping[str, Any], tokenizer: object) -> str | None:
    """As ``model_difference``, for the job's ``tokenizer``."""
    if record := origin.get("tokenizer_ids"):
        return tokenizer_difference(record, tokenizer)
    fingerprint = origin.get("tokenizer_fingerprint")
    if len({fingerprint, job.get("tokenizer_fingerprint")} - {None}) < 2:
        return None
    # Earlier releases recorded only the files, which may still be there.
    file = (origin.get("tokenizer") or ["an unrecorded file"])[0]
    found = tokenizer_details(file) if os.path.isfile(file) else {}
    if found.get("tokenizer_fingerprint") != fingerprint:
        return f"it differs from {file} as that was at the save"
    return tokenizer_difference(found["tokenizer_ids"], tokenizer)


def _settings(args: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in args.items():
        if isinstance(value, Mapping):
            found |= _settings(value)
        elif key not in _NOT_COMPARED and not _TRAINING_ONLY.search(str(key)):
            found[key] = list(value) if isinstance(value, tuple) else value  # As JSON has it.
    return found
