"""Atomicity: whenever a save or a deletion stops, the folder holds one whole checkpoint or none.

A save leaves a marker with its id, writes data files and an index that carry that id in their names, replaces
``.metadata`` (keeping a copy of the old one), and commits by writing the manifest. So whoever finds a marker can tell
what belongs to the unfinished save, and undo it. No folder is renamed.
"""

import contextlib
import re
import uuid
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from stagewise.checkpoint.format import dcp_metadata, manifest, other_writers
from stagewise.checkpoint.format.folder_names import ASIDE_MARKER, clear_for_a_save
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.format.index_parts import IndexRoot, Part, index_file_name
from stagewise.checkpoint.format.sharded_index.encoder import EncodedIndex
from stagewise.checkpoint.format.sharded_index.reader import IndexReader
from stagewise.checkpoint.storage.files import read_range
from stagewise.checkpoint.storage.store import TEMPORARY_PREFIX, Store
from stagewise.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LostRankError,
    OutageError,
    StorageError,
    UnsupportedCheckpointError,
)
from stagewise.names import format_bytes, printable

MANIFEST = "stagewise.json"
METADATA = ".metadata"
MARKER = ".saving"
OLD_METADATA = ".metadata.old"

_DATA_FILE = re.compile(r"__\d+_\d+(\.[0-9a-f]+)?\.distcp")
_INDEX_FILE = re.compile(r"__index\.[0-9a-f]{16}\.jsonl")
_HEAD_BYTES = 1 << 16
_READ_BYTES = 16 << 20


class Committed(NamedTuple):
    """A checkpoint that was opened. The last two are for format 2, of which opening reads only a part."""

    contents: Contents
    reader: IndexReader | None = None
    metadata_checksum: str = ""


def check_limits(store: Store, contents: Contents) -> None:
    """Before any data is written: refuse what no reader would open. Nothing that grows with the shards is limited."""
    farthest = Part(1 << 63, 1 << 63, "0" * 16)
    _check_size(store, MANIFEST, len(manifest.encode(contents, IndexRoot(farthest, farthest), b"")) + len("0" * 16))


def begin(store: Store) -> str:
    """Open a folder for a new save, and return the save's id."""
    store.make()
    clear_for_a_save(store)
    tidy(store)
    save_id = uuid.uuid4().hex[:16]
    try:
        store.put(MARKER, save_id.encode())
    except StorageError as error:
        abandon(store, save_id, error)
        raise
    return save_id


def commit(store: Store, contents: Contents, index: EncodedIndex) -> None:
    """Make ``contents``, whose data files are durable by now, the folder's checkpoint."""
    raw_manifest = manifest.encode(contents, index.root, index.metadata)
    _check_size(store, MANIFEST, len(raw_manifest))
    index_file = index_file_name(contents.save_id)

    def write_index() -> None:
        with store.create(index_file, len(index.index_file)) as sink:  # It counts only once named.
            sink.write(index.index_file)

    _require_own_marker(store, contents)  # Also before the index, which nobody would clear away.
    store.attempt("write", index_file, write_index)
    _require_own_marker(store, contents)
    if (old := store.read(METADATA)) is not None:
        store.put(OLD_METADATA, old)
    store.put(METADATA, index.metadata)
    store.put(MANIFEST, raw_manifest)


def _require_own_marker(store: Store, contents: Contents) -> None:
    if store.read(MARKER) != contents.save_id.encode():
        raise StorageError(
            f"another process saved to {store}, or deleted it, while this save was writing. "
            "This save was not committed. Give each job a folder of its own."
        )


def tidy(store: Store) -> None:
    """Finish what a marker stands for: drop the replaced files if its save was committed, else undo the save."""
    names = store.names()
    doomed = [name for name in names if name.startswith(TEMPORARY_PREFIX)]
    save_id = _marked_id(store, names)
    undo = save_id and save_id.encode() not in (_read_index(store, MANIFEST) or b"")
    if save_id:
        if undo and _metadata_is_of(store, save_id):
            doomed.append(METADATA)
        own = [name for name in names if _DATA_FILE.fullmatch(name) or _INDEX_FILE.fullmatch(name)]
        doomed += [name for name in own if (save_id in name) == bool(undo)]
    if undo:
        store.abort_uploads()
    for name in doomed:
        store.delete(name)
    # Only now: on a full disk, it takes the space that the deletions have freed.
    if undo and store.size(METADATA) is None and (old := store.read(OLD_METADATA)) is not None:
        store.put(METADATA, old)
    if OLD_METADATA in names:
        store.delete(OLD_METADATA)
    if MARKER in names:
        if doomed:
            store.sync()  # After a power cut, no file may outlast the marker that explains it.
        store.delete(MARKER)


def discard(store: Store) -> None:
    """Clear away an unfinished save, and its folder if nothing else is in it."""
    names = store.names()
    if not names or any(name == MARKER or name.startswith(TEMPORARY_PREFIX) for name in names):
        tidy(store)
        store.remove_if_empty()


def abandon(store: Store, save_id: str, error: BaseException) -> None:
    """Undo a save that failed with ``error``, if that can be done now. Else its marker stays for the next launch."""
    if isinstance(error, LostRankError | OutageError):
        return  # A write may still be under way, and a file that came after the undoing would pass for damage.
    with contextlib.suppress(StorageError):
        if store.read(MARKER) in (None, save_id.encode()):
            discard(store)


def own_save_id(store: Store) -> str | None:
    """The id of the folder's checkpoint, if Stagewise committed it and its manifest is intact."""
    try:
        return manifest.save_id_of(_read_index(store, MANIFEST) or b"")
    except UnsupportedCheckpointError:
        return None


