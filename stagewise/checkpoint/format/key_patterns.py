"""What a name tells: its stage prefix, its parameter, and where in a nested state dict the model lies."""

import re
from collections.abc import Collection, Container, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from stagewise.checkpoint.format.index import Role
from stagewise.names import split_at_layer

_STAGE_PREFIX = re.compile(r"(?<![^.])pp_?([0-9]{1,6})[_.]", re.IGNORECASE)
_OPTIMIZER_NAME = re.compile(
    r"(?P<head>(?:[^.]+\.){0,3}?(?P<table>state|param_groups)\.)(?P<parameter>.+)(?P<slot>\.[^.]+)"
)
_EMBEDDING = re.compile(r"embed|(^|\.)wte\.")
_HEAD = re.compile(r"(^|\.)(lm_head|head|output|embed_out)\.")
_DEEPEST_CONTAINER = 3


class OptimizerName(NamedTuple):
    """``optimizer.state.`` + ``norm.weight`` + ``.exp_avg``. A plain ``state_dict()`` has a number for a parameter."""

    head: str
    table: str
    parameter: str
    slot: str

    def among(self, weights: Container[str], prefix: str) -> "OptimizerName":
        """A slot's name may have dots too. Cut after the weight's name, if one of ``weights`` fits."""
        parameter = self.parameter
        while parameter and prefix + parameter not in weights:
            parameter = parameter.rpartition(".")[0]
        if not parameter:
            return self
        return self._replace(parameter=parameter, slot=self.parameter[len(parameter) :] + self.slot)


def guess_role(name: str, is_tensor: bool) -> Role:
    """Guess the role of a name in a state dict that Stagewise did not assemble."""
    if re.match(r"([^.]+\.)?(optimizers?|optim)(_\d+)?\.", name):
        return Role.OPTIMIZER
    if re.match(r"(train_state|dataloader|lr_scheduler(_\d+)?)\.|(step|epoch)$", name):
        return Role.EXTRA
    return Role.MODEL if is_tensor or name.endswith("_extra_state") else Role.EXTRA


def split_optimizer_name(name: str) -> OptimizerName | None:
    found = _OPTIMIZER_NAME.fullmatch(name)
    return OptimizerName(**found.groupdict()) if found else None


def stage_prefix(name: str) -> int | None:
    """The 1 of ``PP1_layers.0.wq`` or ``optimizer.state.PP1_layers.0.wq.step``."""
    found = _STAGE_PREFIX.search(name)
    return int(found[1]) if found else None


def without_stage_prefix(name: str) -> str:
    return _STAGE_PREFIX.sub("", name)


def container_prefix(stored: Collection[str], wanted: Iterable[str]) -> str:
    """The prefix, such as ``model.`` or none, under which ``stored`` has most of ``wanted``."""
    wanted, counts = set(wanted), {"": 0}
    for name in stored:
        pieces = name.split(".")
        for depth in range(min(len(pieces), _DEEPEST_CONTAINER + 1)):
            if ".".join(pieces[depth:]) in wanted:
                prefix = "".join(f"{piece}." for piece in pieces[:depth])
                counts[prefix] = counts.get(prefix, 0) + 1
    return max(counts, key=lambda prefix: (counts[prefix], -len(prefix)))


def layer_lists(names: Iterable[str]) -> dict[str, dict[int, list[str]]]:
    """Names by list of layers and by number, as in ``{"layers.": {0: ["layers.0.wq"]}}``."""
    lists: dict[str, dict[int, list[str]]] = {}
    for name in names:
        if cut := split_at_layer(name):
            lists.setdefault(cut[0], {}).setdefault(cut[1], []).append(name)
    return lists


def is_embedding(name: str) -> bool:
    return not split_at_layer(name) and bool(_EMBEDDING.search(name)) and not is_head(name)


def is_head(name: str) -> bool:
    return not split_at_layer(name) and bool(_HEAD.search(name))


def matches(name: str, pattern: str) -> bool:
    """Whether a shell pattern covers the name, or a module that the name lies in."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.removesuffix('.')}.*")
