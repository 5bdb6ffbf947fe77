"""Frozen weights are written twice in a run, and later steps hard-link both files, in later launches too.

So each step is still a whole folder, and no single file lies behind every step: where one copy is damaged,
a load reads its mirror. The two copies change places at each step, for readers that know of no mirror.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from torch.distributed.checkpoint import SavePlanner
from torch.distributed.checkpoint.planner import WriteItem

from stagewise.checkpoint.format.commit import MARKER
from stagewise.checkpoint.format.data_file import FROZEN_FILES, block_checksums
from stagewise.checkpoint.format.index import Chunk
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.storage import LocalStore, Store
from stagewise.checkpoint.storage.local import stamp_of
from stagewise.checkpoint.storage.store import Sink

T = TypeVar("T")

_STEPS_SEARCHED = 3
_STEP_FOLDER = re.compile(r"(?:step|checkpoint)-(0|[1-9][0-9]*)")
"""As ``Checkpointer`` names one, or transformers' ``Trainer``."""


class FrozenFile:
    """The file in which this rank last saved its frozen weights. ``paths`` has its mirror's too, if there is one."""

    def __init__(
        self, paths: Sequence[Path], items: Sequence[WriteItem], written: WrittenFile, chunks: list[Chunk]
    ) -> None:
        self._stamps = {path: stamp_of(path) for path in paths}
        self._items = list(items)
        self.written = written
        self.chunks = chunks

    def untouched_copies(self, store: LocalStore) -> list[Path]:
        """Those that are still as they were, in a step beside ``store``."""
        copies = []
        for path, stamp in self._stamps.items():
            with contextlib.suppress(OSError):  # The step is gone.
                is_beside = path.parent.parent == store.path.parent and _STEP_FOLDER.fullmatch(path.parent.name)
                if is_beside and stamp_of(path) == stamp:
                    copies.append(path)
        return copies

    def holds(self, items: Sequence[WriteItem], planner: SavePlanner) -> bool:
        """Frozen is only a hint: a moving average is frozen too. The hashes decide."""
        if list(items) != self._items:
            return False
        for item, chunk in zip(items, self.chunks, strict=True):
            tensor: Any = planner.resolve_data(item)
            if block_checksums(tensor) != chunk.blocks:
                return False
        return True


def may_share_files(store: Store) -> bool:
    """Only the steps of a run do. Any other save may be meant as a backup."""
    return isinstance(store, LocalStore) and bool(_STEP_FOLDER.fullmatch(store.path.name))


def identical_copies(store: LocalStore, rank: int, write: Callable[[Sink], T]) -> tuple[list[Path], T | None]:
    """The newest steps' files that have, byte for byte, what ``write`` would write. Also returns its result."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, _AllDiffer):
        distinct: dict[tuple[int, int, int], Path] = {}
        for path in _frozen_files_beside(store, rank):
            distinct.setdefault(stamp_of(path), path)
        sink = _ComparingSink({path: stack.enter_context(open(path, "rb")) for path in distinct.values()})
        result = write(sink)
        return [path for path, file in sink.equal_so_far.items() if not file.read(1)], result
    return [], None


def link_copies(copies: Iterable[Path], file: Path, mirror: Path) -> list[Path]:
    """Make the copies ``mirror`` and ``file``, in that order. Returns those that it made."""
    linked = []
    with contextlib.suppress(OSError):  # The file system has no hard links.
        for copy, name in zip(copies, (mirror, file), strict=False):
            os.link(copy, name)
            linked.append(name)
    return linked


def _frozen_files_beside(store: LocalStore, rank: int) -> Iterator[Path]:
    run = store.path.parent
    steps = [(int(found[1]), name) for name in os.listdir(run) if (found := _STEP_FOLDER.fullmatch(name))]
    for _, name in sorted(steps, reverse=True)[:_STEPS_SEARCHED]:
        folder = run / name
        # A link's files are another run's, and those of an unfinished save may not have reached the disk.
        if not folder.is_symlink() and not (folder / MARKER).exists():
            for number in FROZEN_FILES:
                yield from sorted(folder.glob(f"__{rank}_{number}.*.distcp"))


class _AllDiffer(Exception):
    """There is no point in comparing the rest."""


class _ComparingSink:
    def __init__(self, files: dict[Path, BinaryIO]) -> None:
        self.equal_so_far = files

    def write(self, data: bytes | memoryview) -> None:
        expected = bytes(data)  # A memoryview would be compared one element at a time.
        for path, file in list(self.equal_so_far.items()):
            if file.read(len(expected)) != expected:
                del self.equal_so_far[path]
        if not self.equal_so_far:
            raise _AllDiffer
