"""A part of the index: one line of JSON somewhere in a file, which the part above it vouches for."""

import json
from typing import Any, NamedTuple

import xxhash


class Part(NamedTuple):
    """Where a part lies in its file, and the checksum of its bytes."""

    offset: int
    length: int
    checksum: str

    @property
    def end(self) -> int:
        return self.offset + self.length


class IndexRoot(NamedTuple):
    """What the manifest says of the index file: the two parts from which all others are reached."""

    keys: Part
    files: Part
    """The last part of the file."""


def index_file_name(save_id: str) -> str:
    return f"__index.{save_id}.jsonl"


def encode_part(data: Any, offset: int) -> tuple[bytes, Part]:
    raw = json.dumps(data, separators=(",", ":"), check_circular=False).encode() + b"\n"
    return raw, Part(offset, len(raw), xxhash.xxh3_64_hexdigest(raw))
