"""Frozen weights are written twice in a run, and later steps hard-link both files, in later launches too.

So each step is still a whole folder, and no single file lies behind every step: where one copy is damaged,
a load reads its mirror. The two copies change places at each step, for readers that know of no mirror.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from torch.distributed.checkpoint import SavePlanner
from torch.distributed.checkpoint.planner import WriteItem

from stagewise.checkpoint.format.commit import MARKER
from stagewise.checkpoint.format.data_file import FROZEN, FROZEN_FILES, FROZEN_MIRROR, block_checksums
from stagewise.checkpoint.format.index import Chunk
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.save.rank_files import RankFiles
from stagewise.checkpoint.save.writer import write_one_file
from stagewise.checkpoint.storage import LocalStore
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


class FrozenApart:
    """Writes a rank's frozen weights to a file of their own, for one save.

    Args:
        names: The tensors that are likely to be as they were in ``last``, the file of the save before.
        links: Whether to hard-link that file from other steps of the run.
    """

    def __init__(self, names: set[str], last: FrozenFile | None, links: bool) -> None:
        self._names, self._links = names, links
        self.last = last

    def write(self, files: RankFiles, items: Sequence[WriteItem]) -> list[WrittenFile]:
        store, frozen = files.store, [item for item in items if item.index.fqn in self._names]
        written = write_one_file(files, [item for item in items if item.index.fqn not in self._names])
        if not frozen:
            return written
        # Only the steps of a run share files. Any other save may be meant as a backup.
        if not (self._links and isinstance(store, LocalStore) and _STEP_FOLDER.fullmatch(store.path.name)):
            return [*written, files.write(FROZEN, frozen)[0]]

        name, mirror = files.name(FROZEN), files.name(FROZEN_MIRROR)
        if self.last and (copies := self.last.untouched_copies(store)):
            copies = copies if self.last.holds(frozen, files.planner) else []
            known: tuple[WrittenFile, list[Chunk]] | None = self.last.written._replace(name=name), self.last.chunks
        else:
            copies, known = identical_copies(store, files.rank, partial(files.fill, FROZEN, frozen))
        linked = link_copies(copies, store.path / name, store.path / mirror)
        file, chunks = known if known and store.path / name in linked else files.write(FROZEN, frozen)
        paths = [store.path / name, *linked[:1]]
        self.last = store.attempt("read", name, lambda: FrozenFile(paths, frozen, file, chunks))
        return [*written, file._replace(mirror=mirror if linked else "")]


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
