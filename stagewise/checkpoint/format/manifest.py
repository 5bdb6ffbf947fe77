"""``stagewise.json``: the versioned, self-checking list of what a checkpoint holds."""

import json
import math
import re
from typing import Any

import xxhash

from stagewise.checkpoint.format.index import DTYPES, Chunk, Contents, Entry, Role, check_file_names
from stagewise.errors import CorruptCheckpointError, UnsupportedCheckpointError
from stagewise.pipeline.layout import Layout

FORMAT_VERSION = 1
MAX_BYTES = 1 << 30

_HEAD = re.compile(rb'\{"format_version":(\d{1,9}),"checksum":"([0-9a-f]{16})",')
_SAVE_ID = re.compile(rb'"save_id":"([0-9a-f]{16})"')
_ANY_VERSION = re.compile(rb'"format_version"\s*:\s*(\d{1,9})')
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def encode(contents: Contents, metadata: bytes) -> bytes:
    """The manifest of ``contents``, which also vouches for the bytes of DCP's ``.metadata``."""
    body = {
        "save_id": contents.save_id,
        "metadata_checksum": xxhash.xxh3_64_hexdigest(metadata),
        **summary(contents),
        **({"mirrors": dict(contents.mirrors)} if contents.mirrors else {}),
        # JSON has no spelling for NaN or infinity.
        "metrics": {name: value if math.isfinite(value) else str(value) for name, value in contents.metrics.items()},
        "provenance": dict(contents.provenance),
        "model_keys": contents.names(Role.MODEL),
        "entries": {name: _entry_to_json(entry) for name, entry in contents.entries.items()},
    }
    rest = json.dumps(body, separators=(",", ":"), check_circular=False).encode()[1:] + b"\n"
    return f'{{"format_version":{FORMAT_VERSION},"checksum":"{xxhash.xxh3_64_hexdigest(rest)}",'.encode() + rest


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
    return found[1].decode() if found and _intact_version(raw) == FORMAT_VERSION else None


def decode(raw: bytes, where: str) -> tuple[Contents, str]:
    """The contents that a manifest lists, and the checksum that ``.metadata`` must have."""
    version = _intact_version(raw)
    if version != FORMAT_VERSION:
        raise _refusal(raw, version, where)
    try:
        body = json.loads(raw)
        contents = Contents(
            entries={name: _entry_from_json(entry) for name, entry in body["entries"].items()},
            layout=Layout.from_json(body["layout"]) if body["layout"] else None,
            degrees=dict(body["degrees"]),
            ties=tuple(tuple(tie) for tie in body["ties"]),
            details=dict(body["details"]),
            world_size=int(body["world_size"]),
            save_id=body["save_id"],
            format_version=version,
            mirrors=dict(body.get("mirrors", {})),
            metrics={name: float(value) for name, value in body.get("metrics", {}).items()},
            provenance=dict(body.get("provenance", {})),
        )
        check_file_names(contents, where)
        if absent := [name for name in body["model_keys"] if name not in contents.entries]:
            raise KeyError(absent[0])
        return contents, body["metadata_checksum"]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CorruptCheckpointError(f"{where} is not a valid manifest ({type(error).__name__}: {error}).") from None


def _intact_version(raw: bytes) -> int | None:
    head = _HEAD.match(raw)
    intact = head and xxhash.xxh3_64_hexdigest(memoryview(raw)[head.end() :]) == head[2].decode()
    return int(head[1]) if head and intact else None


def _refusal(raw: bytes, intact_version: int | None, where: str) -> Exception:
    stated = _ANY_VERSION.search(raw)
    version = int(stated[1]) if stated else 0
    # Later versions hash their own number too. One whose checksum holds without it is a version 1
    # manifest with a changed digit, and where a single bit explains the change, that is damage.
    flipped = intact_version is not None and version < 10 and (version ^ FORMAT_VERSION).bit_count() == 1
    if version > FORMAT_VERSION and not flipped:
        return UnsupportedCheckpointError(
            f"{where} has format version {version}, and this Stagewise reads up to version {FORMAT_VERSION}. "
            "Upgrade Stagewise to open it."
        )
    return CorruptCheckpointError(f"{where} was changed or cut short: it fails its own checksum.")


def _entry_to_json(entry: Entry) -> dict[str, Any]:
    found: dict[str, Any] = {"role": entry.role}
    if entry.path:
        found["path"] = entry.path
    if entry.dtype is None:
        chunks = [
            {"file": c.file, "offset": c.offset, "length": c.length, "checksum": c.checksum} for c in entry.chunks
        ]
        return found | {"chunks": chunks}
    return found | {
        "dtype": _DTYPE_NAMES[entry.dtype],
        "shape": entry.shape,
        "chunks": [c._asdict() for c in entry.chunks],
    }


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
        if type(sum(numbers)) is not int or (numbers and min(numbers) < 0):
            raise ValueError("a size or an offset is not a whole number from 0 up")
    return Entry(Role(found["role"]), dtype, shape, tuple(chunks), tuple(found.get("path", ())))
