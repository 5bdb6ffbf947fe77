"""DCP's ``.metadata``, as a pickle of pieces that are kept from one save to the next.

Pickling an object for each chunk takes minutes at thousands of ranks. So the pickle first builds a ``Metadata`` with
what changes at each save, then sets its keys, and last its ``storage_data``, whose opcodes are rows of an array.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.distributed.checkpoint import metadata as dcp

from stagewise._torch import StorageInfo
from stagewise.checkpoint.format import dcp_metadata
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile, unpack_places
from stagewise.checkpoint.format.sharded_index.shard_table import ShardTable

# Places in the unpickler's memo. Pickling a string or a tuple of numbers overwrites the first, and no other.
_FILE, _INDEX_CLASS, _PLACE_CLASS, _NO_OFFSETS, _FIRST_NAME = range(5)


class MetadataEncoder:
    """Encodes ``.metadata`` for any save whose shards are those of ``table``."""

    def __init__(self, table: ShardTable, contents: Contents) -> None:
        self._table = table
        self._is_value = np.array([entry.dtype is None for entry in table.entries.values()], bool)
        self._is_tied = np.zeros(len(table.entries), bool)
        self._is_tied[list(table.second_names)] = True
        self._keys = self._encode_keys(contents)
        self._rows: dict[int, tuple[bytes, bytes]] = {}
        """For each file, its places at the last save, and their opcodes."""

    def encode(self, contents: Contents, files: Sequence[WrittenFile]) -> bytes:
        pieces = [pickle.PROTO + b"\x03", _opcodes(dcp_metadata.header(contents)), self._keys]
        pieces += [pickle.EMPTY_DICT, _opcodes("storage_data"), pickle.EMPTY_DICT]
        for number, file in enumerate(files):
            if number not in self._rows or self._rows[number][0] != file.places:
                self._rows[number] = file.places, self._encode_places(number, file.places)
            pieces += [_remembered(file.name, _FILE), pickle.MARK, self._rows[number][1], pickle.SETITEMS]
        return b"".join([*pieces, pickle.SETITEM, pickle.BUILD, pickle.STOP])

    def _encode_keys(self, contents: Contents) -> bytes:
        """The attributes that describe the keys, and the memo that the rows refer to."""
        table = self._table
        box_lists = [[table.boxes[number] for number in numbers] for numbers in table.box_lists]
        keys = ((name, entry, box_lists[table.shardings[name].boxes]) for name, entry in table.entries.items())
        attributes = {
            "state_dict_metadata": dcp_metadata.describe_boxes(keys),
            "planner_data": {name: contents.path_of(name) for name in table.entries},
        }
        pieces = [_opcodes(attributes), pickle.BUILD]
        memo = [dcp.MetadataIndex, StorageInfo, None, *table.entries, *(offsets for offsets, _ in table.boxes)]
        pieces += [_remembered(value, place) for place, value in enumerate(memo, _INDEX_CLASS)]
        return b"".join(pieces)

    def _encode_places(self, number: int, packed: bytes) -> bytes:
        """``MetadataIndex(name, offsets)`` and ``StorageInfo(file, offset, length)`` for each chunk of a file."""
        table = self._table
        keys, boxes, places = table.keys_in[number], table.boxes_in[number], unpack_places(packed)
        if tied := np.flatnonzero(self._is_tied[keys]).tolist():
            again, aliases = zip(*((at, alias) for at in tied for alias in table.second_names[keys[at]]), strict=True)
            rows = [*range(len(keys)), *again]
            keys, boxes, places = np.append(keys, aliases), boxes[rows], places[:, rows]
        offsets = np.where(self._is_value[keys], _NO_OFFSETS, _FIRST_NAME + len(table.entries) + boxes)
        integer, width = (pickle.BININT, "<i4") if places.max(initial=0) < 1 << 31 else (pickle.LONG1 + b"\x08", "<i8")
        call = pickle.TUPLE2 + pickle.REDUCE
        columns = [
            _fetch(_INDEX_CLASS) + pickle.LONG_BINGET,
            (_FIRST_NAME + keys).astype("<u4"),
            pickle.LONG_BINGET,
            offsets.astype("<u4"),
            call + _fetch(_PLACE_CLASS) + _fetch(_FILE) + integer,
            places[0].astype(width),
            integer,
            places[1].astype(width),
            pickle.TUPLE3 + pickle.REDUCE,
        ]
        return _side_by_side(columns, len(keys))


def _opcodes(value: Any) -> bytes:
    """What leaves ``value`` on the unpickler's stack. Protocol 3 is the last whose pickles can be joined."""
    return pickle.dumps(value, protocol=3)[2:-1]


def _remembered(value: Any, place: int) -> bytes:
    return _opcodes(value) + pickle.LONG_BINPUT + place.to_bytes(4, "little") + pickle.POP


def _fetch(place: int) -> bytes:
    return pickle.BINGET + bytes([place])


def _side_by_side(columns: Sequence[bytes | np.ndarray], count: int) -> bytes:
    """``count`` rows, each with one element of every array and all of every string."""
    formats = [f"S{len(column)}" if isinstance(column, bytes) else column.dtype for column in columns]
    rows = np.empty(count, [(str(position), form) for position, form in enumerate(formats)])
    for position, column in enumerate(columns):
        rows[str(position)] = column
    return rows.tobytes()
