"""Which of a checkpoint's keys are the model's, the optimizer's and the rest, whoever wrote it.

A manifest records each key's role. Without one, the evidence is the model's own names and the nesting of the saved
state dict, and ``key_patterns`` settles only what those leave open. Loads and tools all ask here.
"""

from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from stagewise.checkpoint.format.index import EXTRA_STATE, SCALARS_KEY, Contents, Role
from stagewise.checkpoint.format.key_patterns import (
    LIGHTNING_PREFIX,
    MODEL_CONTAINERS,
    WRAPPER_PREFIXES,
    OptimizerKey,
    split_optimizer_key,
)
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.subclasses.entries import outer_name, read_whole
from stagewise.errors import UnsupportedCheckpointError

Path = tuple[str | int, ...]

_MOST_EMPTY_POSITIONS = 100_000


def has_guessed_roles(contents: Contents) -> bool:
    """Whether the state dict was assembled elsewhere, even if Stagewise wrote or repaired it."""
    return contents.format_version is None or bool(contents.details.get("foreign_names"))


def likely_model_keys(contents: Contents) -> list[str]:
    """The model's entries, for a caller with no model. A tensor beside the model, such as a seed, is not one."""
    names = [name for name in contents.names(Role.MODEL) if outer_name(name) == name]
    if not has_guessed_roles(contents):
        return names
    if container := model_container(contents):
        return [name for name in names if contents.path_of(name)[:-1][: len(container)] == container]
    return [name for name in names if "." in name] or names


def model_container(contents: Contents) -> tuple[str, ...]:
    """The nested dict that the model is likely to be in, for a caller with no model. Empty for the top level."""
    paths = [contents.path_of(name)[:-1] for name in contents.names(Role.MODEL)] if has_guessed_roles(contents) else []
    for container in MODEL_CONTAINERS:
        if any(path[: len(container)] == container for path in paths):
            return container
    return ()


def find_model_keys(contents: Contents, model_names: Iterable[str], prefix: str) -> dict[str, list[str]]:
    """Each key of the model that is stored under ``prefix``, with its entries, whether in ``model_names`` or surplus.

    A key has several entries where stock DCP took a module's extra state apart, and where it is a tensor subclass.
    """
    keys: dict[str, list[str]] = {}
    if not has_guessed_roles(contents):
        for name in contents.names(Role.MODEL):
            keys.setdefault(outer_name(name), []).append(name)
        return keys
    known = {prefix + name for name in model_names}
    known_paths = [contents.path_of(name) for name in contents.entries if name in known]
    container = _container_of(prefix, known_paths[0]) if known_paths else ()
    is_flat = bool(known_paths) and all(len(path) == 1 for path in known_paths)
    for name, entry in contents.entries.items():
        path = contents.path_of(name)
        owner = _extra_state_key(path)
        if container:  # What stands beside the model's own dict is no surplus of the model.
            belongs = path[: len(container)] == container
        elif len(path) > 1 and (is_flat or any(isinstance(key, int) for key in path)):
            belongs = owner is not None
        else:
            belongs = owner is not None or entry.role is Role.MODEL
        if belongs or name in known:
            keys.setdefault(owner or outer_name(name), []).append(name)
    return keys


def unflatten(contents: Contents, values: Mapping[str, Any], depth: int = 0) -> Any:
    """The entries' values as the nested dict that they were, less its first ``depth`` levels."""
    root = _Level()
    for name, value in values.items():
        *parents, last = contents.path_of(name)[depth:]
        level = root
        for key in parents:
            level = level.setdefault(key, _Level())
        if last == SCALARS_KEY and isinstance(value, SimpleNamespace):
            level.update(value.table)
        else:
            level[last] = value
    return _restored(root)


