"""The record of one microbatch's forward so far, which travels from stage to stage beside the tensors that cross."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stagewise.pipeline.autoforward.replay.arguments import Path
from stagewise.pipeline.autoforward.replay.random_state import RandomState
from stagewise.pipeline.autoforward.replay.values import Form, Key


class Event(NamedTuple):
    """A call of a unit, or an operation on a value."""

    label: str
    outcome: bytes
    """Its result, and the new contents of the containers that it changed."""
    written: list[tuple[Path, int, Form]]
    """The plain tensors among its arguments that it wrote to. They are values from then on."""
    random: RandomState
    """The generators that have moved since the event before."""


class Tape:
    """It is no dataclass, since FSDP would look through every event of one for tensors."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.attributes: dict[str, list[tuple[int, bytes | None]]] = {}
        """What units have assigned to themselves, and after how many events. ``None`` if that cannot be sent."""
        self.pinned: set[Key] = set()
        """The tensors in those attributes, which any later stage may read."""
        self.casts: dict[torch.dtype, torch.dtype] = {}
        """From the weights' dtype at the split to that in which they compute now."""
        self.value_count = 0
        self.crossing: list[Key] = []
        """The keys of the tensors that are sent with it."""
        self.overlapping: set[Key] = set()
        """Those of them that share memory in the unsplit model, and do not once they are sent."""


def dumps(item: Any, refer: Callable[[Any], Any]) -> bytes:
    """Pickle ``item``. An object for which ``refer`` returns something is stored as that reference."""
    stream = io.BytesIO()
    _Pickler(stream, refer).dump(item)
    return stream.getvalue()


def loads(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    return _Unpickler(io.BytesIO(data), resolve).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, refer: Callable[[Any], Any]) -> None:
        super().__init__(stream)
        self._refer = refer

    def persistent_id(self, item: Any) -> Any:
        return self._refer(item)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, resolve: Callable[[Any], Any]) -> None:
        super().__init__(stream)
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)
