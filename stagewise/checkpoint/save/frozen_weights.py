"""Frozen weights are written twice in all, and later steps hard-link both files.

So each step is still a whole folder, and no single file lies behind every step: where one copy is damaged,
a load reads its mirror. The two copies change places at each step, for readers that know of no mirror.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import SavePlanner
from torch.distributed.checkpoint.planner import WriteItem

from stagewise.checkpoint.format.data_file import block_checksums
from stagewise.checkpoint.format.folder_names import step_number
from stagewise.checkpoint.format.index import Chunk
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.storage import LocalStore, Store


class FrozenFile:
    """The file in which this rank last saved its frozen weights. ``names`` has its mirror's too, if there is one."""

    def __init__(
        self, folder: Path, names: Sequence[str], items: Sequence[WriteItem], written: WrittenFile, chunks: list[Chunk]
    ) -> None:
        self._folder = folder
        self._stamps = {folder / name: _stamp(folder / name) for name in names}
        self._items = list(items)
        self.written = written
        self.chunks = chunks

    def is_of_same_run(self, store: Store) -> bool:
        """Whether both are ``step-N`` folders side by side. Any other save may be meant as a backup."""
        if not isinstance(store, LocalStore) or store.path.parent != self._folder.parent:
            return False
        return step_number(store.path.name) is not None and step_number(self._folder.name) is not None

    def holds(self, items: Sequence[WriteItem], planner: SavePlanner) -> bool:
        """Frozen is only a hint: a moving average is frozen too. The hashes decide."""
        if list(items) != self._items:
            return False
        for item, chunk in zip(items, self.chunks, strict=True):
            tensor: Any = planner.resolve_data(item)
            if block_checksums(tensor) != chunk.blocks:
                return False
        return True

    def link(self, file: Path, mirror: Path) -> list[Path]:
        """Make the copies that are untouched ``mirror`` and ``file``, in that order. Returns those that it made."""
        wanted, linked = [mirror, file], []
        for path, stamp in self._stamps.items():
            with contextlib.suppress(OSError):  # The step is gone, or the file system has no hard links.
                if _stamp(path) == stamp:
                    os.link(path, wanted[0])
                    linked.append(wanted.pop(0))
        return linked


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
