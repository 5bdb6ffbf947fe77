"""DCP's ``.metadata``: written so that stock DCP can open our folders, and read without trusting it."""

import io
import json
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION

from stagewise._torch import StorageInfo
from stagewise.checkpoint.format import manifest
from stagewise.checkpoint.format.index import DTYPES, Box, Chunk, Contents, Entry, check_file_names
from stagewise.checkpoint.format.key_patterns import guess_role
from stagewise.errors import CorruptCheckpointError, StagewiseError, UnsupportedCheckpointError
from stagewise.names import printable

TAG = '{"stagewise": '
"""How our string in ``storage_meta.modules`` begins."""

_RECORD_PACKAGES = ("megatron.core.", "olmo_core.")
"""Writers that put classes of their own in the metadata. These too become records, and are never imported."""

_RECORD_MODULES = {
    "torch.distributed.checkpoint.metadata",
    "torch.distributed.checkpoint.planner",  # Megatron-Core keeps every rank's plan.
    "torch.distributed._shard.sharded_tensor.metadata",  # Home of TensorProperties before torch 2.3.
}
_OTHER_RECORDS = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.filesystem", "_StoragePrefix"),
    ("torch.serialization", "_get_layout"),
    *((module, name) for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
}


def describe(entries: Iterable[tuple[str, Entry]]) -> dict[str, dcp.STORAGE_TYPES]:
    """Entries in DCP's terms."""
    return describe_boxes((name, entry, entry.boxes if entry.dtype else ()) for name, entry in entries)


def describe_boxes(entries: Iterable[tuple[str, Entry, Sequence[Box]]]) -> dict[str, dcp.STORAGE_TYPES]:
    """Entries whose boxes are one object get one list of chunks, which is built, and pickled, once."""
    described: dict[str, dcp.STORAGE_TYPES] = {}
    properties: dict[torch.dtype, dcp.TensorProperties] = {}
    lists: dict[int, tuple[Sequence[Box], list[dcp.ChunkStorageMetadata]]] = {}
    value = dcp.BytesStorageMetadata()
    for name, entry, boxes in entries:
        if entry.dtype is None:
            described[name] = value
            continue
        if entry.dtype not in properties:
            properties[entry.dtype] = dcp.TensorProperties(dtype=entry.dtype)
        if id(boxes) not in lists:  # The boxes are kept, so that their id stays theirs.
            lists[id(boxes)] = boxes, [dcp.ChunkStorageMetadata(torch.Size(o), torch.Size(s)) for o, s in boxes]
        chunks = lists[id(boxes)][1]
        described[name] = dcp.TensorStorageMetadata(properties[entry.dtype], torch.Size(entry.shape), chunks)
    return described


def header(contents: Contents) -> dcp.Metadata:
    """Metadata with no keys yet. The layout is a JSON string: a class of ours in it would break stock readers."""
    version = contents.format_version or manifest.FORMAT_VERSION
    summary = json.dumps({"stagewise": {"format_version": version, **manifest.summary(contents)}})
    storage_meta = dcp.StorageMeta(save_id=contents.save_id, modules=[summary])
    return dcp.Metadata({}, storage_meta=storage_meta, version=CURRENT_DCP_VERSION)


def to_dcp(contents: Contents) -> dcp.Metadata:
    """What stock DCP would read from ``.metadata``."""
    metadata = header(contents)
    metadata.state_dict_metadata = describe(contents.entries.items())
    metadata.planner_data = {name: contents.path_of(name) for name in contents.entries}
    metadata.storage_data = _StorageData(contents.entries)
    return metadata


