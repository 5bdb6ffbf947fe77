"""The index of a DCP folder that has no manifest, in each of the forms that DCP's own writers leave."""

import json
import math
import re
from collections.abc import Callable, Iterable

from stagewise.checkpoint.format import dcp_metadata
from stagewise.checkpoint.format.chunk_reader import ChunkReader
from stagewise.checkpoint.format.index import PER_RANK_KEY, Box, Chunk, Contents, Entry, Role
from stagewise.checkpoint.format.key_patterns import guess_role
from stagewise.checkpoint.format.safetensors_header import StoredTensor, read_header
from stagewise.checkpoint.storage import Store
from stagewise.errors import CorruptCheckpointError
from stagewise.names import fold_numbers, natural_key, printable

RANK_METADATA = re.compile(r"__([0-9]{1,6})\.metadata")
"""``dcp.save(..., use_collectives=False)`` writes one for each rank, and no ``.metadata``."""

HF_SHARD = re.compile(r"shard-[0-9]+-model-[0-9]+-of-[0-9]+\.safetensors")
"""``HuggingFaceStorageWriter(save_distributed=True)`` writes each rank's shards to these, and no index."""

CONFLICTS = "differs_between_ranks"
"""In ``details``: the model keys under which ranks wrote different values. Each rank's is under ``per_rank``."""

_DATA_FILE = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp")


def read_metadata(store: Store, name: str, raw: bytes) -> Contents:
    """One metadata file. With ``SerializationFormat.SAFETENSORS`` it says where a header is, not the tensor."""
    contents = dcp_metadata.decode(raw, f"{store}/{name}")
    tensors = {name: entry for name, entry in contents.entries.items() if entry.dtype}
    # An archive is longer than its tensor. Nothing else in the metadata tells the two formats apart.
    if not all(chunk.length == _payload_bytes(entry, chunk) for entry in tensors.values() for chunk in entry.chunks):
        return contents
    headers: dict[tuple[str, int], dict[str, StoredTensor]] = {}
    for key, entry in tensors.items():
        chunks = []
        for chunk in entry.chunks:
            if (chunk.file, chunk.offset) not in headers:
                headers[chunk.file, chunk.offset] = read_header(store, chunk.file, chunk.offset)[0]
            stored = headers[chunk.file, chunk.offset].pop(key, None)  # A header has room for one shard of a key.
            if stored is None or (stored.dtype, stored.shape) != (entry.dtype, chunk.sizes):
                raise CorruptCheckpointError(printable(f"{store}/{chunk.file} lacks the {key} that {name} describes."))
            chunks.append(chunk._replace(offset=stored.start, payload=0))
        contents.entries[key] = entry._replace(chunks=tuple(chunks))
    return contents


def read_rank_metadata(store: Store, names: Iterable[str], read_file: Callable[[str], bytes | None]) -> Contents:
    """Join what the ranks wrote on their own. Their copies of a key were never compared, so that is done now."""
    files = {int(found[1]): found[0] for found in map(RANK_METADATA.fullmatch, names) if found}
    writers = {int(found[1]) for found in map(_DATA_FILE.fullmatch, names) if found}
    if absent := set(range(max(files.keys() | writers) + 1)) - files.keys():
        raise CorruptCheckpointError(
            f"{store} has no metadata of rank {fold_numbers(absent)}: the save never finished."
        )
    copies: dict[str, dict[int, Entry]] = {}
    for rank, file in sorted(files.items()):
        for key, entry in read_metadata(store, file, read_file(file) or b"").entries.items():
            copies.setdefault(key, {})[rank] = entry
    entries, conflicts = {}, []
    with ChunkReader(store) as reader:
        for key, by_rank in copies.items():
            if joined := _join(reader, key, list(by_rank.values())):
                entries[key] = joined
                continue
            if next(iter(by_rank.values())).role is Role.MODEL:
                conflicts.append(key)
            for rank, entry in by_rank.items():
                path = PER_RANK_KEY, str(rank), *(entry.path or (key,))
                entries[f"{PER_RANK_KEY}.{rank}.{key}"] = entry._replace(role=Role.PER_RANK, path=path)
    return Contents(entries, details={CONFLICTS: conflicts} if conflicts else {}, world_size=len(files))


def read_hf_shards(store: Store, names: Iterable[str]) -> Contents:
    """No file has a tensor's whole shape, so it ends where its last shard does."""
    entries: dict[str, Entry] = {}
    for file in sorted(filter(HF_SHARD.fullmatch, names), key=natural_key):
        tensors, metadata = read_header(store, file)
        try:
            places = json.loads(metadata["DCP_SHARDING_INFO"])
            for key, tensor in tensors.items():
                offsets = tuple(map(int, places[key]["saved_offsets"]))
                ends = [offset + size for offset, size in zip(offsets, tensor.shape, strict=True)]
                entry = entries.get(key) or Entry(guess_role(key, is_tensor=True), tensor.dtype, tuple(ends), ())
                if entry.dtype != tensor.dtype:
                    raise ValueError(f"{key} has another dtype in an earlier file")
                shape = tuple(max(pair) for pair in zip(entry.shape, ends, strict=True))
                chunk = Chunk(offsets, tensor.shape, file, tensor.start, tensor.nbytes, payload=0)
                entries[key] = entry._replace(shape=shape, chunks=(*entry.chunks, chunk))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            reason = printable(f"{type(error).__name__}: {error}")[:200]
            raise CorruptCheckpointError(f"{store}/{file} does not say where its shards belong ({reason}).") from None
    return Contents(entries)


def _join(reader: ChunkReader, key: str, copies: list[Entry]) -> Entry | None:
    """One entry with each shard once, or ``None`` if the ranks disagree."""
    first = copies[0]
    shards: dict[Box, list[Chunk]] = {}
    for entry in copies:
        if (entry.dtype, entry.shape) != (first.dtype, first.shape):
            return None
        for chunk in entry.chunks:
            shards.setdefault((chunk.offsets, chunk.sizes), []).append(chunk)
    for chunks in shards.values():
        if len(chunks) > 1 and len({reader.fingerprint(key, chunk) for chunk in chunks}) > 1:
            return None
    return first._replace(chunks=tuple(chunks[0] for chunks in shards.values()))


def _payload_bytes(entry: Entry, chunk: Chunk) -> int:
    return math.prod(chunk.sizes) * (entry.dtype.itemsize if entry.dtype else 0)
