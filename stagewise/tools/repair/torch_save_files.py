"""Reading one ``torch.save`` file for each stage. A file is listed on the meta device, and read a tensor at a time."""

import contextlib
import functools
import io
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import torch

from stagewise.checkpoint.format import values
from stagewise.checkpoint.format.chunk_reader import ChunkReader
from stagewise.checkpoint.format.index import Chunk, Role
from stagewise.checkpoint.format.tensor_bytes import host_bytes, is_dense
from stagewise.checkpoint.format.window import Window
from stagewise.checkpoint.storage import Store
from stagewise.errors import ConfigError, CorruptCheckpointError, UnsupportedCheckpointError
from stagewise.names import printable
from stagewise.tools.repair.saved_stages import LazyEntry, Path, RepairInput, SavedPart, assign_roles

_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the padding that follow.
_USUAL_KEYS = {"model": r"model_state(_dict)?|state_dict|module", "optimizer": r"opt(im(izer)?)?(_state(_dict)?)?"}


def read_stage_files(files: Sequence[tuple[Store, str]], stack: contextlib.ExitStack) -> RepairInput:
    folders = {str(folder) for folder, _ in files}
    labels = [name if len(folders) == 1 else f"{folder}/{name}" for folder, name in files]
    if len(set(labels)) < len(labels):
        raise ConfigError("a file is given twice. Give each stage's file once.")
    source = RepairInput("files", ", ".join(sorted(folders)))
    for rank, (label, numbers, place) in enumerate(zip(labels, _varying_numbers(labels), files, strict=True)):
        part = SavedPart(label, numbers)
        file = stack.enter_context(contextlib.closing(_StageFile(*place)))
        source.add(assign_roles(file.values()), part.values, rank)
        if not part.values:
            raise ConfigError(f"{file.where} holds no weights. Name only the stages' files: repair FILE FILE... OUT.")
        source.parts.append(part)
    return source


def _varying_numbers(labels: list[str]) -> list[tuple[int, ...]]:
    """The 0 and 1 of ``step-500.stage0.pt`` and ``step-500.stage1.pt``. None, if the names differ in other ways."""
    if len({re.sub(r"[0-9]+", "#", label) for label in labels}) > 1:
        return [()] * len(labels)
    columns = zip(*([int(digits) for digits in re.findall(r"[0-9]+", label)] for label in labels), strict=True)
    return list(zip(*(column for column in columns if len(set(column)) > 1), strict=True)) or [()] * len(labels)


def _record_sizes(stream: IO[bytes]) -> set[tuple[int, int]]:
    """Where the bytes of each uncompressed member of a zip file begin, and how many they are."""
    records = set()
    for member in zipfile.ZipFile(stream).infolist():
        stream.seek(member.header_offset)
        header = stream.read(_ZIP_HEADER.size)
        if member.compress_type == zipfile.ZIP_STORED and len(header) == _ZIP_HEADER.size:
            records.add((stream.tell() + sum(_ZIP_HEADER.unpack(header)), member.file_size))
    return records


class _StageFile:
    def __init__(self, folder: Store, name: str) -> None:
        self._folder, self._name = folder, name
        self._length = folder.size(name) or 0
        self._file = folder.attempt("read", name, lambda: folder.open(name))
        self._records: set[tuple[int, int]] = set()
        self._check_once = functools.cache(self._check)
        self.where = printable(f"{folder}/{name}")

    def close(self) -> None:
        self._file.close()

    def values(self) -> Iterator[LazyEntry]:
        stream = io.BufferedReader(Window(self._length, self._fill))
        if stream.peek(2)[:2] != b"PK":
            raise UnsupportedCheckpointError(
                f"{self.where} is not a torch.save archive. If torch 1.5 or earlier wrote it, load and save it again."
            )
        state = values.decode(stream, self.where, device="meta")
        if not isinstance(state, Mapping):
            raise ConfigError(f"{self.where} holds a {type(state).__name__}. Save each stage's state_dict().")
        self._records = _record_sizes(stream)
        for key, value in state.items():
            usual = (new for new, old in _USUAL_KEYS.items() if new not in state and re.fullmatch(old, str(key)))
            yield from self._leaves((next(usual, str(key)) if isinstance(value, Mapping) else str(key),), value)

    def _leaves(self, path: Path, value: Any) -> Iterator[LazyEntry]:
        """Flatten as DCP does, so that stock DCP finds each entry where it expects it."""
        if isinstance(value, Mapping) and (value or path[-1] == "state"):
            for key, inner in value.items():
                yield from self._leaves((*path, str(key)), inner)
        elif isinstance(value, list | tuple) and any(isinstance(inner, Mapping | torch.Tensor) for inner in value):
            for position, inner in enumerate(value):
                yield from self._leaves((*path, position), inner)
        elif not isinstance(value, torch.Tensor):
            yield LazyEntry(Role.EXTRA, path, None, (), lambda: value)
        elif type(value) in (torch.Tensor, torch.nn.Parameter) and is_dense(value):
            start = self._storage_start(value) + int(value.storage_offset()) * value.itemsize
            identity = self.where, start, value.shape, value.stride(), value.dtype
            read = functools.partial(self._read, value, start)
            yield LazyEntry(Role.MODEL, path, value.dtype, tuple(value.shape), read, identity)
        else:
            raise UnsupportedCheckpointError(
                f"{self.where} has {printable(str(path[-1]))} as a sharded, sparse or quantized tensor. "
                "Save each stage's whole, plain tensors."
            )

    def _storage_start(self, form: torch.Tensor) -> int:
        """Torch works this out from how it writes a zip file, which is wrong for one that was packed again."""
        storage = form.untyped_storage()
        if storage.nbytes() and (storage._checkpoint_offset, storage.nbytes()) not in self._records:
            raise UnsupportedCheckpointError(f"{self.where} was packed again after torch.save. Load and save it again.")
        return storage._checkpoint_offset or 0

    def _read(self, form: torch.Tensor, start: int) -> torch.Tensor:
        self._check_once()
        span = 1 + sum((size - 1) * stride for size, stride in zip(form.shape, form.stride(), strict=True))
        flat = torch.empty(span if form.numel() else 0, dtype=form.dtype)
        self._fill(start, host_bytes(flat))
        tensor = flat.as_strided(form.shape, form.stride())
        return tensor.conj() if form.is_conj() else tensor

    def _check(self) -> None:
        """``torch.load`` ignores CRCs. Unchecked, damage would get a fresh checksum in the new checkpoint."""
        with ChunkReader(self._folder) as reader:
            reader.check_crc("a tensor", Chunk((), (), self._name, 0, self._length))

    def _fill(self, start: int, view: memoryview) -> None:
        if self._folder.attempt("read", self._name, lambda: self._file.read_into(view, start)) != len(view):
            raise CorruptCheckpointError(f"{self.where} is cut short.")
