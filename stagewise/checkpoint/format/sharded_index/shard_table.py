"""Which file holds each shard of each key. It follows from the plan alone, so it serves many saves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stagewise.checkpoint.format.index import Box, Entry, covers_once
from stagewise.checkpoint.format.sharded_index.footer import unpack_shards


class Sharding(NamedTuple):
    """A key's shards, as positions in ``ShardTable.box_lists`` and ``ShardTable.file_lists``."""

    boxes: int
    files: int


class ShardTable:
    """A job has millions of shards but few ways of sharding, so shards are array elements and equal lists are one.

    Args:
        entries: Every key. Their chunks are not looked at.
        stored_as: For each second name of another key's bytes, that key.
        listings: ``WrittenFile.shards`` of each file.
    """

    def __init__(self, entries: Mapping[str, Entry], stored_as: Mapping[str, str], listings: Iterable[bytes]) -> None:
        self.entries = entries
        self.stored_as = stored_as
        number_of = {name: number for number, name in enumerate(entries)}
        self.second_names: dict[int, list[int]] = {}
        for alias, name in stored_as.items():
            self.second_names.setdefault(number_of[name], []).append(number_of[alias])
        number_of |= {alias: number_of[name] for alias, name in stored_as.items()}

        self.keys_in: list[np.ndarray] = []
        """For each file, each chunk's position among the entries."""
        self.boxes_in: list[np.ndarray] = []
        """For each file, each chunk's position in ``boxes``."""
        box_numbers: dict[Box, int] = {}
        for listing in listings:
            names, boxes, numbers = unpack_shards(listing)
            own = np.array([box_numbers.setdefault(box, len(box_numbers)) for box in boxes], np.int32)
            self.keys_in.append(np.array([number_of[name] for name in names], np.int32))
            self.boxes_in.append(own[np.array(numbers, np.intp)])
        self.boxes = list(box_numbers)

        self.box_lists: list[list[int]] = []
        self.file_lists: list[list[int]] = []
        shardings = self._group_by_key()
        self.shardings = {name: shardings[number_of[name]] for name in entries}

    def torn_names(self) -> list[str]:
        """The keys whose chunks leave a gap or overlap."""
        torn, covered = [], {}
        for name, entry in self.entries.items():
            sharding = self.shardings[name]
            numbers, form = self.box_lists[sharding.boxes], (entry.shape, sharding.boxes)
            if form not in covered:
                covered[form] = bool(numbers) and covers_once(entry.shape, [self.boxes[n] for n in numbers])
            if not covered[form]:
                torn.append(name)
        return torn

    def _group_by_key(self) -> list[Sharding]:
        keys, boxes = _joined(self.keys_in), _joined(self.boxes_in)
        files = np.repeat(np.arange(len(self.keys_in), dtype=np.int32), [len(own) for own in self.keys_in])
        # In the order of their offsets, the boxes of keys that are sharded alike are the same list.
        place_of_box = np.argsort(sorted(range(len(self.boxes)), key=self.boxes.__getitem__))
        order = np.argsort(keys.astype(np.int64) * len(self.boxes) + place_of_box[boxes], kind="stable")
        boxes, files = boxes[order], files[order]
        ends = np.bincount(keys, minlength=len(self.entries)).cumsum().tolist()

        box_lists: dict[bytes, int] = {}
        file_lists: dict[bytes, int] = {}
        shardings, start = [], 0
        for entry, end in zip(self.entries.values(), ends, strict=True):
            own = slice(start, end if all(entry.shape) else min(end, start + 1))  # An empty tensor is stored once.
            shardings.append(
                Sharding(
                    box_lists.setdefault(boxes[own].tobytes(), len(box_lists)),
                    file_lists.setdefault(files[own].tobytes(), len(file_lists)),
                )
            )
            start = end
        self.box_lists = [np.frombuffer(raw, np.int32).tolist() for raw in box_lists]
        self.file_lists = [np.frombuffer(raw, np.int32).tolist() for raw in file_lists]
        return shardings


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int32), *arrays])
