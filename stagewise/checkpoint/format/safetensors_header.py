"""The head of safetensors data: a length, then JSON that gives each tensor's dtype, shape and place."""

import json
import math
from typing import Any, NamedTuple

import torch

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.storage import Store
from stagewise.checkpoint.storage.files import read_range
from stagewise.errors import ConfigError, CorruptCheckpointError, UnsupportedCheckpointError
from stagewise.names import printable

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "C64": torch.complex64,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
}

_LONGEST_HEADER = 100_000_000
_REMEDY = "Download or copy it again."


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    start: int
    """Where its bytes begin in the file."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(store: Store, file: str, offset: int = 0) -> tuple[dict[str, StoredTensor], Any]:
    """The tensors of the data that begins at ``offset``, and the writer's free-form metadata."""
    where = printable(f"{store}/{file}")
    length = store.size(file)
    if length is None:
        raise CorruptCheckpointError(f"{where} is missing. {_REMEDY}")
    head = read_range(store, file, offset, 9)
    if head.startswith(b"version "):
        raise ConfigError(f"{where} is a Git LFS pointer. Fetch it with `git lfs pull`.")
    if len(head) == 9 and head[8:] != b"{":
        raise UnsupportedCheckpointError(f"{where} has tensors in an unknown format: not torch.save's or safetensors.")
    size = int.from_bytes(head[:8], "little")
    if len(head) < 9 or size > min(_LONGEST_HEADER, length - offset - 8):
        raise CorruptCheckpointError(f"{where} is cut short within its header. {_REMEDY}")
    tensors = {}
    try:
        header = json.loads(read_range(store, file, offset + 8, size))
        metadata = header.pop("__metadata__", None)
        for key, facts in header.items():
            if facts["dtype"] not in DTYPES:
                raise UnsupportedCheckpointError(printable(f"{where} has {key} in the unknown dtype {facts['dtype']}."))
            (start, end), shape = facts["data_offsets"], tuple(facts["shape"])
            tensors[key] = StoredTensor(DTYPES[facts["dtype"]], shape, offset + 8 + size + start)
            whole_numbers = all(type(number) is int and number >= 0 for number in (start, *shape))
            if not whole_numbers or start + tensors[key].nbytes != end:
                raise ValueError(f"it misplaces {key}")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = printable(str(error))[:200]
        raise CorruptCheckpointError(f"{where} has a damaged header ({reason}). {_REMEDY}") from None
    for key, tensor in tensors.items():
        if tensor.start + tensor.nbytes > length:
            raise CorruptCheckpointError(f"{where} is cut short, before the end of {printable(key)}. {_REMEDY}")
    return tensors, metadata
