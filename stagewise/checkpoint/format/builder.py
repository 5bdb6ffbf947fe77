"""Writing a checkpoint from one process, a tensor at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stagewise.checkpoint.format import commit, values
from stagewise.checkpoint.format.data_file import DataFile, data_file_name
from stagewise.checkpoint.format.index import Contents, Entry, Role, Shape
from stagewise.checkpoint.format.key_patterns import guess_role
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.sharded_index.footer import written_file
from stagewise.checkpoint.format.tensor_bytes import is_dense
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import KeyCollisionError, StorageError
from stagewise.pipeline.layout import Layout


class Builder:
    """Takes the entries of one checkpoint. Each is written at once, so the caller can drop it."""

    def __init__(self, store: Store, file: DataFile, contents: Contents) -> None:
        self._store = store
        self._file = file
        self.contents = contents

    def add(self, name: str, value: Any, role: Role | None = None, path: tuple[str | int, ...] = ()) -> None:
        """Add a whole tensor or any other value."""
        self._check_new(name)
        role = role or guess_role(name, is_dense(value))
        if is_dense(value):
            self.add_shard(name, value, (0,) * value.ndim, tuple(value.shape), role, path)
        else:
            raw = values.encode(name, value)
            chunk = self._store.attempt("write", "", lambda: self._file.add_archive(raw), delays=())
            self.contents.entries[name] = Entry(role, None, (), (chunk,), path)

    def add_shard(
        self, name: str, shard: torch.Tensor, offsets: Shape, shape: Shape, role: Role, path: tuple[str | int, ...] = ()
    ) -> None:
        """Add one shard of a tensor whose whole shape is ``shape``."""
        chunk = self._store.attempt("write", "", lambda: self._file.add_tensor(shard, offsets), delays=())
        entry = self.contents.entries.get(name) or Entry(role, shard.dtype, shape, (), path)
        self.contents.entries[name] = entry._replace(chunks=(*entry.chunks, chunk))

    def tie(self, name: str, to: str) -> None:
        """Make ``name`` a second name for the bytes of ``to``."""
        self._check_new(name)
        entry = self.contents.entries[name] = self.contents.entries[to]._replace(path=())
        if entry.role is Role.MODEL:
            old = next((tie for tie in self.contents.ties if to in tie), (to,))
            self.contents.ties = (*(tie for tie in self.contents.ties if tie != old), (*old, name))

    def _check_new(self, name: str) -> None:
        if name in self.contents.entries:
            raise KeyCollisionError(f"two values would be written to {self._store} under the name {name!r}.")


@contextlib.contextmanager
def build_checkpoint(
    path: PathLike | Store, *, layout: Layout | None = None, details: Mapping[str, Any] | None = None
) -> Iterator[Builder]:
    """Commit what is added inside the context, or nothing if it is left with an error. There is no audit."""
    store = open_store(path)
    contents = Contents({}, layout=layout, details=details or {})
    commit.check_limits(store, contents)
    contents.save_id = commit.begin(store)
    name = data_file_name(0, 0, contents.save_id)
    try:
        with contextlib.ExitStack() as open_file:
            sink = store.attempt("write", name, lambda: open_file.enter_context(store.create(name)))
            file = DataFile(name, sink)
            yield Builder(store, file, contents)
            names = [key for key, entry in contents.entries.items() for _ in entry.chunks]
            chunks = [chunk for entry in contents.entries.values() for chunk in entry.chunks]
            footer = store.attempt("write", name, lambda: file.add_footer(names, chunks), delays=())
            store.attempt("write", name, open_file.close, delays=())
        contents.lengths = {name: footer.end}
        written = written_file(0, name, names, chunks, footer)
        commit.commit(store, contents, IndexEncoder().encode(contents, {}, [written]))
    except BaseException as error:
        commit.abandon(store, contents.save_id, error)
        raise
    with contextlib.suppress(StorageError):  # The checkpoint counts by now; the next save clears what is left.
        commit.tidy(store)
