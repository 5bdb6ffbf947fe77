"""Writing a model's folder so that it is whole or is no model: shards first, and the config last."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

import torch

from stagewise.checkpoint.save.transformers_record import asset_names, is_processor_file, is_tokenizer_file
from stagewise.checkpoint.storage import LocalStore, Store
from stagewise.checkpoint.storage.files import is_file, whole_file
from stagewise.checkpoint.storage.store import TEMPORARY_PREFIX
from stagewise.errors import ConfigError, IncompleteCheckpointError, StorageError
from stagewise.huggingface.model_config import ADAPTER_CONFIG_FILE, CONFIG_FILE
from stagewise.huggingface.safetensors_files import (
    ADAPTER_FILE,
    INDEX_FILE,
    TensorInfo,
    header,
    stored_bytes,
)
from stagewise.names import printable, summarize_names

SHARD_BYTES = 5 * 10**9
"""The default limit on the size of one safetensors file."""

_DRAFT_SUFFIX = ".draft"
_MODEL_FILES = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class Written:
    """What a conversion wrote."""

    path: str
    tensors: int
    bytes: int
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class TensorGroup(Protocol):
    """Tensors that are computed together, and so go to one file."""

    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...


Group = TypeVar("Group", bound=TensorGroup)


def bytes_of(group: TensorGroup) -> int:
    return sum(info.nbytes for info in group.tensors.values())


def main_dtype(groups: Iterable[TensorGroup]) -> torch.dtype:
    """The floating-point dtype that most bytes have."""
    sizes = Counter({torch.float32: 0})
    for group in groups:
        for info in group.tensors.values():
            sizes[info.dtype] += info.nbytes * info.dtype.is_floating_point
    return sizes.most_common(1)[0][0]


def plan_shards(writers: Sequence[Sequence[Group]], limit: float, adapter: bool) -> list[dict[str, list[Group]]]:
    """Cut each writer's groups into files of at most ``limit`` bytes, and name those. An adapter is one file."""
    shards: list[tuple[int, list[Group]]] = []
    for writer, groups in enumerate(writers):
        room = -1.0
        for group in groups:
            if bytes_of(group) > room:
                shards.append((writer, []))
                room = float("inf") if adapter else limit
            shards[-1][1].append(group)
            room -= bytes_of(group)
    files: list[dict[str, list[Group]]] = [{} for _ in writers]
    for number, (writer, shard) in enumerate(shards, 1):
        name = ADAPTER_FILE if adapter else f"model-{number:05}-of-{len(shards):05}.safetensors"
        # With the widest elements first, every tensor is aligned.
        files[writer][name] = sorted(shard, key=lambda each: -max(i.dtype.itemsize for i in each.tensors.values()))
    return files


def write_model_folder(
    folder: Store,
    groups: Sequence[Group],
    compute: Callable[[Group], Mapping[str, torch.Tensor]],
    files: Mapping[str, bytes],
    shard_bytes: int = SHARD_BYTES,
) -> Written:
    """Write a model's folder from one process, or after an error nothing.

    Args:
        groups: Each has ``tensors``, a mapping from key to ``TensorInfo``.
        compute: Gives the values of one group's tensors. They are cast as they are written.
        files: The small files, such as ``config.json``, by name.
    """
    adapter = ADAPTER_CONFIG_FILE in files
    (shards,) = plan_shards([groups], shard_bytes, adapter)
    writer = FolderWriter(folder, adapter)
    writer.begin()
    try:
        for name, shard in shards.items():
            writer.write_shard(name, shard, compute)
        return writer.commit(shards, files)
    except BaseException:
        writer.abandon()
        raise


