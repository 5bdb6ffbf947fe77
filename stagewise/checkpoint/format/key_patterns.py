"""What a key's name alone suggests: its role, its parameter, its stage, its layer, and where the model lies.

Every pattern that Stagewise looks for in keys is here, and every answer is a guess. What a manifest records and what
the live or reference model has both outrank it. A guess may warn, and says that it is one.
"""

import re
from collections.abc import Collection, Container, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from stagewise.checkpoint.format.index import EXTRA_STATE, Role
from stagewise.names import split_at_layer

MODEL_CONTAINERS = (("model",), ("app", "model"), ("state_dict",))
"""The dicts that other writers keep a model in: torchtitan in 2024 and OLMo-core, DCP's recipe, and Lightning."""

LIGHTNING_PREFIX = "state_dict.model."
"""A ``LightningModule`` usually holds the network as ``self.model``, and its optimizer's names begin with that too."""

WRAPPER_PREFIXES = ("module.", "_orig_mod.")
"""What DDP and ``torch.compile`` put before the names of the whole model."""

_OPTIMIZER = re.compile(r"([^.]+\.)?(optimizers?|optim|optimizer_states)(_\d+)?\.")
_OPTIMIZER_KEY = re.compile(
    r"(?P<head>(?:[^.]+\.){0,3}?(?P<table>state|param_groups)\.)(?P<parameter>.+)(?P<slot>\.[^.]+)", re.DOTALL
)
_LOOP_STATE = re.compile(r"(train_state|dataloader|lr_scheduler(_\d+)?)\.|(step|epoch)$")
_RANDOM_STATE = re.compile(r"[^.]*(rng|seed)")
_STAGE_PREFIX = re.compile(r"(?<![^.])pp_?([0-9]{1,6})[_.]", re.IGNORECASE)
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_EMBEDDING = re.compile(r"embed|(^|\.)wte\.")
_HEAD = re.compile(r"(^|\.)(lm_head|head|output|embed_out)\.")
_COMPUTED_BUFFERS = ("freqs_cis", "inv_freq", "rope_cache")
_DEEPEST_CONTAINER = 3

Layers = dict[int, list[str]]
"""The keys of one list of layers, by layer number."""


def guess_role(name: str, is_tensor: bool) -> Role:
    """The role of a key in a state dict that Stagewise did not assemble."""
    name = without_stage_prefix(name)
    if name.endswith(EXTRA_STATE) or (is_tensor and name.endswith((".weight", ".bias"))):
        return Role.MODEL
    if _OPTIMIZER.match(name):
        return Role.OPTIMIZER
    return Role.MODEL if is_tensor and not _LOOP_STATE.match(name) else Role.EXTRA


class OptimizerKey(NamedTuple):
    """``optimizer.state.`` + ``norm.weight`` + ``.exp_avg``. A plain ``state_dict()`` has a number for a parameter."""

    head: str
    table: str
    """``state`` or ``param_groups``."""
    parameter: str
    slot: str

    @property
    def optimizer(self) -> str:
        return self.head.removesuffix(f"{self.table}.").removesuffix(".")

    def among(self, weights: Container[str], prefix: str = "") -> "OptimizerKey":
        """A slot's name may have dots too. Cut after the weight's name, if one of ``weights`` fits."""
        parameter = self.parameter
        while parameter and prefix + parameter not in weights:
            parameter = parameter.rpartition(".")[0]
        if not parameter:
            return self
        return self._replace(parameter=parameter, slot=self.parameter[len(parameter) :] + self.slot)


def split_optimizer_key(name: str) -> OptimizerKey | None:
    found = _OPTIMIZER_KEY.fullmatch(name)
    return OptimizerKey._make(found.groups()) if found else None


def stage_prefix(name: str) -> int | None:
    """The 1 of ``PP1_layers.0.wq`` or ``optimizer.state.PP1_layers.0.wq.step``."""
    found = _STAGE_PREFIX.search(name)
    return int(found[1]) if found else None


def without_stage_prefix(name: str) -> str:
    return _STAGE_PREFIX.sub("", name)


def plain_name(name: str) -> str:
    """The name with neither a stage's prefix nor the levels that wrappers add."""
    return _WRAPPER.sub("", without_stage_prefix(f"{name}."))[:-1]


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


def layer_lists(names: Iterable[str]) -> dict[str, Layers]:
    """Names by list of layers and by number, as in ``{"layers.": {0: ["layers.0.wq"]}}``."""
    lists: dict[str, Layers] = {}
    for name in names:
        if cut := split_at_layer(name):
            lists.setdefault(cut[0], {}).setdefault(cut[1], []).append(name)
    return lists


def is_list_of_blocks(layers: Layers) -> bool:
    """Whether each numbered module has modules in it, as a transformer's layers do and a ``Linear`` does not."""
    for names in layers.values():
        cuts = filter(None, map(split_at_layer, names))
        if not any(tail.count(".") > 1 for _, _, tail in cuts):
            return False
    return True


def is_embedding(name: str) -> bool:
    return not split_at_layer(name) and bool(_EMBEDDING.search(name)) and not is_head(name)


def is_head(name: str) -> bool:
    return not split_at_layer(name) and bool(_HEAD.search(name))


def is_random_state(name: str) -> bool:
    return bool(_RANDOM_STATE.match(name))


def is_computed_buffer(name: str) -> bool:
    """Whether it is a table that some releases of a model save and others compute."""
    return name.endswith(_COMPUTED_BUFFERS)


def matches(name: str, pattern: str) -> bool:
    """Whether a user's shell pattern covers the name, or a module that the name lies in."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.removesuffix('.')}.*")
