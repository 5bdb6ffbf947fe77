"""A checkpoint as a read-only mapping, for one process with no model."""

import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from stagewise.checkpoint.format.index import SCALARS_KEY, Role
from stagewise.checkpoint.format.keys import likely_model_keys, unflatten
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.subclasses.entries import outer_name, read_whole
from stagewise.pipeline.layout import Layout


class Checkpoint(Mapping[str, Any]):
    """What ``open_checkpoint`` and ``follow`` give: each key of a checkpoint, read and verified when it is looked up.

    A tensor comes whole and on the CPU, however it was sharded, and is not kept. Damage is a
    ``CorruptCheckpointError``, and a step that retention has deleted meanwhile is a ``CheckpointRemovedError``.
    """

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._stored = stored
        self._reading = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        with self._reading:
            return read_whole(self._stored, key)

    def __contains__(self, key: object) -> bool:
        """The parts of a tensor subclass and the table of a large dict are no keys of their own."""
        if not isinstance(key, str) or key not in self._stored.contents.entries:
            return False
        return outer_name(key) == key and key.rpartition(".")[2] != SCALARS_KEY

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._stored.contents.entries if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, step={self.step})"

    @property
    def path(self) -> str:
        """The step's folder, which ``load`` takes too."""
        return str(self._stored.store)

    @cached_property
    def step(self) -> int | None:
        """The step that it records or, failing that, that its folder is named for."""
        with self._reading:
            return self._stored.step()

    @property
    def metrics(self) -> dict[str, float]:
        """What ``Checkpointer.save`` was given."""
        return dict(self._stored.contents.metrics)

    @property
    def layout(self) -> Layout | None:
        """The stages at the time of the save."""
        return self._stored.contents.layout

    @property
    def details(self) -> Mapping[str, Any]:
        """The saver's own JSON data."""
        return self._stored.contents.details

    @property
    def provenance(self) -> Mapping[str, Any]:
        """When and by which versions it was written, and what its weights had been loaded from."""
        return self._stored.contents.provenance

    @property
    def model_keys(self) -> list[str]:
        """The keys of the model's ``state_dict()``. In a folder of stock DCP they are a guess."""
        return likely_model_keys(self._stored.contents)

    @property
    def extra(self) -> dict[str, Any]:
        """All of ``extra``, nested as it was saved. It is read at each access."""
        contents = self._stored.contents
        names = [name for name in contents.names(Role.EXTRA) if outer_name(name) == name]
        with self._reading:
            return unflatten(contents, {name: read_whole(self._stored, name) for name in names})

    def close(self) -> None:
        """Close the data files. A later lookup opens them again."""
        with self._reading:
            self._stored.chunks.close()
