"""Safetensors files on any store, a tensor or a part of one at a time.

The ``safetensors`` package maps local files only, keeps what it has read resident, and writes a shard only from
tensors that are all in memory. The format is a length, a JSON header and the tensors' bytes.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.format.other_writers import HF_SHARD
from stagewise.checkpoint.format.safetensors_header import DTYPES, read_header
from stagewise.checkpoint.format.tensor_bytes import host_bytes, is_plain, view_of_box
from stagewise.checkpoint.storage import Store
from stagewise.errors import ConfigError, CorruptCheckpointError
from stagewise.huggingface.model_config import read_json
from stagewise.names import natural_key, printable

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"

_Fill = Callable[[int, memoryview], None]

_SLAB_BYTES = 8 << 20
_PAGE_BYTES = 4096  # Reading less than this at a time spares the storage nothing.
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class TensorInfo(NamedTuple):
    """What a file's header says of one tensor."""

    dtype: torch.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        """Its length in the file."""
        return math.prod(self.shape) * self.dtype.itemsize


class SafetensorsFolder:
    """The weights in a model's folder. Opening reads the headers only, and any thread may read."""

    def __init__(self, folder: Store, files: Sequence[str] = ()) -> None:
        self.folder = folder
        self.tensors: dict[str, TensorInfo] = {}
        self._places: dict[str, tuple[str, int]] = {}
        for file in files or _weight_files(folder):
            for key, (dtype, shape, start) in read_header(folder, file)[0].items():
                if key in self.tensors:
                    problem = f"{key} is in both {self._places[key][0]} and {file} in {folder}. Remove the stale one."
                    raise CorruptCheckpointError(printable(problem))
                self.tensors[key], self._places[key] = TensorInfo(dtype, shape), (file, start)

    def read(self, key: str) -> torch.Tensor:
        """One whole tensor, on the CPU."""
        tensor = torch.empty(self.tensors[key].shape, dtype=self.tensors[key].dtype, device="cpu")
        self.read_into(key, (0,) * tensor.ndim, tensor)
        return tensor

    def read_into(self, key: str, offsets: Shape, destination: torch.Tensor) -> None:
        """Fill ``destination``, of any dtype and device, with the box of its shape that begins at ``offsets``."""
        if not destination.numel():
            return
        file, first_byte = self._places[key]

        def attempt() -> None:
            with contextlib.closing(self.folder.open(file)) as source:

                def fill(start: int, view: memoryview) -> None:
                    if source.read_into(view, start) != len(view):
                        problem = f"{self.folder}/{file} is cut short. Download or copy it again."
                        raise CorruptCheckpointError(printable(problem))

                _read_box(fill, first_byte, self.tensors[key], offsets, destination)

        self.folder.attempt("read", file, attempt)


def _read_box(fill: _Fill, start: int, stored: TensorInfo, offsets: Shape, destination: torch.Tensor) -> None:
    if not stored.shape:
        return _read_box(fill, start, stored._replace(shape=(1,)), (0,), destination.unsqueeze(0))
    row = stored._replace(shape=stored.shape[1:])
    start += offsets[0] * row.nbytes
    whole_rows = destination.shape[1:] == row.shape
    if whole_rows and destination.dtype == stored.dtype and is_plain(destination):
        return fill(start, host_bytes(destination))
    if row.nbytes > _SLAB_BYTES:
        for index, each in enumerate(destination):
            _read_box(fill, start + index * row.nbytes, row, offsets[1:], each)
        return None

    run_bytes = math.prod(destination.shape[1:]) * stored.dtype.itemsize
    row_by_row = not whole_rows and destination.ndim == 2 and run_bytes >= _PAGE_BYTES
    rows = min(_SLAB_BYTES // row.nbytes, len(destination))
    buffer = torch.empty(rows, *(destination.shape[1:] if row_by_row else row.shape), dtype=stored.dtype, device="cpu")
    for slab in destination.split(rows):
        loaded = buffer[: len(slab)]
        view = host_bytes(loaded)
        if row_by_row:
            first = start + offsets[1] * stored.dtype.itemsize
            for index in range(len(slab)):
                fill(first + index * row.nbytes, view[index * run_bytes : (index + 1) * run_bytes])
            slab.copy_(loaded)
        else:
            fill(start, view)
            slab.copy_(view_of_box(loaded, (0, *offsets[1:]), tuple(slab.shape)))
        start += len(slab) * row.nbytes
    return None


def header(tensors: Mapping[str, TensorInfo]) -> bytes:
    """What precedes the bytes of these tensors, in this order."""
    listing: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, info in tensors.items():
        if info.dtype not in _CODES:
            raise ConfigError(f"safetensors cannot hold {printable(key)}, which is {info.dtype}.")
        listing[key] = {"dtype": _CODES[info.dtype], "shape": info.shape, "data_offsets": [start, start + info.nbytes]}
        start += info.nbytes
    raw = json.dumps(listing, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)  # Readers that map the file want the tensors aligned.
    return len(raw).to_bytes(8, "little") + raw


def stored_bytes(tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """A tensor's bytes as a file holds them, in slabs, so that a cast or a copy from a GPU takes little memory."""
    for slab in tensor.reshape(-1).split(_SLAB_BYTES // max(dtype.itemsize, tensor.itemsize)):
        yield host_bytes(slab.to(dtype))


def indexed_files(folder: Store) -> list[str]:
    """The shards that the folder's index names; none if it has no index."""
    index = read_json(folder, INDEX_FILE)
    if index is None:
        return []
    files = list(index["weight_map"].values()) if isinstance(index.get("weight_map"), dict) else [None]
    if not all(isinstance(file, str) and file.endswith(".safetensors") and "/" not in file for file in files):
        raise ConfigError(f"{folder}/{INDEX_FILE} must map each weight to a safetensors file in the same folder.")
    return sorted(set(map(str, files)), key=natural_key)


def _weight_files(folder: Store) -> list[str]:
    names = sorted(folder.names(), key=natural_key)
    if SINGLE_FILE in names:  # As in transformers, it wins over an index.
        return [SINGLE_FILE]
    if any(map(HF_SHARD.fullmatch, names)) and not indexed_files(folder):
        raise ConfigError(
            f"{folder} has each rank's shards from HuggingFaceStorageWriter, and no whole tensors. Keep all its files: "
            "it is a checkpoint, which stagewise.load() and `stagewise export` read."
        )
    if files := indexed_files(folder) or [name for name in names if name.endswith(".safetensors")]:
        return files
    pickled = any(name.startswith("pytorch_model") for name in names)
    remedy = "Load it in transformers and call save_pretrained()." if pickled else "Give a Hugging Face model's folder."
    raise ConfigError(f"{folder} has no safetensors weights. {remedy}")