def retire(store: Store, save_id: str) -> None:
    """Delete a checkpoint by first turning it into an unfinished save. Files of others stay."""
    tidy(store)
    store.put(MARKER, save_id.encode())
    store.delete(MANIFEST)
    store.sync()
    store.delete(METADATA)
    discard(store)


def holds_checkpoint(store: Store) -> bool:
    """Whether the folder has a checkpoint, sound or damaged, and not just an unfinished save."""
    return _holds_checkpoint(store, store.names())


def counts_as_step(store: Store) -> bool:
    """Whether it holds a checkpoint that was not set aside."""
    names = store.names()
    return ASIDE_MARKER not in names and _holds_checkpoint(store, names)


def _holds_checkpoint(store: Store, names: list[str]) -> bool:
    if MANIFEST in names or OLD_METADATA in names:
        return True
    if save_id := _marked_id(store, names):
        return METADATA in names and not _metadata_is_of(store, save_id)
    patterns = _DATA_FILE, other_writers.RANK_METADATA, other_writers.HF_SHARD
    return METADATA in names or any(pattern.fullmatch(name) for pattern in patterns for name in names)


def is_unfinished(store: Store) -> bool:
    """Whether the folder has nothing, or only what a save or a deletion leaves when it is cut short."""
    names = store.names()
    if MARKER in names:
        return not holds_checkpoint(store)
    return all(name.startswith(TEMPORARY_PREFIX) for name in names)


def read_committed(store: Store, require_present: Callable[[], None]) -> Committed:
    """Open the folder's checkpoint, whoever wrote it. ``require_present`` is as for ``IndexReader``."""
    raw_manifest = _read_index(store, MANIFEST)
    if raw_manifest is None:
        return Committed(_read_foreign(store))
    contents, model_keys, metadata_checksum, root = manifest.decode(raw_manifest, f"{store}/{MANIFEST}")
    if root is None:
        check_metadata(store, metadata_checksum)
    index = IndexReader(store, contents, root, require_present) if root else None
    if absent := [name for name in model_keys if name not in contents.entries]:
        raise CorruptCheckpointError(f"{store}/{MANIFEST} lists {printable(absent[0])}, which has no entry.")
    return Committed(contents, index, metadata_checksum)


def check_metadata(store: Store, checksum: str) -> None:
    """Require the ``.metadata`` that the manifest vouches for. During a new save, it is the old copy."""
    if any(_checksum_of(store, name) == checksum for name in (METADATA, OLD_METADATA)):
        return
    problem = "is missing" if store.size(METADATA) is None else "was changed or cut short: it fails its checksum"
    raise CorruptCheckpointError(f"{store}/{METADATA} {problem}.")


def _read_foreign(store: Store) -> Contents:
    if not holds_checkpoint(store):
        names = store.names()
        if MARKER in names:
            raise CheckpointNotFoundError(f"{store} holds a save that never finished. Use an earlier checkpoint.")
        problem = f"is not a checkpoint: it has no {METADATA}" if names else "is missing, empty or not a folder"
        raise CheckpointNotFoundError(f"{store} {problem}. Give the folder of one step, such as checkpoint/step-100.")
    if _is_oversized(store, METADATA) and dcp_metadata.TAG.encode() in read_range(store, METADATA, 0, _HEAD_BYTES):
        raise _lost_manifest(store)
    raw = _read_index(store, OLD_METADATA) or _read_index(store, METADATA)
    if raw is None:
        names = store.names()
        if any(map(other_writers.RANK_METADATA.fullmatch, names)):
            return other_writers.read_rank_metadata(store, names, lambda name: _read_index(store, name))
        if any(map(other_writers.HF_SHARD.fullmatch, names)):
            return other_writers.read_hf_shards(store, names)
        raise CorruptCheckpointError(f"{store}/{METADATA} is missing: it was deleted, or the save never finished.")
    if dcp_metadata.TAG.encode() in raw:
        raise _lost_manifest(store)
    return other_writers.read_metadata(store, METADATA, raw)


def _lost_manifest(store: Store) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{store}/{MANIFEST} is missing, so the checkpoint cannot be verified.")


def _metadata_is_of(store: Store, save_id: str) -> bool:
    """Format 2 has the id at the start of ``.metadata``, which may have any size. Format 1 has it at the end."""
    raw = read_range(store, METADATA, 0, _HEAD_BYTES) if _is_oversized(store, METADATA) else store.read(METADATA)
    return save_id.encode() in (raw or b"")


def _is_oversized(store: Store, name: str) -> bool:
    return (store.size(name) or 0) > manifest.MAX_BYTES


def _checksum_of(store: Store, name: str) -> str | None:
    size = store.size(name)
    if size is None or size <= _READ_BYTES:
        return None if (raw := store.read(name)) is None else xxhash.xxh3_64_hexdigest(raw)
    digest = xxhash.xxh3_64()
    for offset in range(0, size, _READ_BYTES):
        digest.update(read_range(store, name, offset, min(_READ_BYTES, size - offset)))
    return digest.hexdigest()


def _marked_id(store: Store, names: list[str]) -> str | None:
    raw = _read_index(store, MARKER) if MARKER in names else None
    return raw.decode() if raw and re.fullmatch(rb"[0-9a-f]{16}", raw) else None


def _read_index(store: Store, name: str) -> bytes | None:
    size = store.size(name)
    if size is None:
        return None
    _check_size(store, name, size)
    return store.read(name)


def _check_size(store: Store, name: str, size: int) -> None:
    if size > manifest.MAX_BYTES:
        raise UnsupportedCheckpointError(
            f"{store}/{name} has {format_bytes(size)}, and the limit is {format_bytes(manifest.MAX_BYTES)}. "
            "If it is genuine, split the state over several checkpoints."
        )
