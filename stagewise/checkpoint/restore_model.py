"""Matching a checkpoint's names to a model's, and putting what was read in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagewise.checkpoint.format.contents import Contents, Entry
from stagewise.checkpoint.state import ModelKey, is_dense, model_keys
from stagewise.checkpoint.stored import StoredCheckpoint
from stagewise.errors import ConfigError
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.wrappers import canonical_names

_FOREIGN_PREFIXES = ("", "model.", "app.model.")
"""Where checkpoints from elsewhere keep the model: at the top, as torchtitan did in 2024, or as DCP's recipe does."""


class ModelRestore:
    """What one rank's model parts take from a checkpoint. Nothing changes before ``apply`` or a read."""

    def __init__(self, parts: Sequence[nn.Module], contents: Contents, layout: Layout | None) -> None:
        self._parts = parts
        self._entries = contents.entries
        keys = model_keys(parts)
        from_elsewhere = contents.format_version is None or "repaired_from" in contents.details
        prefixes = _FOREIGN_PREFIXES if from_elsewhere else ("",)
        self._prefix = max(prefixes, key=lambda prefix: sum(prefix + key.name in self._entries for key in keys))
        self.tied = tied_names(keys, layout)
        self.matches: list[tuple[ModelKey, str]] = []
        """Each model key that will be loaded, with its name in the checkpoint."""
        self.missing: list[str] = []
        self.mismatched: dict[str, str] = {}
        first_source: dict[int, str] = {}
        for key in keys:
            self._match(key, first_source)
        self.known = {self._prefix + name for name in (*(key.name for key in keys), *self._buffer_names())}
        """The checkpoint's names that this rank accounts for."""

    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """The live tensors to fill, each once."""
        dense = {id(key.value): (source, key.value) for key, source in self.matches if is_dense(key.value)}
        return list(dense.values())

    def read_values(self, stored: StoredCheckpoint) -> dict[str, Any]:
        return {source: stored.read(source) for key, source in self.matches if not is_dense(key.value)}

    def apply(self, values: dict[str, Any]) -> None:
        """Parameters and buffers were filled in place. Extra state and what hooks computed go through the module."""
        for index, part in enumerate(self._parts):
            live = {id(tensor) for tensor in (*part.parameters(), *part.buffers()) if is_dense(tensor)}
            own = [(key, source) for key, source in self.matches if key.part == index]
            if any(id(key.value) not in live for key, _ in own):
                part.load_state_dict({key.raw_name: values.get(source, key.value) for key, source in own}, strict=False)

    def _match(self, key: ModelKey, first_source: dict[int, str]) -> None:
        if is_dense(key.value) and key.value.is_meta:
            raise ConfigError(
                f"{key.name} is on the meta device, so nothing can be loaded into it. Call to_empty() first."
            )
        candidates = (self._prefix + name for name in (key.name, *self.tied.get(key.name, ())))
        source = next((name for name in candidates if name in self._entries), None)
        if source is None:
            self.missing.append(key.name)
            return
        first = first_source.setdefault(id(key.value), source) if is_dense(key.value) else source
        if problem := misfit(self._entries[source], key.value):
            self.mismatched[key.name] = problem
        elif _known_to_differ(self._entries[source], self._entries[first]):
            self.mismatched[key.name] = f"tied to {first} here, and different from it in the checkpoint"
        else:
            self.matches.append((key, source))

    def _buffer_names(self) -> list[str]:
        """A buffer that the model now computes, as Llama does ``freqs_cis``, is no surplus in an older checkpoint."""
        wrappers = [(canonical_names(part), part) for part in self._parts]
        return [canonical(name) for canonical, part in wrappers for name, _ in part.named_buffers()]


def tied_names(keys: Sequence[ModelKey], layout: Layout | None) -> dict[str, tuple[str, ...]]:
    """For each tied name, all the names of its tie."""
    by_tensor: dict[int, list[str]] = {}
    for key in keys:
        if is_dense(key.value):
            by_tensor.setdefault(id(key.value), []).append(key.name)
    ties = [*(tuple(names) for names in by_tensor.values() if len(names) > 1), *(layout.ties if layout else ())]
    return {name: tie for tie in ties for name in tie}


def misfit(entry: Entry, value: Any) -> str | None:
    """Why ``entry`` cannot be loaded into ``value``. Only floating-point types are converted."""
    if not is_dense(value):
        return None
    if entry.dtype is None:
        return "a tensor here, and none in the checkpoint"
    if entry.shape != value.shape:
        return f"{list(value.shape)} here, {list(entry.shape)} in the checkpoint"
    if entry.dtype != value.dtype and not (entry.dtype.is_floating_point and value.dtype.is_floating_point):
        return f"{value.dtype} here, {entry.dtype} in the checkpoint"
    return None


def _known_to_differ(one: Entry, other: Entry) -> bool:
    hashes = [{(chunk.offsets, chunk.sizes): chunk.blocks for chunk in entry.chunks} for entry in (one, other)]
    return one.dtype == other.dtype and hashes[0].keys() == hashes[1].keys() and hashes[0] != hashes[1]
