"""The input of a repair in one form, whatever it was read from: what each stage saved, under its own names."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stagewise.checkpoint.format.index import Role, Shape
from stagewise.checkpoint.format.key_patterns import guess_role, is_random_state, plain_name
from stagewise.errors import KeyCollisionError
from stagewise.names import printable
from stagewise.tools.tensors import same_value

Path = tuple[str | int, ...]


class LazyEntry(NamedTuple):
    """One entry, not read yet."""

    role: Role
    path: Path
    """Its place in the nested state dict. Joined with dots, it is the name."""
    dtype: torch.dtype | None
    shape: Shape
    read: Callable[[], Any]
    identity: Hashable = None
    """Equal for entries that share their bytes."""

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def renamed(self, name: str) -> "LazyEntry":
        """The value under a name that has as many dotted pieces as the old one."""
        pieces, path = name.split("."), []
        for key in self.path:
            count = str(key).count(".") + 1
            new, pieces = ".".join(pieces[:count]), pieces[count:]
            path.append(key if new == str(key) else new)
        return self._replace(path=tuple(path))

    def with_value(self, content: Any) -> "LazyEntry":
        return self._replace(read=lambda: content, identity=None)

    def equals(self, other: "LazyEntry") -> bool:
        return (self.dtype, self.shape) == (other.dtype, other.shape) and same_value(self.read(), other.read())


@dataclass(eq=False)
class SavedPart:
    """The weights and optimizer state of one stage, or of one rank that held several."""

    label: str
    numbers: tuple[int, ...]
    """What its label says about its place: a stage, or a rank and a position on that rank."""
    values: dict[str, LazyEntry] = field(default_factory=dict)

    def names(self, role: Role) -> list[str]:
        return [name for name, value in self.values.items() if value.role is role]


@dataclass
class RepairInput:
    kind: str
    """``prefixes``, ``files`` or ``rescue``."""
    where: str
    parts: list[SavedPart] = field(default_factory=list)
    unassigned: dict[str, LazyEntry] = field(default_factory=dict)
    """Weights and optimizer state that do not say which stage they are from."""
    extras: dict[str, dict[int, LazyEntry]] = field(default_factory=dict)
    """All other state, by name and by the rank that saved it."""
    world_size: int = 1
    notes: list[str] = field(default_factory=list)

    def add(self, values: Iterable[LazyEntry], into: dict[str, LazyEntry], rank: int) -> None:
        for value in values:
            if value.role not in (Role.MODEL, Role.OPTIMIZER):
                self.extras.setdefault(value.name, {})[rank] = value
            elif into.setdefault(value.name, value) is not value:
                raise KeyCollisionError(f"one stage in {self.where} has two values for {printable(value.name)}.")


def assign_roles(values: Iterable[LazyEntry]) -> list[LazyEntry]:
    """Strip stage and wrapper prefixes from one stage's entries, and tell from the names what each is."""
    plain = [value._replace(path=_plain_path(value.path)) for value in values]
    nested = any(value.path[0] == "model" for value in plain)
    dotted = any("." in value.name and guess_role(value.name, bool(value.dtype)) is Role.MODEL for value in plain)
    found = []
    for value in plain:
        role = guess_role(value.name, bool(value.dtype))
        beside_the_model = value.path[0] != "model" if nested else dotted and is_random_state(value.name)
        found.append(value._replace(role=Role.EXTRA if role is Role.MODEL and beside_the_model else role))
    return found


def _plain_path(path: Path) -> Path:
    keys = (key if isinstance(key, int) else plain_name(key) for key in path)
    return tuple(key for key in keys if key != "") or path
