"""Which of a checkpoint's names are the model's, the optimizer's and the rest, whoever wrote it."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import product
from typing import Any

from stagewise.checkpoint.format.index import EXTRA_STATE, Role
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint

Path = tuple[str | int, ...]

_FOREIGN_PREFIXES = [a + b for b, a in product(("", "module.", "_orig_mod."), ("", "model.", "app.model."))]
"""Where checkpoints from elsewhere keep the model: at the top, as torchtitan did in 2024, or as DCP's recipe does."""

_OPTIMIZER_ENTRY = re.compile(r"(.+?)\.(state|param_groups)\.(.+)", re.DOTALL)


class CheckpointKeys:
    """``model_names`` are those of this rank's model, and show where a checkpoint from elsewhere keeps it."""

    def __init__(self, stored: StoredCheckpoint, model_names: Collection[str]) -> None:
        self.stored = stored
        self.entries = stored.contents.entries
        self.foreign = stored.contents.format_version is None or bool(stored.contents.details.get("foreign_names"))
        """Repair keeps the nesting of a checkpoint from elsewhere, and says so."""
        self.prefix = ""
        """What stands before each model key."""
        self.model: dict[str, list[str]] = {}
        """Each model key, with its entries. Stock DCP makes several of a module's extra state."""
        self.extra: list[str] = []
        self.slots: dict[str, dict[str, str]] = {}
        """For each parameter, the entries of its optimizer state."""
        self.settings: dict[str, dict[str, str]] = {}
        """For each parameter, the entries of its group's hyperparameters."""
        if self.foreign:
            self._sort_foreign(model_names)
        else:
            self.model = {name: [name] for name in stored.contents.names(Role.MODEL)}
            self.extra = stored.contents.names(Role.EXTRA)
            self._sort_optimizer(stored.contents.names(Role.OPTIMIZER), model_names)
        # A tool that converts a checkpoint can only guess the roles, so the model knows better.
        guessed = {name for name in self.extra if name in model_names and not self.entries[name].path}
        self.model |= {name: [name] for name in guessed if not self.prefix}
        self.extra = [name for name in self.extra if name not in self.model]

    @property
    def has_optimizer(self) -> bool:
        return bool(self.slots or self.settings)

    def read_model_value(self, key: str) -> Any:
        if key in self.entries:
            return self.stored.read(key)
        path = self.stored.contents.path_of(self.model[key][0])
        return self.read_nested(self.model[key], _depth_of(key, path))

    def read_nested(self, names: Iterable[str], depth: int) -> Any:
        """The entries as the nested dict that they were, less its first ``depth`` levels."""
        root = _Level()
        for name in names:
            *levels, last = self.stored.contents.path_of(name)[depth:]
            level = root
            for key in levels:
                level = level.setdefault(key, _Level())
            level[last] = self.stored.read(name)
        return _restored(root)

    def _sort_foreign(self, model_names: Collection[str]) -> None:
        entries, path_of = self.entries, self.stored.contents.path_of
        self.prefix = max(_FOREIGN_PREFIXES, key=lambda prefix: sum(prefix + name in entries for name in model_names))
        known = {self.prefix + name for name in model_names}
        some_path = next((path_of(name) for name in known if name in entries), ())
        # If the model had a dict of its own, the tensors beside that dict are not its surplus.
        home = some_path[: _depth_of(self.prefix, some_path)]
        optimizer = []
        for name, entry in entries.items():
            path = path_of(name)
            ends = [end for end, key in enumerate(path, 1) if str(key).endswith(EXTRA_STATE)]
            if name in known or (path[: len(home)] == home if home else entry.role is Role.MODEL or ends):
                self.model.setdefault(".".join(map(str, path[: ends[0]])) if ends else name, []).append(name)
            elif entry.role is Role.OPTIMIZER and _OPTIMIZER_ENTRY.match(name):
                optimizer.append(name)
            else:
                self.extra.append(name)
        self._sort_optimizer(optimizer, model_names)

    def _sort_optimizer(self, names: Sequence[str], model_names: Collection[str]) -> None:
        known = {*model_names, *(name.removeprefix(self.prefix) for name in self.model)}
        numbered_groups: dict[tuple[str, str], dict[str, str]] = {}
        for name in names:
            if not (found := _OPTIMIZER_ENTRY.match(name)):
                continue
            optimizer, table, rest = found.groups()
            parameter, _, slot = rest.rpartition(".")
            if parameter not in known:
                parameter, slot = _split_at_parameter(rest, known) or (parameter, slot)
            if table == "state":
                self.slots.setdefault(parameter, {})[slot] = name
            elif parameter.isdigit() and parameter not in known:
                numbered_groups.setdefault((optimizer, parameter), {})[slot] = name
            else:
                self.settings.setdefault(parameter, {})[slot] = name
        for group in numbered_groups.values():
            members = self.stored.read(group["params"]) if "params" in group else ()
            self.settings |= dict.fromkeys(map(str, members), group)


class _Level(dict[str | int, Any]):
    """A container that the save took apart, as against a dict that was stored in one piece."""


def _restored(level: Any) -> Any:
    if not isinstance(level, _Level):
        return level
    if level and all(isinstance(key, int) for key in level):  # Stock DCP takes lists apart too.
        return [_restored(level[position]) for position in sorted(level)]
    return {key: _restored(value) for key, value in level.items()}


def _depth_of(prefix: str, path: Path) -> int:
    """How many levels of ``path`` the dotted ``prefix`` spans."""
    return sum(f"{prefix}.".startswith(".".join(map(str, path[:end])) + ".") for end in range(1, len(path)))


def _split_at_parameter(name: str, known: Collection[str]) -> tuple[str, str] | None:
    """A slot's name may have dots too."""
    cuts = (position for position, char in enumerate(name) if char == ".")
    return next(((name[:cut], name[cut + 1 :]) for cut in cuts if name[:cut] in known), None)
