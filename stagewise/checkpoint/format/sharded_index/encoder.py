"""The coordinator's side of the index: the index file and ``.metadata``, from what the ranks report."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stagewise.checkpoint.format.index import DTYPE_NAMES, Contents
from stagewise.checkpoint.format.index_parts import IndexRoot, Part, encode_part
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.format.sharded_index.metadata_encoder import MetadataEncoder
from stagewise.checkpoint.format.sharded_index.shard_table import ShardTable

PAGE_ITEMS = 4096
"""Lists are put on a page until it has this many boxes and file numbers."""


class EncodedIndex(NamedTuple):
    """What a commit writes before the manifest."""

    index_file: bytes
    root: IndexRoot
    metadata: bytes
    torn_names: list[str]
    """The keys whose chunks leave a gap or overlap."""


class _Planned:
    """All that stays the same while every file holds the same shards."""

    def __init__(self, contents: Contents, stored_as: Mapping[str, str], listings: Sequence[bytes]) -> None:
        table = ShardTable(contents.entries, stored_as, listings)
        self.source = list(contents.entries.items()), stored_as, listings
        self.torn_names = table.torn_names()
        self.pages_and_keys, self.keys = _encode_keys(table)
        self.metadata = MetadataEncoder(table, contents)


class IndexEncoder:
    """Serves a series of saves, and computes again only what differs from the last."""

    def __init__(self) -> None:
        self._listings: dict[int, dict[str, bytes]] = {}
        self._planned: _Planned | None = None

    def known_shards(self, rank: int) -> tuple[str, ...]:
        """The digests of the ``WrittenFile.shards`` that this rank need not send again."""
        return tuple(self._listings.get(rank, ()))

    def encode(self, contents: Contents, stored_as: Mapping[str, str], files: Sequence[WrittenFile]) -> EncodedIndex:
        """``stored_as`` has, for each second name of another key's bytes, that key. Chunks come from ``files``."""
        known, self._listings, listings = self._listings, {}, []
        for file in files:
            listings.append(file.shards or known[file.rank][file.shards_digest])
            self._listings.setdefault(file.rank, {})[file.shards_digest] = listings[-1]
        if self._planned is None or self._planned.source != (list(contents.entries.items()), stored_as, listings):
            self._planned = None  # Or both would be in memory at once.
            self._planned = _Planned(contents, stored_as, listings)
        planned = self._planned
        rows = [(file.name, file.footer, file.mirror or None) for file in files]
        file_table, place = encode_part(rows, len(planned.pages_and_keys))
        metadata = planned.metadata.encode(contents, files)
        root = IndexRoot(planned.keys, place)
        return EncodedIndex(planned.pages_and_keys + file_table, root, metadata, planned.torn_names)


class _Pages:
    """Lists in the order of their first use, so those of one stage lie together."""

    def __init__(self) -> None:
        self.pages: list[list[list[Any]]] = []
        self._room = 0

    def add(self, items: list[Any]) -> tuple[int, int]:
        if len(items) >= self._room:
            self.pages.append([])
            self._room = PAGE_ITEMS
        self.pages[-1].append(items)
        self._room -= len(items)
        return len(self.pages) - 1, len(self.pages[-1]) - 1


def _encode_keys(table: ShardTable) -> tuple[bytes, Part]:
    """The pages, followed by the key table, and where that lies."""
    pages, rows = _Pages(), {}
    box_lists: dict[int, tuple[int, int]] = {}
    file_lists: dict[int, tuple[int, int]] = {}
    for name, entry in table.entries.items():
        boxes, files = table.shardings[name]
        if boxes not in box_lists:
            box_lists[boxes] = pages.add([table.boxes[number] for number in table.box_lists[boxes]])
        if files not in file_lists:
            file_lists[files] = pages.add(table.file_lists[files])
        form = entry.role, DTYPE_NAMES[entry.dtype] if entry.dtype else None, entry.shape, entry.path
        rows[name] = (*form, len(table.box_lists[boxes]), *box_lists[boxes], *file_lists[files])
    pieces, parts, offset = [], [], 0
    for page in pages.pages:
        raw, part = encode_part(page, offset)
        pieces.append(raw)
        parts.append(part)
        offset = part.end
    raw, part = encode_part({"pages": parts, "stored_as": dict(table.stored_as), "keys": rows}, offset)
    return b"".join([*pieces, raw]), part
