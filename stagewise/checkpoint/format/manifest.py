"""``stagewise.json``: the versioned, self-checking commit record. In format 1 it is also the whole index."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from stagewise.checkpoint.format.index import (
    DTYPES,
    Chunk,
    Contents,
    Entry,
    Role,
    check_file_names,
    require_whole_numbers,
)
from stagewise.checkpoint.format.index_parts import IndexRoot, Part
from stagewise.errors import CorruptCheckpointError, UnsupportedCheckpointError
from stagewise.pipeline.layout import Layout

FORMAT_VERSION = 2
MAX_BYTES = 1 << 30

_HEAD = re.compile(rb'\{"format_version":(\d{1,9}),"checksum":"([0-9a-f]{16})",')
_SAVE_ID = re.compile(rb'"save_id":"([0-9a-f]{16})"')
_ANY_VERSION = re.compile(rb'"format_version"\s*:\s*(\d{1,9})')


class Manifest(NamedTuple):
    """A manifest that was read."""

    contents: Contents
    """With no entries yet, if there is a ``root``."""
    model_keys: list[str]
    metadata_checksum: str
    root: IndexRoot | None
    """``None`` in format 1."""


def encode(contents: Contents, index: IndexRoot, metadata: bytes) -> bytes:
    """The manifest of ``contents``, which vouches for the index and for the bytes of DCP's ``.metadata``."""
    body = {
        "save_id": contents.save_id,
        "metadata_checksum": xxhash.xxh3_64_hexdigest(metadata),
        "index": index._asdict(),
        **summary(contents),
        # JSON has no spelling for NaN or infinity.
        "metrics": {name: value if math.isfinite(value) else str(value) for name, value in contents.metrics.items()},
        "provenance": dict(contents.provenance),
        "model_keys": contents.names(Role.MODEL),
    }
    rest = json.dumps(body, separators=(",", ":"), check_circular=False).encode()[1:] + b"\n"
    return f'{{"format_version":{FORMAT_VERSION},"checksum":"{_checksum(FORMAT_VERSION, rest)}",'.encode() + rest


def summary(contents: Contents) -> dict[str, Any]:
    """The facts that stand both in the manifest and in DCP's metadata."""
    return {
        "layout": contents.layout.to_json() if contents.layout else None,
        "degrees": dict(contents.degrees),
        "world_size": contents.world_size,
        "ties": contents.ties,
        "details": dict(contents.details),
    }


def save_id_of(raw: bytes) -> str | None:
    """The id of the save that wrote a manifest, if that is intact and of a known version. Nothing is parsed."""
    found = _SAVE_ID.search(raw, 0, 200)
    return found[1].decode() if found and _intact_version(raw) else None


def decode(raw: bytes, where: str) -> Manifest:
    version = _intact_version(raw)
    if version is None:
        raise _refusal(raw, where)
    with must_make_sense(f"{where} is not a valid manifest"):
        body = json.loads(raw)
        contents = Contents(
            entries={},
            layout=Layout.from_json(body["layout"]) if body["layout"] else None,
            degrees=dict(body["degrees"]),
            ties=tuple(tuple(tie) for tie in body["ties"]),
            details=dict(body["details"]),
            world_size=int(body["world_size"]),
            save_id=body["save_id"],
            format_version=version,
            metrics={name: float(value) for name, value in body.get("metrics", {}).items()},
            provenance=dict(body.get("provenance", {})),
        )
        index = None
        if version == 1:
            contents.entries = {name: _entry_from_json(entry) for name, entry in body["entries"].items()}
            contents.mirrors = dict(body.get("mirrors", {}))
            check_file_names(contents, where)
        elif re.fullmatch("[0-9a-f]{16}", contents.save_id):  # It names the index file.
            index = IndexRoot(Part(*body["index"]["keys"]), Part(*body["index"]["files"]))
        else:
            raise ValueError("save_id is not 16 hex digits")
        return Manifest(contents, list(map(str, body["model_keys"])), body["metadata_checksum"], index)


@contextlib.contextmanager
def must_make_sense(complaint: str) -> Iterator[None]:
    """JSON whose checksum holds can still have any shape."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CorruptCheckpointError(f"{complaint} ({type(error).__name__}: {error}).") from None


def _checksum(version: int, rest: bytes | memoryview) -> str:
    """Of the manifest without its checksum field. Version 1 left out its version field too."""
    digest = xxhash.xxh3_64(b"" if version == 1 else b'{"format_version":%d,' % version)
    digest.update(rest)
    return digest.hexdigest()


def _holds_as(raw: bytes, version: int) -> bool:
    head = _HEAD.match(raw)
    return head is not None and _checksum(version, memoryview(raw)[head.end() :]) == head[2].decode()


def _intact_version(raw: bytes) -> int | None:
    head = _HEAD.match(raw)
    version = int(head[1]) if head else 0
    return version if 1 <= version <= FORMAT_VERSION and _holds_as(raw, version) else None


def _refusal(raw: bytes, where: str) -> Exception:
    stated = _ANY_VERSION.search(raw)
    version = int(stated[1]) if stated else 0
    # If the checksum holds for a version that we know, and one bit turns that into the stated digit, it is damage.
    near = [known for known in range(1, FORMAT_VERSION + 1) if version < 10 and (version ^ known).bit_count() == 1]
    if version > FORMAT_VERSION and not any(_holds_as(raw, known) for known in near):
        return UnsupportedCheckpointError(
            f"{where} has format version {version}, and this Stagewise reads up to version {FORMAT_VERSION}. "
            "Upgrade Stagewise to open it."
        )
    return CorruptCheckpointError(f"{where} was changed or cut short: it fails its own checksum.")


def _entry_from_json(found: dict[str, Any]) -> Entry:
    chunks = [
        Chunk(
            tuple(c.get("offsets", ())),
            tuple(c.get("sizes", ())),
            c["file"],
            c["offset"],
            c["length"],
            c["checksum"],
            c.get("payload"),
            c.get("blocks", ""),
        )
        for c in found["chunks"]
    ]
    dtype = DTYPES[found["dtype"]] if "dtype" in found else None
    shape = tuple(found.get("shape", ()))
    if dtype is None and len(chunks) != 1:
        raise ValueError("a value must have one chunk")
    for numbers in (shape, *((*c.offsets, *c.sizes, c.offset, c.length, c.payload or 0) for c in chunks)):
        require_whole_numbers(numbers)
    return Entry(Role(found["role"]), dtype, shape, tuple(chunks), tuple(found.get("path", ())))
