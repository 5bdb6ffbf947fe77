"""Writing past the page cache, which would cost a background save more CPU time than all its other work."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Callable

import numpy as np

_BUFFER_BYTES = 4 << 20
_ALIGNMENT = 4096
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_MADV_WIPEONFORK = 18  # With MADV_DONTFORK, a child that frees its mmap object would unmap whatever lies there by then.
_ADVICE = (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK) if sys.platform == "linux" else ()


def huge_pages(size: int) -> mmap.mmap:
    """Aligned memory, in huge pages where the kernel gives them: those are copied faster, and are fewer for a disk.

    A forked child sees zeros in it. Linux would otherwise copy all of it, once it is pinned, for each loader worker.
    """
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in _ADVICE:
        with contextlib.suppress(OSError):
            pages.madvise(advice)
    return pages


class DirectSink:
    """``O_DIRECT`` takes only whole, aligned pages, so the data passes through a buffer that the processor caches.

    Where the file system refuses it, at once or at a write, ``write_all`` goes on through the page cache.
    """

    def __init__(self, descriptor: int, write_all: Callable[[memoryview], None]) -> None:
        self._descriptor, self._write_all = descriptor, write_all
        self._buffer = memoryview(huge_pages(_BUFFER_BYTES))
        self._address = np.frombuffer(self._buffer, np.uint8).ctypes.data
        self._filled = 0
        self._is_direct = self._set_direct(True)

    def write(self, data: bytes | memoryview) -> None:
        source = np.frombuffer(data, np.uint8)
        address, left = source.ctypes.data, len(source)
        while left:
            count = min(left, _BUFFER_BYTES - self._filled)
            ctypes.memmove(self._address + self._filled, address, count)  # Unlike a slice's copy, it frees the GIL.
            self._filled, address, left = self._filled + count, address + count, left - count
            if self._filled == _BUFFER_BYTES:
                self.flush()

    def flush(self) -> None:
        """Unless the buffer is full, the file must end here."""
        done, whole_pages = 0, self._filled - self._filled % _ALIGNMENT
        try:
            while self._is_direct and done < whole_pages:
                done += os.write(self._descriptor, self._buffer[done:whole_pages])
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        if done < self._filled:
            self._is_direct = self._set_direct(False)
            self._write_all(self._buffer[done : self._filled])
        self._filled = 0

    def _set_direct(self, wanted: bool) -> bool:
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~_O_DIRECT
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | (_O_DIRECT if wanted else 0))
        except OSError:
            return False
        return wanted and bool(_O_DIRECT)