class FolderWriter:
    """A folder counts as a model once it has a config. What it held before stays whole until ``commit``."""

    def __init__(self, folder: Store, adapter: bool) -> None:
        self.folder = folder
        self._adapter = adapter
        self._marker = ADAPTER_CONFIG_FILE if adapter else CONFIG_FILE
        self._can_rename = isinstance(folder, LocalStore)

    def begin(self) -> None:
        """Call it in one process, before any writes."""
        if is_file(self.folder):
            raise ConfigError(f"{self.folder} is a file. Give a folder.")
        names = self.folder.names()
        if not self._adapter and ADAPTER_CONFIG_FILE in names:
            raise ConfigError(f"{self.folder} holds an adapter, which transformers would apply. Choose another folder.")
        if self._marker in names and not self._can_rename:
            raise ConfigError(f"{self.folder} holds a model, which cannot be replaced safely there. Choose a new one.")
        self._discard_drafts()
        self.folder.make()

    def write_shard(
        self, name: str, groups: Sequence[Group], compute: Callable[[Group], Mapping[str, torch.Tensor]]
    ) -> None:
        """Write one safetensors file. Only one group's tensors are in memory at a time."""

        def write(group: Group) -> None:
            values = compute(group)
            for key, info in group.tensors.items():
                _require_storable(key, values[key], info.dtype)
                for view in stored_bytes(values[key], info.dtype):
                    sink.write(view)

        with whole_file(self.folder, self._draft(name)) as sink:
            sink.write(_header(groups))
            for group in groups:
                write(group)

    def commit(self, shards: Mapping[str, Sequence[TensorGroup]], files: Mapping[str, bytes]) -> Written:
        """Publish the shards, which all writers have finished, with the small files that go with them."""
        folder = self.folder
        folder.sync()
        if absent := [name for name, groups in shards.items() if folder.size(self._draft(name)) != _length(groups)]:
            raise StorageError(
                f"the coordinator does not see {summarize_names(absent)} in {folder}, which other ranks wrote. "
                "Choose a folder that all nodes share."
            )
        files = _index_file(shards) | dict(files)
        order = sorted(files, key=self._marker.__eq__)
        if not self._can_rename:
            self._delete_stale({*shards, *files})
        for name in order:
            if "/" in name:
                folder.child(name.partition("/")[0]).make()
            folder.put(self._draft(name), files[name])
        if isinstance(folder, LocalStore):
            self._rename_drafts(folder, [*shards, *order])
        groups = [group for each in shards.values() for group in each]
        count = sum(len(group.tensors) for group in groups)
        return Written(str(folder), count, sum(map(bytes_of, groups)), [*shards, *order])

    def abandon(self) -> None:
        with contextlib.suppress(StorageError):  # The error that led here says more.
            self._discard_drafts()
            self.folder.remove_if_empty()

    def _draft(self, name: str) -> str:
        """An object store has no rename, and shows an upload only when it ends."""
        return f"{TEMPORARY_PREFIX}{name.replace('/', '--')}{_DRAFT_SUFFIX}" if self._can_rename else name

    def _rename_drafts(self, folder: LocalStore, names: Sequence[str]) -> None:
        folder.delete(self._marker)
        folder.sync()
        self._delete_stale(set(names))
        for name in names:
            if name == self._marker:
                for inner in {other.partition("/")[0] for other in names if "/" in other}:
                    folder.child(inner).sync()
                folder.sync()
            folder.attempt("write", name, partial(os.replace, folder.path / self._draft(name), folder.path / name))
        folder.sync()

    def _delete_stale(self, new: set[str]) -> None:
        """An earlier ``model.safetensors`` would win over the new index, and old tokenizer files over new ones."""
        stale = {name for name in self.folder.names() if self._is_weights(name)}
        for is_of_kind in (is_tokenizer_file, is_processor_file):
            if any(map(is_of_kind, new)):
                stale.update(filter(is_of_kind, asset_names(self.folder)))
        for name in stale - new:
            self.folder.delete(name)

    def _discard_drafts(self) -> None:
        names = self.folder.names()
        for name in names:
            is_draft = name.startswith(TEMPORARY_PREFIX) and name.endswith(_DRAFT_SUFFIX)
            if is_draft or (not self._can_rename and self._marker not in names and self._is_weights(name)):
                self.folder.delete(name)

    def _is_weights(self, name: str) -> bool:
        return name == ADAPTER_FILE if self._adapter else bool(_MODEL_FILES.fullmatch(name))


def _require_storable(key: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()):
        return
    extremes = torch.stack(tensor.aminmax())  # NaN spreads to both, and this takes no memory.
    if extremes.isnan().any():
        raise never_filled(key)
    if (extremes.isfinite() & ~extremes.to(dtype).float().isfinite()).any():
        raise ConfigError(
            f"{printable(key)} reaches {extremes.abs().max():.3g}, which {dtype} cannot hold. Nothing was written. "
            "Choose a dtype with a wider range, such as bfloat16."
        )


def never_filled(name: str) -> IncompleteCheckpointError:
    return IncompleteCheckpointError(
        f"{printable(name)} holds NaN, so it was never filled, or training has diverged. Nothing was written. "
        "Initialize what load_pretrained() reports as missing, as Pipeline.from_pretrained() does for a new head."
    )


def _index_file(shards: Mapping[str, Sequence[TensorGroup]]) -> dict[str, bytes]:
    if ADAPTER_FILE in shards:
        return {}
    places = {key: file for file, groups in shards.items() for group in groups for key in group.tensors}
    size = sum(bytes_of(group) for groups in shards.values() for group in groups)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    return {INDEX_FILE: (json.dumps(index, indent=2) + "\n").encode()}


def _length(groups: Sequence[TensorGroup]) -> int:
    return len(_header(groups)) + sum(map(bytes_of, groups))


def _header(groups: Sequence[TensorGroup]) -> bytes:
    return header({key: info for group in groups for key, info in group.tensors.items()})