class CheckpointKeys:
    """A checkpoint's keys, sorted for a load into a rank whose model has ``model_names``.

    If the index was renamed, ``new_names`` serves for the names in stock DCP's lists of each group's parameters.
    """

    def __init__(
        self, stored: StoredCheckpoint, model_names: Collection[str], new_names: Mapping[str, str] | None = None
    ) -> None:
        contents = stored.contents
        self._new_names = new_names or {}
        self.stored = stored
        self.entries = contents.entries
        self.foreign = has_guessed_roles(contents)
        self.prefix = _model_prefix(contents, model_names) if self.foreign else ""
        """What stands before each model key."""
        self.model = find_model_keys(contents, model_names, self.prefix)
        """Each model key, with its entries."""
        self.slots: dict[str, dict[str, str]] = {}
        """For each parameter, the entries of its optimizer state."""
        self.settings: dict[str, dict[str, str]] = {}
        """For each parameter, the entries of its group's hyperparameters."""
        if "repaired_from" in contents.details and not self.prefix:  # A repair may have had to guess the roles.
            for name in contents.names(Role.EXTRA):
                if name in model_names and not self.entries[name].path:
                    self.model[name] = [name]
        taken = {name for names in self.model.values() for name in names}
        optimizer = self._optimizer_keys(taken)
        self._sort_optimizer(optimizer, model_names)
        others = self.entries if self.foreign else contents.names(Role.EXTRA)
        self.extra = [name for name in others if name not in taken and outer_name(name) not in optimizer]
        if contents.format_version is None:  # What ranks wrote on their own, and differs, is each one's own.
            self.extra = [name for name in self.extra if self.entries[name].role is not Role.PER_RANK]

    @property
    def has_optimizer(self) -> bool:
        return bool(self.slots or self.settings)

    def read_model_value(self, key: str) -> Any:
        if key in self.entries:
            return read_whole(self.stored, key)
        path = self.stored.contents.path_of(self.model[key][0])
        return self.read_nested(self.model[key], len(_container_of(key, path)))

    def read_nested(self, names: Iterable[str], depth: int) -> Any:
        """The entries as the nested dict that they were, less its first ``depth`` levels."""
        values = {name: read_whole(self.stored, name) for name in names if outer_name(name) == name}
        return unflatten(self.stored.contents, values, depth)

    def _optimizer_keys(self, taken: Collection[str]) -> dict[str, OptimizerKey]:
        """An optimizer in the same dict as the model is the model's, and then one elsewhere is another model's."""
        keys = {}
        for name in self.stored.contents.names(Role.OPTIMIZER):
            if name not in taken and outer_name(name) == name and (key := split_optimizer_key(name)):
                keys[name] = key
        parent = "app" if self.prefix.startswith("app.") else ""
        by_head = {key.head: key for key in keys.values()}
        beside_model = {head for head, key in by_head.items() if key.optimizer.rpartition(".")[0] == parent}
        return {name: key for name, key in keys.items() if key.head in beside_model} or keys

    def _sort_optimizer(self, keys: Mapping[str, OptimizerKey], model_names: Collection[str]) -> None:
        known = {*model_names, *(name.removeprefix(self.prefix) for name in self.model)}
        wrapper = "model." if self.prefix.startswith(LIGHTNING_PREFIX) else ""
        numbered_groups: dict[tuple[str, str], dict[str, str]] = {}
        for name, key in keys.items():
            if wrapper:
                key = key._replace(parameter=key.parameter.removeprefix(wrapper))
            if key.parameter not in known:
                key = key.among(known)
            parameter, slot = key.parameter, key.slot[1:]
            if key.table == "state":
                if slot in self.slots.get(parameter, ()):
                    # Nothing tells which of two optimizers is meant. As a surplus, the second stops a strict load.
                    parameter = f"{parameter} in {key.optimizer}"
                self.slots.setdefault(parameter, {})[slot] = name
            elif parameter.isdecimal() and parameter not in known:
                numbered_groups.setdefault((key.optimizer, parameter), {})[slot] = name
            else:
                self.settings.setdefault(parameter, {}).setdefault(slot, name)
        for group in numbered_groups.values():
            for member in self.stored.read(group["params"]) if "params" in group else ():
                parameter = self._new_names.get(str(member), str(member))
                self.settings.setdefault(parameter.removeprefix(wrapper), group)


def _model_prefix(contents: Contents, model_names: Collection[str]) -> str:
    """Only the usual places are tried: a model that fitted some other dict, such as "ema", would fit by chance."""
    containers = ["", *(".".join(container) + "." for container in MODEL_CONTAINERS), LIGHTNING_PREFIX]
    prefixes = [container + wrapper for wrapper in ("", *WRAPPER_PREFIXES) for container in containers]
    return max(prefixes, key=lambda prefix: sum(prefix + name in contents.entries for name in model_names))


def _container_of(prefix: str, path: Path) -> Path:
    """The levels of ``path`` that the dotted ``prefix`` spans."""
    depth = 0
    while depth < len(path) - 1 and f"{prefix}.".startswith(_dotted(path[: depth + 1]) + "."):
        depth += 1
    return path[:depth]


def _extra_state_key(path: Path) -> str | None:
    for depth, key in enumerate(path, 1):
        if str(key).endswith(EXTRA_STATE):
            return _dotted(path[:depth])
    return None


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


class _Level(dict[Any, Any]):
    """A container that the save took apart, as against a dict that was stored in one piece."""


def _restored(level: Any) -> Any:
    if not isinstance(level, _Level):
        return level
    if not level or not all(isinstance(key, int) for key in level):
        return {key: _restored(value) for key, value in level.items()}
    # Stock DCP takes lists apart too, and writes nothing for an empty dict in one.
    if min(level) < 0 or max(level) > len(level) + _MOST_EMPTY_POSITIONS:
        raise UnsupportedCheckpointError(
            f"a stored list has {len(level):,} items at positions {min(level):,} to {max(level):,}, so it cannot be "
            "put together. Leave it out of the load with exclude."
        )
    return [_restored(level.get(position, _Level())) for position in range(max(level) + 1)]
