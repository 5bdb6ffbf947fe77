"""Writing a model's folder so that it is whole or is no model: shards first, and the config last."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch

from stagewise.checkpoint.save.transformers_record import GENERATION_FILE, TOKENIZER_FILES
from stagewise.checkpoint.storage import LocalStore, Store
from stagewise.checkpoint.storage.files import is_file, whole_file
from stagewise.checkpoint.storage.store import TEMPORARY_PREFIX
from stagewise.errors import ConfigError, StorageError
from stagewise.huggingface.model_config import ADAPTER_CONFIG_FILE, CONFIG_FILE
from stagewise.huggingface.safetensors_files import (
    ADAPTER_FILE,
    INDEX_FILE,
    TensorInfo,
    header,
    stored_bytes,
)
from stagewise.names import summarize_names

SHARD_BYTES = 5 * 10**9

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


def index_file(shards: Mapping[str, Sequence[TensorGroup]]) -> dict[str, bytes]:
    if ADAPTER_FILE in shards:
        return {}
    places = {key: file for file, groups in shards.items() for group in groups for key in group.tensors}
    size = sum(bytes_of(group) for groups in shards.values() for group in groups)
    return {INDEX_FILE: (json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2) + "\n").encode()}


def shard_length(groups: Sequence[TensorGroup]) -> int:
    return len(_header(groups)) + sum(map(bytes_of, groups))


def write_shard(
    folder: Store, name: str, groups: Sequence[Group], compute: Callable[[Group], Mapping[str, torch.Tensor]]
) -> None:
    """Write one safetensors file. Only one group's tensors are in memory at a time."""

    def write(group: Group) -> None:
        values = compute(group)
        for key, info in group.tensors.items():
            for view in stored_bytes(values[key], info.dtype):
                sink.write(view)

    with whole_file(folder, name) as sink:
        sink.write(_header(groups))
        for group in groups:
            write(group)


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
            write_shard(writer.drafts, name, shard, compute)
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
        # An object store has no rename, and shows an upload only when it ends.
        self.drafts = folder.child(f"{TEMPORARY_PREFIX}model") if isinstance(folder, LocalStore) else folder
        """Where the shards are written."""

    def begin(self) -> None:
        if is_file(self.folder):
            raise ConfigError(f"{self.folder} is a file. Give a folder.")
        names = self.folder.names()
        if not self._adapter and ADAPTER_CONFIG_FILE in names:
            raise ConfigError(f"{self.folder} holds an adapter, which transformers would apply. Choose another folder.")
        if self.drafts is self.folder and self._marker in names:
            raise ConfigError(f"{self.folder} holds a model, which cannot be replaced safely there. Choose a new one.")
        self._discard_drafts()
        self.drafts.make()

    def commit(self, shards: Mapping[str, Sequence[TensorGroup]], files: Mapping[str, bytes]) -> Written:
        """Publish the shards, which all writers have finished, with the small files that go with them."""
        if absent := [name for name, groups in shards.items() if self.drafts.size(name) != shard_length(groups)]:
            raise StorageError(
                f"the coordinator does not see {summarize_names(absent)} in {self.folder}, which other ranks wrote. "
                "Choose a folder that all nodes share."
            )
        files = index_file(shards) | dict(files)
        order = sorted(files, key=self._marker.__eq__)
        if self.drafts is self.folder:
            self._delete_stale({*shards, *files})
        for name in order:
            self.drafts.put(name, files[name])
        if isinstance(self.folder, LocalStore):
            self._move_into_place(self.folder, [*shards, *order])
        groups = [group for each in shards.values() for group in each]
        count = sum(len(group.tensors) for group in groups)
        return Written(str(self.folder), count, sum(map(bytes_of, groups)), [*shards, *order])

    def abandon(self) -> None:
        with contextlib.suppress(StorageError):  # The error that led here says more.
            self._discard_drafts()
            self.folder.remove_if_empty()

    def _move_into_place(self, folder: LocalStore, names: Sequence[str]) -> None:
        folder.delete(self._marker)
        folder.sync()
        self._delete_stale(set(names))
        for name in names:
            if name == self._marker:
                folder.sync()
            draft = folder.path / self.drafts.name / name
            folder.attempt("write", name, lambda: os.replace(draft, folder.path / name))  # noqa: B023
        self.drafts.remove_if_empty()
        folder.sync()

    def _delete_stale(self, new: set[str]) -> None:
        """An earlier ``model.safetensors`` would win over the new index, and old tokenizer files over new ones."""
        old_tokenizer = TOKENIZER_FILES if new & set(TOKENIZER_FILES) else ()
        for name in set(self.folder.names()) - new:
            if self._is_weights(name) or name in old_tokenizer or (name == GENERATION_FILE and not self._adapter):
                self.folder.delete(name)

    def _discard_drafts(self) -> None:
        if self.drafts is not self.folder:
            for name in self.drafts.names():
                self.drafts.delete(name)
            self.drafts.remove_if_empty()
        elif self._marker not in self.folder.names():
            for name in filter(self._is_weights, self.folder.names()):
                self.folder.delete(name)

    def _is_weights(self, name: str) -> bool:
        return name == ADAPTER_FILE if self._adapter else bool(_MODEL_FILES.fullmatch(name))


def _header(groups: Sequence[TensorGroup]) -> bytes:
    return header({key: info for group in groups for key, info in group.tensors.items()})