class _StorageData(Mapping[dcp.MetadataIndex, StorageInfo]):
    """Looked up on request, since all of it would take every file's footer."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._positions: dict[str, dict[tuple[int, ...], int]] = {}

    def __getitem__(self, index: dcp.MetadataIndex) -> StorageInfo:
        entry = self._entries[index.fqn]
        if index.fqn not in self._positions:
            self._positions[index.fqn] = {offsets: position for position, (offsets, _) in enumerate(entry.boxes)}
        chunk = entry.chunks[self._positions[index.fqn][tuple(index.offset or ())]]
        return StorageInfo(chunk.file, chunk.offset, chunk.length)

    def __iter__(self) -> Iterator[dcp.MetadataIndex]:
        for name, entry in self._entries.items():
            for position, (offsets, _) in enumerate(entry.boxes):
                yield dcp.MetadataIndex(name, offsets, position) if entry.dtype else dcp.MetadataIndex(name)

    def __len__(self) -> int:
        return sum(len(entry.chunks) for entry in self._entries.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


def decode(raw: bytes, where: str) -> Contents:
    """The contents of any DCP folder. No class or function that the file names is called."""
    if _is_json(raw):
        raise _unknown_format(where, "it is JSON, where DCP writes a pickle")
    try:
        metadata = _RecordUnpickler(raw, where).load().state
        if not str(metadata.get("version") or "1.").startswith("1."):
            raise _unknown_format(where, f"it is of DCP's version {printable(str(metadata['version']))[:20]}")
        stored_at = metadata["storage_data"]
        if not isinstance(stored_at, dict) or not all(isinstance(place, _Record) for place in stored_at.values()):
            raise _unknown_format(where, "its writer has its own way to say where the tensors are")
        places = {_index_key(index.state): place.state for index, place in stored_at.items()}
        if any(place.get("transform_descriptors") for place in places.values()):
            raise UnsupportedCheckpointError(f"{where} lists compressed chunks. Save it again without DCP extensions.")
        paths = metadata.get("planner_data")
        entries = {
            name: _entry(name, record.state, places, paths.get(name, ()) if isinstance(paths, dict) else ())
            for name, record in metadata["state_dict_metadata"].items()
        }
        contents = Contents(entries)
        check_file_names(contents, where)
        return contents
    except StagewiseError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        reason = printable(f"{type(error).__name__}: {error}")[:200]
        raise CorruptCheckpointError(f"{where} is damaged, or is not DCP's metadata ({reason}).") from None


def _is_json(raw: bytes) -> bool:
    try:
        return raw.lstrip()[:1] == b"{" and bool(json.loads(raw))
    except (ValueError, RecursionError):
        return False


def _unknown_format(where: str, reason: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"{where} is in an unknown format: {reason}. Load it with the library that wrote it, and save it with DCP."
    )


class _Record:
    """Takes the place of each of DCP's classes while unpickling, and only keeps the data."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RecordUnpickler(pickle._Unpickler):
    """Pickle's Python reader: the C one fills as much memory as a single index in the file asks for."""

    dispatch: ClassVar[dict[int, Any]] = {
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def __init__(self, raw: bytes, where: str) -> None:
        super().__init__(io.BytesIO(raw))
        self._where = where

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in DTYPES:
            return DTYPES[name]
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module in _RECORD_MODULES or module.startswith(_RECORD_PACKAGES) or (module, name) in _OTHER_RECORDS:
            return type("Record", (_Record,), {})  # A class of its own, as a pickle can set attributes on it.
        raise UnsupportedCheckpointError(
            f"{self._where} asks for {printable(f'{module}.{name}')}, which is no part of DCP's format and could run "
            "code. It was not opened. If you trust it, load it with stock DCP and save it again as plain tensors."
        )


def _index_key(index: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    return index["fqn"], tuple(index.get("offset") or ())


def _entry(name: str, record: dict[str, Any] | None, places: dict[Any, dict[str, Any]], path: Any) -> Entry:
    def chunk(offsets: Iterable[int], sizes: Iterable[int]) -> Chunk:
        place = places[name, tuple(offsets)]
        where = str(place["relative_path"]), int(place["offset"]), int(place["length"])
        return Chunk(tuple(map(int, offsets)), tuple(map(int, sizes)), *where)

    if not record:
        return Entry(guess_role(name, is_tensor=False), None, (), (chunk((), ()),), tuple(path))
    dtype, shape = record["properties"].state[0], tuple(map(int, record["size"]))
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} has no dtype")
    boxes = [(box.state["offsets"], box.state["sizes"]) for box in record["chunks"]]
    chunks = tuple(chunk(*box) for box in boxes if all(box[1]) or not all(shape))
    return Entry(guess_role(name, is_tensor=True), dtype, shape, chunks, tuple(path))
