"""A rank's side of the index: the footer of each of its data files, and what it tells the coordinator of them."""

import json
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from stagewise.checkpoint.format.index import Box, Chunk
from stagewise.checkpoint.format.index_parts import Part, encode_part


class WrittenFile(NamedTuple):
    """What the coordinator learns of a data file. It has no checksum of a chunk, and is small whatever the file is."""

    rank: int
    name: str
    footer: Part
    shards_digest: str
    shards: bytes | None
    """The FQN and box of each chunk, packed. ``None`` if the coordinator has them from the last save."""
    places: bytes
    """The offset and length of each chunk, packed."""
    mirror: str = ""


def encode_footer(names: Sequence[str], chunks: Sequence[Chunk], offset: int) -> tuple[bytes, Part]:
    """The footer does not name its file, so it holds for a link or a copy too."""
    rows = [(name, *chunk[:2], *chunk[3:]) for name, chunk in zip(names, chunks, strict=True)]
    return encode_part(rows, offset)


def written_file(rank: int, name: str, names: Sequence[str], chunks: Sequence[Chunk], footer: Part) -> WrittenFile:
    boxes: dict[Box, int] = {}
    numbers = [boxes.setdefault((chunk.offsets, chunk.sizes), len(boxes)) for chunk in chunks]
    shards = json.dumps([names, list(boxes), numbers], check_circular=False).encode()
    # The steps from one offset to the next repeat with the layers, and so compress to almost nothing.
    places = np.array([[0, *(chunk.offset for chunk in chunks)], [0, *(chunk.length for chunk in chunks)]], np.int64)
    packed = zlib.compress(np.diff(places).tobytes(), 1)
    return WrittenFile(rank, name, footer, xxhash.xxh3_128_hexdigest(shards), zlib.compress(shards, 1), packed)


def unpack_shards(packed: bytes) -> tuple[list[str], list[Box], list[int]]:
    """Each chunk's FQN, the distinct boxes, and which of them is each chunk's."""
    names, boxes, numbers = json.loads(zlib.decompress(packed))
    return names, [(tuple(offsets), tuple(sizes)) for offsets, sizes in boxes], numbers


def unpack_places(packed: bytes) -> np.ndarray:
    """Two rows: each chunk's offset, and its length."""
    return np.frombuffer(zlib.decompress(packed), np.int64).reshape(2, -1).cumsum(axis=1)
