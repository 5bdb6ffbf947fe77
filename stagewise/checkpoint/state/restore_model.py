"""Matching a checkpoint's names to a model's, and putting what was read in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagewise import _torch
from stagewise.checkpoint.format.data_file import block_checksums
from stagewise.checkpoint.format.index import EXTRA_STATE, Entry, Role
from stagewise.checkpoint.format.keys import CheckpointKeys
from stagewise.checkpoint.format.subclasses.context import SubclassError
from stagewise.checkpoint.format.subclasses.entries import is_stored_in_parts, open_subclass
from stagewise.checkpoint.format.subclasses.parts import is_subclass, is_wrapper
from stagewise.checkpoint.format.tensor_bytes import is_dense
from stagewise.checkpoint.state.checkpointable import global_shape
from stagewise.checkpoint.state.items import ModelKey, buffer_names, require_initialized
from stagewise.checkpoint.state.restore_subclass import SubclassRestore
from stagewise.checkpoint.state.subclasses import local_tensor, reads_as_its_inner_tensor
from stagewise.errors import ConfigError
from stagewise.pipeline.emptied_buffers import possibly_emptied, refuse_unexplained, restore_computed_buffers
from stagewise.pipeline.layout import Layout


class ModelRestore:
    """What one rank's model parts take from a checkpoint. Nothing changes before ``apply`` or a read."""

    def __init__(
        self, parts: Sequence[nn.Module], keys: Sequence[ModelKey], stored_keys: CheckpointKeys, layout: Layout | None
    ) -> None:
        require_initialized(keys)
        self._parts = parts
        self._possibly_emptied = [possibly_emptied(part) for part in parts]
        self._stored_keys = stored_keys
        self.tied = tied_names(keys, layout)
        self._in_place: list[tuple[ModelKey, str]] = []
        """Each tensor to fill, with its name in the checkpoint."""
        self._replaced: list[tuple[ModelKey, Any]] = []
        """Each other key, with the value that was read for it."""
        self._subclasses: dict[int, SubclassRestore] = {}
        self._subclass_keys: list[ModelKey] = []
        self.missing: list[str] = []
        self.mismatched: dict[str, str] = {}
        self.cast: list[str] = []
        self._placeholders = _placeholders(parts)
        for key in keys:
            self._match(key)
        tensor_names = {key.name for key in keys if isinstance(key.value, torch.Tensor)}
        self.matched = len(tensor_names.difference(self.missing, self.mismatched)) if tensor_names else None
        """How many of the tensors will be loaded. ``None`` if none was asked for."""
        # A buffer that the model now computes, as Llama does ``freqs_cis``, is no surplus in an older checkpoint.
        computed = buffer_names(parts) if stored_keys.foreign else ()
        self.known = {stored_keys.prefix + name for name in (*(key.name for key in keys), *computed)}
        """The checkpoint's names that this rank accounts for."""

    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """The live tensors to fill, each once."""
        targets = [(source, key.value) for key, source in self._in_place]
        for subclass in self._subclasses.values():
            targets += subclass.in_place
        return list({id(tensor): (source, tensor) for source, tensor in targets}.values())

    def apply(self) -> None:
        """Parameters and buffers were filled in place. The module is called if it has more to do than copy them."""
        for subclass in self._subclasses.values():
            subclass.apply()
        for index, part in enumerate(self._parts):
            filled = {key.raw_name: key.value for key, _ in self._in_place if key.part == index}
            if subclasses := [key for key in self._subclass_keys if key.part == index]:
                # One that the module holds is not handed to it again: its copy_ may quantize once more.
                held = {id(tensor) for tensor in (*part.parameters(), *part.buffers())}
                filled |= {key.raw_name: key.value for key in subclasses if id(key.value) not in held}
            replaced = {key.raw_name: value for key, value in self._replaced if key.part == index}
            others = {id(tensor) for tensor in filled.values() if not isinstance(tensor, nn.Parameter)}
            computed = others and not others <= set(map(id, part.buffers()))
            if replaced or computed or any(map(_torch.customizes_loading, part.modules())):
                # Without their versions, modules would convert what they take for an older one's state.
                state = _torch.with_module_versions(filled | replaced, part)
                part.load_state_dict(state, strict=False)
        restore_computed_buffers(self._parts)  # Last, as a hook may just have computed one from the weights.
        for part, buffers in zip(self._parts, self._possibly_emptied, strict=True):
            refuse_unexplained(part, buffers)

    def _match(self, key: ModelKey) -> None:
        if is_dense(key.value) and key.value.device.type == "meta":
            raise ConfigError(
                f"{key.name} is on the meta device, so nothing can be loaded into it. "
                "Call stagewise.materialize() first; unlike to_empty(), it keeps ties and computed buffers."
            )
        stored_keys, prefix = self._stored_keys, self._stored_keys.prefix
        tie = [prefix + name for name in self.tied.get(key.name, ()) if prefix + name in stored_keys.model]
        source = prefix + key.name
        if source not in stored_keys.model and not tie:
            self.missing.append(key.name)
        elif is_dense(key.value) and (isinstance(key.value, DTensor) or not key.name.endswith(EXTRA_STATE)):
            self._match_tensor(key, source if source in stored_keys.model else tie[0], tie)
        else:
            self._match_value(key, stored_keys.read_model_value(source if source in stored_keys.model else tie[0]))

    def _match_tensor(self, key: ModelKey, source: str, tie: list[str]) -> None:
        entry = self._stored_keys.entries.get(source) or Entry(Role.MODEL, None, (), ())
        if is_wrapper(local_tensor(key.value)) or is_stored_in_parts(self._stored_keys.entries, source):
            try:
                if self._match_subclass(key, source, entry, tie):
                    return
            except SubclassError as error:
                self.mismatched[key.name] = str(error)
                return
        if id(key.value) in self._placeholders and entry.dtype == key.value.dtype and entry.shape != key.value.shape:
            self._replaced.append((key, self._stored_keys.stored.read(source)))
        elif problem := mismatch(entry, key.value):
            self.mismatched[key.name] = problem
        elif tie and self._differ(source, tie[0]):
            self.mismatched[key.name] = f"tied to {tie[0]} here, and different from it in the checkpoint"
        else:
            self._in_place.append((key, source))
            if entry.dtype != key.value.dtype:
                self.cast.append(key.name)

    def _match_subclass(self, key: ModelKey, source: str, entry: Entry, tie: list[str]) -> bool:
        """False if both sides are plain values after all, and so are loaded like any other."""
        stored, local = self._stored_keys.stored, local_tensor(key.value)
        saved = open_subclass(stored, source)
        if saved and not is_subclass(local):
            kind = saved.class_name.rpartition(".")[2]
            raise SubclassError(f"a plain tensor here, a {kind} in the checkpoint. Quantize first, then load")
        can_flatten = hasattr(local, "__tensor_flatten__")
        if not saved and (mismatch(entry, key.value) or not can_flatten or reads_as_its_inner_tensor(local)):
            return False
        if tie and self._differ(source, tie[0]):
            raise SubclassError(f"tied to {tie[0]} here, and different from it in the checkpoint")
        if id(key.value) not in self._subclasses:
            restore = SubclassRestore(stored, source, key.value)
            if saved:
                restore.match_subclass(saved)
            else:
                restore.match_plain()
            self._subclasses[id(key.value)] = restore
        self._subclass_keys.append(key)
        if not saved:
            self.cast.append(key.name)
        return True

    def _match_value(self, key: ModelKey, value: Any) -> None:
        """A module decides for itself what its extra state may be. A sparse buffer has a shape to keep."""
        if isinstance(key.value, torch.Tensor) and not key.name.endswith(EXTRA_STATE):
            ours, theirs = _form(key.value), _form(value)
            if ours != theirs:
                self.mismatched[key.name] = f"{ours} here, {theirs} in the checkpoint"
                return
        elif isinstance(key.value, torch.Tensor) and isinstance(value, torch.Tensor):
            value = value.to(key.value.device)
        self._replaced.append((key, value))

    def _differ(self, name: str, other: str) -> bool:
        """Whether two names of a tie have different values, so that one would be lost or the copies would drift."""
        stored = self._stored_keys.stored
        entries = stored.contents.entries
        if name != other and is_stored_in_parts(entries, name):
            pairs = [(part, other + part.removeprefix(name)) for part in self._stored_keys.model[name]]
            return any(b not in entries or (entries[a].dtype and self._differ(a, b)) for a, b in pairs)
        one, two = entries[name], entries[other]
        if one.chunks == two.chunks or any(name in tie and other in tie for tie in stored.contents.ties):
            return False
        if (one.dtype, one.shape) != (two.dtype, two.shape):
            return True
        return block_checksums(stored.read(name)) != block_checksums(stored.read(other))


