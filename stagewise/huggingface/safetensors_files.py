"""Safetensors files on any store, a tensor at a time.

The ``safetensors`` package maps local files only, keeps what it has read resident, and writes a shard only from
tensors that are all in memory. The format is a length, a JSON header and the tensors' bytes.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.format.tensor_bytes import host_bytes
from stagewise.checkpoint.storage import Store
from stagewise.errors import ConfigError, CorruptCheckpointError
from stagewise.huggingface.model_config import read_json
from stagewise.names import natural_key, printable

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_LONGEST_HEADER = 100_000_000
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Form(NamedTuple):
    dtype: torch.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFiles:
    """The weights in a model's folder. Opening reads the headers only."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self.forms: dict[str, Form] = {}
        self._places: dict[str, tuple[str, int]] = {}
        for file in _weight_files(folder):
            for name, form, start in self._listing(file):
                if name in self.forms:
                    raise CorruptCheckpointError(
                        printable(
                            f"{name} is in both {self._places[name][0]} and {file} in {folder}. Remove the stale one."
                        )
                    )
                self.forms[name], self._places[name] = form, (file, start)

    def read(self, name: str) -> torch.Tensor:
        tensor = torch.empty(self.forms[name].shape, dtype=self.forms[name].dtype, device="cpu")
        self._fill(*self._places[name], host_bytes(tensor))
        return tensor

    def _listing(self, file: str) -> Iterator[tuple[str, Form, int]]:
        length = self.folder.size(file)
        if length is None:
            raise self._damaged(file, "is missing")
        head = bytearray(8)
        self._fill(file, 0, memoryview(head))
        if head == b"version ":
            raise ConfigError(f"{self.folder}/{printable(file)} is a Git LFS pointer. Fetch it with `git lfs pull`.")
        if (size := int.from_bytes(head, "little")) > min(_LONGEST_HEADER, length - 8):
            raise self._damaged(file, "is cut short, or is not a safetensors file")
        raw = bytearray(size)
        self._fill(file, 8, memoryview(raw))
        try:
            for name, facts in json.loads(raw).items():
                if name != "__metadata__":
                    form, (start, end) = Form(_DTYPES[facts["dtype"]], tuple(facts["shape"])), facts["data_offsets"]
                    if not (
                        0 <= start == end - form.nbytes and min(form.shape, default=0) >= 0 and 8 + size + end <= length
                    ):
                        raise self._damaged(file, f"is cut short, or misplaces {name}")
                    yield name, form, 8 + size + start
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(file, f"has a header that cannot be read ({type(error).__name__}: {error})") from None

    def _fill(self, file: str, start: int, view: memoryview) -> None:
        def read() -> int:
            with contextlib.closing(self.folder.open(file)) as source:
                return source.read_into(view, start)

        if self.folder.attempt("read", file, read) != len(view):
            raise self._damaged(file, "is cut short")

    def _damaged(self, file: str, problem: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(printable(f"{self.folder}/{file} {problem}. Download or copy it again."))


def header(forms: Mapping[str, Form]) -> bytes:
    """What precedes the bytes of these tensors, in this order."""
    listing: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, form in forms.items():
        if form.dtype not in _CODES:
            raise ConfigError(f"safetensors cannot hold {printable(name)}, which is {form.dtype}.")
        listing[name] = {"dtype": _CODES[form.dtype], "shape": form.shape, "data_offsets": [start, start + form.nbytes]}
        start += form.nbytes
    raw = json.dumps(listing, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)  # Readers that map the file want the tensors aligned.
    return len(raw).to_bytes(8, "little") + raw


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
    if files := indexed_files(folder) or [name for name in names if name.endswith(".safetensors")]:
        return files
    pickled = any(name.startswith("pytorch_model") for name in names)
    remedy = "Load it in transformers and call save_pretrained()." if pickled else "Give a Hugging Face model's folder."
    raise ConfigError(f"{folder} has no safetensors weights. {remedy}")
