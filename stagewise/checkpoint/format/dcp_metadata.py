"""DCP's ``.metadata``: written so that stock DCP can open our folders, and read without trusting it."""

import io
import json
import pickle
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION

from stagewise._torch import StorageInfo
from stagewise.checkpoint.format import manifest
from stagewise.checkpoint.format.index import DTYPES, Chunk, Contents, Entry, check_file_names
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
    described: dict[str, dcp.STORAGE_TYPES] = {}
    properties: dict[torch.dtype, dcp.TensorProperties] = {}
    value = dcp.BytesStorageMetadata()
    for name, entry in entries:
        if entry.dtype is None:
            described[name] = value
            continue
        if entry.dtype not in properties:
            properties[entry.dtype] = dcp.TensorProperties(dtype=entry.dtype)
        chunks = [dcp.ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in entry.chunks]
        described[name] = dcp.TensorStorageMetadata(properties[entry.dtype], torch.Size(entry.shape), chunks)
    return described


def encode(contents: Contents) -> bytes:
    return pickle.dumps(to_dcp(contents), protocol=4)


def to_dcp(contents: Contents) -> dcp.Metadata:
    """Stock DCP's metadata, with the layout as a JSON string: a class of ours in it would break stock readers."""
    places = {}
    for name, entry in contents.entries.items():
        for position, chunk in enumerate(entry.chunks):
            index = dcp.MetadataIndex(name, chunk.offsets, position) if entry.dtype else dcp.MetadataIndex(name)
            places[index] = StorageInfo(chunk.file, chunk.offset, chunk.length)
    summary = json.dumps({"stagewise": {"format_version": manifest.FORMAT_VERSION, **manifest.summary(contents)}})
    return dcp.Metadata(
        state_dict_metadata=describe(contents.entries.items()),
        planner_data={name: contents.path_of(name) for name in contents.entries},
        storage_data=places,
        storage_meta=dcp.StorageMeta(save_id=contents.save_id, modules=[summary]),
        version=CURRENT_DCP_VERSION,
    )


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
