"""Single files: where one is, reading a part of one, and writing a large one whole or not at all."""

import contextlib
import os
from collections.abc import Iterator

from stagewise.checkpoint.storage import LocalStore, PathLike, Store, open_store
from stagewise.checkpoint.storage.store import TEMPORARY_PREFIX, Sink, location_of


def locate_file(path: PathLike) -> tuple[Store, str]:
    """The folder that a file is or would be in, and its name there."""
    folder, slash, name = location_of(path).rstrip("/").rpartition("/")
    if folder.endswith(":/"):
        folder += "/"
    return open_store(folder or slash or "."), name


def is_file(store: Store) -> bool:
    return store.size("") is not None


def read_range(store: Store, name: str, offset: int, length: int) -> bytes:
    """It is shorter than ``length`` if the file ends sooner."""

    def read() -> bytes:
        view = memoryview(bytearray(length))
        with contextlib.closing(store.open(name)) as source:
            return bytes(view[: source.read_into(view, offset)])

    return store.attempt("read", name, read)


@contextlib.contextmanager
def whole_file(store: Store, name: str) -> Iterator[Sink]:
    """Write a large file that has its name only once it is complete."""
    local = isinstance(store, LocalStore)
    draft = TEMPORARY_PREFIX + name if local else name  # An object store shows an upload only when it ends.
    try:
        with contextlib.ExitStack() as open_file:
            yield _ExplainingSink(
                store, name, store.attempt("write", name, lambda: open_file.enter_context(store.create(draft)))
            )
            store.attempt("write", name, open_file.close, delays=())
        if isinstance(store, LocalStore):
            store.attempt("write", name, lambda: os.replace(store.path / draft, store.path / name))
    except BaseException:
        store.delete(draft)
        raise


class _ExplainingSink:
    def __init__(self, store: Store, name: str, sink: Sink) -> None:
        self._store, self._name, self._sink = store, name, sink

    def write(self, data: bytes | memoryview) -> int:
        self._store.attempt("write", self._name, lambda: self._sink.write(data), delays=())
        return len(data)
