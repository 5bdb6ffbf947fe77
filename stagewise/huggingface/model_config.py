"""A Hugging Face ``config.json``, read without ``transformers``."""

import json
from dataclasses import dataclass
from typing import Any

from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.files import is_file, locate_file
from stagewise.errors import ConfigError
from stagewise.names import printable

CONFIG_FILE = "config.json"
"""The file that describes a model, and that marks its folder as whole."""

ADAPTER_CONFIG_FILE = "adapter_config.json"
_LARGEST_BYTES = 256 << 20
_ROPE_BASE_KEYS = {"rope_theta", "partial_rotary_factor"}
_NEOX_ROPE_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_OLDER_ROPE_KEYS = {"gpt_neox": _NEOX_ROPE_KEYS, "gpt_neox_japanese": _NEOX_ROPE_KEYS}


@dataclass(frozen=True)
class ModelConfig:
    """Settings with checked types. A default applies where a key is absent or null."""

    where: str
    values: dict[str, Any]

    def count(self, key: str, default: int | None = None) -> int:
        """A positive whole number."""
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 2**31 or value % 1:
            raise self.invalid(key, "a positive whole number")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number."""
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
            raise self.invalid(key, "a positive number")
        return float(value)

    def switch(self, key: str, default: bool = False) -> bool:
        """True or false."""
        return self._get(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        """A string."""
        return self._get(key, default, str, "a string")

    def section(self, key: str) -> "ModelConfig":
        """A nested object; an empty one if it is absent."""
        return ModelConfig(f"{key} in {self.where}", self._get(key, {}, dict, "an object"))

    def has(self, key: str) -> bool:
        """Whether the key is there and not null."""
        return self.values.get(key) is not None

    def invalid(self, key: str, wanted: str) -> ConfigError:
        """The error for a setting that is not ``wanted``."""
        found = printable(json.dumps(self.values[key]))[:80]
        return ConfigError(f'{self.where} has "{key}": {found}. It must be {wanted}.')

    def _get(self, key: str, default: object, kind: type = object, wanted: str = "") -> Any:
        if not self.has(key) and default is None:
            raise ConfigError(f'{self.where} has no "{key}". Give the {CONFIG_FILE} of a Hugging Face language model.')
        if not isinstance(value := self.values[key] if self.has(key) else default, kind):
            raise self.invalid(key, wanted)
        return value


def read_model_config(path: PathLike | Store) -> ModelConfig:
    """Read the file at ``path``, or the ``config.json`` in that folder."""
    store = open_store(path)
    folder, name = locate_file(store.location) if is_file(store) else (store, CONFIG_FILE)
    values = read_json(folder, name)
    if values is None:
        problem = f"has no {CONFIG_FILE}" if store.names() else "does not exist or is empty"
        raise ConfigError(f"{store} {problem}. Give a model's {CONFIG_FILE}, or the folder that holds it.")
    return ModelConfig(f"{folder}/{name}", values)


def read_json(folder: Store, name: str) -> dict[str, Any] | None:
    """A JSON object in any Unicode encoding, or ``None`` if there is no such file."""
    size = folder.size(name)
    if size is None:
        return None
    try:
        values = json.loads(folder.read(name) or b"") if size <= _LARGEST_BYTES else None
    except (ValueError, RecursionError) as error:
        reason = printable(str(error))
        raise ConfigError(f"{folder}/{name} is not valid JSON ({reason}). Correct it, or fetch it again.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{folder}/{name} is not a JSON object of settings. Give the model's own file.")
    return values


def readable_by_transformers_4(values: dict[str, Any]) -> dict[str, Any]:
    """A config with its settings under the older keys too. Version 4 ignores the new ones, and takes its defaults."""
    values = {
        key: readable_by_transformers_4(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in values.items()
    }
    if values.get("dtype"):
        values["torch_dtype"] = values["dtype"]
    if values.get("model_type") == "qwen3_moe" and "num_local_experts" in values:
        values["num_experts"] = values["num_local_experts"]
    rope = values.get("rope_parameters") or {}
    if isinstance(local := rope.get("sliding_attention"), dict):
        values["rope_local_base_freq"] = local.get("rope_theta")
    rope = rope.get("full_attention") or rope
    if "rope_theta" not in rope or values.get("rope_scaling"):
        return values
    older = _OLDER_ROPE_KEYS.get(values.get("model_type", ""), {})
    for key in _ROPE_BASE_KEYS & rope.keys():
        values[key] = values[older.get(key, key)] = rope[key]
    if rope.get("rope_type", "default") != "default":
        scaling = {key: value for key, value in rope.items() if key not in _ROPE_BASE_KEYS}
        if rope["rope_type"] == "longrope":  # Phi-3 accepts these three keys and no other.
            scaling = {"type": "longrope", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
        values["rope_scaling"] = scaling
    return values
