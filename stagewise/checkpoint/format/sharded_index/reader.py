"""Reading the index. The keys and the list of files are read at once, a page or a footer when it is first needed."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from stagewise.checkpoint.format.index import (
    DTYPES,
    Box,
    Chunk,
    Contents,
    Entry,
    Role,
    check_file_names,
    require_whole_numbers,
)
from stagewise.checkpoint.format.index_parts import IndexRoot, Part, index_file_name
from stagewise.checkpoint.format.manifest import must_make_sense
from stagewise.checkpoint.storage.files import read_range
from stagewise.checkpoint.storage.store import Store
from stagewise.errors import CorruptCheckpointError, OutageError, StorageError
from stagewise.names import printable

logger = logging.getLogger("stagewise")

_READ_WHOLE_BYTES = 1 << 20
"""A smaller index file takes one read."""

_ListPlace = tuple[int, int]
"""A page, and a list on it."""

_Footer = dict[tuple[str, Box], Chunk]


class IndexReader:
    """Fills ``contents`` with entries whose chunks are looked up on use. It keeps no file open.

    ``require_present`` is called when a part cannot be read after opening, and raises if the checkpoint is gone.
    """

    def __init__(self, store: Store, contents: Contents, root: IndexRoot, require_present: Callable[[], None]) -> None:
        self._store = store
        self._name = index_file_name(contents.save_id)
        self._require_present = require_present
        self._pages: dict[int, list[Any]] = {}
        self._box_lists: dict[_ListPlace, tuple[Box, ...]] = {}
        self._file_lists: dict[_ListPlace, tuple[str, ...]] = {}
        self._footers: dict[str, _Footer] = {}
        self._whole = b""
        with self._making_sense(self._name):
            require_whole_numbers((*root.keys[:2], *root.files[:2]))
            if root.files.end <= _READ_WHOLE_BYTES:
                self._whole = self._read(self._name, 0, root.files.end)
            self._read_files(contents, self._parse(self._name, root.files))
            self._read_keys(contents, self._parse(self._name, root.keys))

    def boxes(self, place: _ListPlace, count: int) -> tuple[Box, ...]:
        if place not in self._box_lists:
            with self._reading(self._name):
                boxes = tuple((tuple(offsets), tuple(sizes)) for offsets, sizes in self._list(place))
                require_whole_numbers([number for offsets, sizes in boxes for number in (*offsets, *sizes)])
                self._box_lists[place] = boxes
        return self._counted(self._box_lists[place], count)

    def files(self, place: _ListPlace, count: int) -> tuple[str, ...]:
        if place not in self._file_lists:
            with self._reading(self._name):
                require_whole_numbers(self._list(place))
                self._file_lists[place] = tuple(self._file_names[number] for number in self._list(place))
        return self._counted(self._file_lists[place], count)

    def chunk(self, file: str, name: str, box: Box) -> Chunk:
        if file not in self._footers:
            self._footers[file] = self._read_footer_or_mirror(file)
        if (chunk := self._footers[file].get((name, box))) is None:
            raise CorruptCheckpointError(printable(f"{self._store}/{file} does not list its shard of {name}."))
        return chunk

    def listing(self, file: str) -> tuple[list[str], list[Chunk], Part]:
        """The names and chunks in a data file, in order, and where its footer lies."""
        footer = self._read_footer_or_mirror(file)
        return [name for name, _ in footer], list(footer.values()), self._footer_parts[file]

    def check_pages(self) -> None:
        """Read the rest of the index file."""
        with self._reading(self._name):
            for page in range(len(self._page_parts)):
                self._page(page)

    def check_footer(self, file: str, copy: str) -> None:
        """Read the footer of ``file`` from ``copy``: the file itself, or its mirror."""
        self._footers[file] = self._read_footer(file, copy)

    def _read_files(self, contents: Contents, rows: list[Any]) -> None:
        self._file_names: list[str] = [name for name, _, _ in rows]
        self._footer_parts = {name: Part(*footer) for name, footer, _ in rows}
        require_whole_numbers([number for part in self._footer_parts.values() for number in part[:2]])
        contents.lengths = {name: part.end for name, part in self._footer_parts.items()}
        contents.mirrors = self._mirrors = {name: mirror for name, _, mirror in rows if mirror}
        check_file_names(contents, f"{self._store}/{self._name}")

    def _read_keys(self, contents: Contents, table: dict[str, Any]) -> None:
        self._page_parts = [Part(*part) for part in table["pages"]]
        require_whole_numbers([number for part in self._page_parts for number in part[:2]])
        self.stored_as: dict[str, str] = dict(table["stored_as"])
        roles = {role.value: role for role in Role}
        all_numbers: list[int] = []
        for name, (role, dtype, shape, path, *numbers) in table["keys"].items():
            all_numbers += shape + numbers
            count, box_page, box_list, file_page, file_list = numbers
            if dtype is None and count != 1:
                raise ValueError("a value must have one chunk")
            stored_as = self.stored_as.get(name, name)
            chunks = LazyChunks(self, stored_as, count, (box_page, box_list), (file_page, file_list))
            contents.entries[name] = Entry(roles[role], dtype and DTYPES[dtype], tuple(shape), chunks, tuple(path))
        require_whole_numbers(all_numbers)

    def _list(self, place: _ListPlace) -> list[Any]:
        return self._page(place[0])[place[1]]

    def _page(self, number: int) -> list[Any]:
        if number not in self._pages:
            self._pages[number] = self._parse(self._name, self._page_parts[number])
        return self._pages[number]

    def _counted(self, items: tuple[Any, ...], count: int) -> tuple[Any, ...]:
        if len(items) != count:
            raise CorruptCheckpointError(f"{self._store}/{self._name} lists {len(items)} shards for a key of {count}.")
        return items

    def _read_footer_or_mirror(self, file: str) -> _Footer:
        try:
            return self._read_footer(file, file)
        except CorruptCheckpointError as damage:
            if file not in self._mirrors:
                raise
            footer = self._read_footer(file, self._mirrors[file])
            logger.warning("%s It was read from the file's mirror, which is intact.", damage)
            return footer

    def _read_footer(self, file: str, copy: str) -> _Footer:
        footer: _Footer = {}
        numbers: list[int] = []
        with self._reading(copy):
            rows = self._parse(copy, self._footer_parts[file])
            for name, offsets, sizes, offset, length, checksum, payload, blocks in rows:
                numbers += offset, length, payload or 0
                box = tuple(offsets), tuple(sizes)
                chunk = Chunk(*box, file, offset, length, str(checksum), payload, str(blocks))
                footer[self.stored_as.get(name, name), box] = chunk
            require_whole_numbers(numbers)
        return footer

    def _parse(self, file: str, part: Part) -> Any:
        at_hand = self._whole and file == self._name
        raw = self._whole[part.offset : part.end] if at_hand else self._read(file, part.offset, part.length)
        if xxhash.xxh3_64_hexdigest(raw) != part.checksum:
            what = "a part of it fails its checksum" if file == self._name else "its footer fails its checksum"
            raise CorruptCheckpointError(f"{self._store}/{printable(file)} was changed: {what}.")
        return json.loads(raw)

    def _read(self, file: str, offset: int, length: int) -> bytes:
        size = self._store.size(file)
        if size is None:
            raise CorruptCheckpointError(f"{self._store}/{printable(file)} is missing.")
        if size < offset + length or len(raw := read_range(self._store, file, offset, length)) < length:
            raise CorruptCheckpointError(f"{self._store}/{printable(file)} is cut short: it ends at byte {size}.")
        return raw

    def _making_sense(self, file: str) -> contextlib.AbstractContextManager[None]:
        return must_make_sense(f"{self._store}/{printable(file)} has no valid index")

    @contextlib.contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        try:
            with self._making_sense(file):
                yield
        except (CorruptCheckpointError, StorageError) as error:
            if not isinstance(error, OutageError):
                self._require_present()
            raise


class LazyChunks(Sequence[Chunk]):
    """The chunks of one name, where looking at one may read its file's footer and find that damaged."""

    __slots__ = ("_boxes", "_count", "_files", "_name", "_reader")

    def __init__(self, reader: IndexReader, name: str, count: int, boxes: _ListPlace, files: _ListPlace) -> None:
        self._reader, self._name, self._count, self._boxes, self._files = reader, name, count, boxes, files

    def __len__(self) -> int:
        return self._count

    @property
    def boxes(self) -> Sequence[Box]:
        return self._reader.boxes(self._boxes, self._count)

    @property
    def files(self) -> Sequence[str]:
        return self._reader.files(self._files, self._count)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return tuple(self[each] for each in range(len(self))[position])
        return self._reader.chunk(self.files[position], self._name, self.boxes[position])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or len(self) != len(other):
            return False
        return self is other or all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash(self[0]) if self else 0
