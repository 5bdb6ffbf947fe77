"""A range of a data file, as the seekable stream that ``torch.load`` and ``zipfile`` want."""

import io
from collections.abc import Callable
from typing import Any


class Window(io.RawIOBase):
    def __init__(self, length: int, fill: Callable[[int, memoryview], None]) -> None:
        self._length = length
        self._fill = fill
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._length - self._position)]
        self._fill(self._position, view)
        self._position += len(view)
        return len(view)