def tied_names(keys: Sequence[ModelKey], layout: Layout | None) -> dict[str, tuple[str, ...]]:
    """For each tied name, all the names of its tie."""
    by_tensor: dict[int, list[str]] = {}
    for key in keys:
        if is_dense(key.value):
            by_tensor.setdefault(id(key.value), []).append(key.name)
    ties = [*(tuple(names) for names in by_tensor.values() if len(names) > 1), *(layout.ties if layout else ())]
    return {name: tie for tie in ties for name in tie}


def mismatch(entry: Entry, value: torch.Tensor) -> str | None:
    """Why ``entry`` cannot be loaded into ``value``. Only floating-point types are converted."""
    if entry.dtype is None:
        return "a tensor here, and none in the checkpoint"
    if entry.shape != global_shape(value):
        return f"{list(global_shape(value))} here, {list(entry.shape)} in the checkpoint"
    if entry.dtype != value.dtype and not (entry.dtype.is_floating_point and value.dtype.is_floating_point):
        return f"{value.dtype} here, {entry.dtype} in the checkpoint"
    return None


def _placeholders(parts: Sequence[nn.Module]) -> set[int]:
    """The ``id`` of each buffer that its module may resize at a load, as quantization's observers do."""
    owners = (module for part in parts for module in part.modules() if _torch.customizes_loading(module))
    buffers = (buffer for owner in owners for buffer in owner.buffers(recurse=False))
    return {id(buffer) for buffer in buffers if type(buffer) is torch.Tensor and buffer.numel() <= 1}


def _form(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    return f"{value.layout} {'float' if value.is_floating_point() else value.dtype} {list(value.shape)}"
