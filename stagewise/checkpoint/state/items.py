"""Live models, optimizers and user state, as one flat list of named values."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from stagewise import _torch
from stagewise.checkpoint.format.index import GROUPS_PREFIX, PER_RANK_KEY, STATE_PREFIX, Role
from stagewise.checkpoint.format.subclasses.parts import is_wrapper
from stagewise.checkpoint.state.checkpointable import sharded_like
from stagewise.checkpoint.state.extra import split_into_entries
from stagewise.checkpoint.state.optimizers import Optimizers, as_optimizers, require_visible_state, state_holder
from stagewise.errors import ConfigError, LayoutError
from stagewise.names import summarize_names
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.wrappers import canonical_names


@runtime_checkable
class SplitModel(Protocol):
    """A model that knows how it was split, as a ``Pipeline`` does."""

    @property
    def parts(self) -> Sequence[nn.Module]: ...

    @property
    def layout(self) -> Layout | None: ...


Models = nn.Module | Sequence[nn.Module] | SplitModel

UNNAMED = "<unnamed>"
"""Begins the stand-in name of an optimizer's parameter that none of the models holds."""

NOT_HYPERPARAMETERS = ("params", "param_names")

EQUAL_GROUPS = "equal_to_another_group"
"""One more setting, of groups that have come to have the same ones. A load would otherwise take them for one group."""

OPTIMIZER_WIDE = "optimizer_wide_state"
"""What ``optimizer.state`` holds under other keys than parameters is saved as one more setting of each group."""


class Kind(StrEnum):
    """What an ``Item`` is to the job that saves it."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    MODULE_STATE = "module_state"
    """The rest of a ``state_dict()``: extra state, and what hooks put there."""
    OPTIMIZER = "optimizer"
    EXTRA = "extra"
    PER_RANK = "per_rank"

    @property
    def role(self) -> Role:
        return Role.MODEL if self in MODEL_KINDS else Role(self)


MODEL_KINDS = frozenset({Kind.PARAMETER, Kind.BUFFER, Kind.MODULE_STATE})


class Item(NamedTuple):
    """One named value that this rank holds."""

    name: str
    kind: Kind
    value: Any
    part: int = 0
    """Which of the rank's model parts it belongs to."""
    path: tuple[str | int, ...] = ()
    parameter: str = ""
    """For optimizer state, the name of its parameter."""
    frozen: bool = False
    subclass_elsewhere: type | None = None
    """For a plain shard, the tensor subclass that other ranks' shards of the same tensor may be."""

    def as_dtype(self, dtype: torch.dtype) -> "Item":
        """The item with its value cast, if that is a floating-point tensor."""
        floating = isinstance(self.value, torch.Tensor) and self.value.is_floating_point()
        return self._replace(value=self.value.detach().to(dtype)) if floating else self


class ModelKey(NamedTuple):
    """One key of a model part's ``state_dict()``."""

    name: str
    raw_name: str
    """The key with the prefixes of any wrappers still in it."""
    value: Any
    part: int


def as_parts(model: Models) -> list[nn.Module]:
    if _is_split_model(model):
        model = list(model.parts)
    parts = list(model) if isinstance(model, list | tuple) else [model]
    if strangers := [part for part in parts if not isinstance(part, nn.Module)]:
        raise ConfigError(
            f"model must be an nn.Module or a list of them, or a Pipeline, not a {type(strangers[0]).__name__}."
        )
    return parts  # type: ignore[return-value]


def layout_of(model: Models, given: Layout | None) -> Layout | None:
    """The layout that a save or a load goes by: a pipeline's own, or else the one that the caller gave."""
    if given is not None and not isinstance(given, Layout):
        raise LayoutError(f"layout must come from plan_stages(), and is a {type(given).__name__}.")
    if not _is_split_model(model):
        return given
    if given is not None and given != model.layout:
        raise LayoutError("layout is not the one that the pipeline was split by. Leave it out: a pipeline has its own.")
    return model.layout


def _is_split_model(model: object) -> TypeGuard[SplitModel]:
    """A module may have children called ``parts`` and ``layout``, and is still one whole module."""
    return not isinstance(model, nn.Module) and isinstance(model, SplitModel)


def model_keys(parts: Sequence[nn.Module]) -> list[ModelKey]:
    keys = []
    for index, part in enumerate(parts):
        _require_visible_parameters(part)
        canonical = canonical_names(part)
        keys += [ModelKey(canonical(raw), raw, value, index) for raw, value in part.state_dict(keep_vars=True).items()]
    return keys


def _require_visible_parameters(part: nn.Module) -> None:
    """Under those hooks a shard passes for a whole tensor until the first forward, and then leaves ``state_dict()``."""
    for module in filter(_torch.has_tensor_parallel_ddp_hooks, part.modules()):
        for inner in module.modules():
            is_hidden = any(isinstance(value, DTensor) for value in vars(inner).values())
            if is_hidden or any(map(_torch.is_shard_for_ddp, inner.parameters(recurse=False))):
                raise ConfigError(
                    f"{type(module).__name__} is tensor-parallel inside DistributedDataParallel, which hides its "
                    "sharded parameters from state_dict(), so it can be neither saved nor loaded whole. Replicate it "
                    "with fully_shard() instead, on a mesh of (replicas, 1)."
                )


def require_initialized(keys: Sequence[ModelKey]) -> None:
    """A lazy module's tensors have no shape before its first forward."""
    if lazy := [key.name for key in keys if nn.parameter.is_lazy(key.value)]:
        raise ConfigError(
            f"{summarize_names(lazy)} of a lazy module, such as LazyLinear, {'has' if len(lazy) == 1 else 'have'} no "
            "shape yet. Run one forward pass before saving or loading."
        )


def keys_by_parameter(parts: Sequence[nn.Module]) -> dict[int, list[ModelKey]]:
    """Each parameter's names, by its ``id``. A tied one has several."""
    keys: dict[int, list[ModelKey]] = {}
    for index, part in enumerate(parts):
        canonical = canonical_names(part)
        for raw, parameter in part.named_parameters(remove_duplicate=False):
            keys.setdefault(id(parameter), []).append(ModelKey(canonical(raw), raw, parameter, index))
    return keys


def buffer_names(parts: Sequence[nn.Module]) -> set[str]:
    named = [(canonical_names(part), part.named_buffers(remove_duplicate=False)) for part in parts]
    return {canonical(raw) for canonical, buffers in named for raw, _ in buffers}


def collect(
    model: Models, optimizer: Optimizers, extra: Mapping[str, Any] | None, per_rank: Mapping[str, Any] | None, rank: int
) -> list[Item]:
    """Name everything that this rank would save. Nothing is copied."""
    parts, optimizers = as_parts(model), as_optimizers(optimizer)
    keys = model_keys(parts)  # First, as state_dict() makes FSDP put its sharded parameters back.
    require_initialized(keys)
    parameters = keys_by_parameter(parts)
    stepped = {id(parameter) for each in optimizers for group in each.param_groups for parameter in group["params"]}
    parameter_names = {key.name for names in parameters.values() for key in names}
    buffers = buffer_names(parts) if any(key.name not in parameter_names for key in keys) else set()
    items = []
    for name, _, value, part in keys:
        if name in parameter_names:
            frozen = not value.requires_grad or bool(optimizers and id(value) not in stepped)
            items.append(Item(name, Kind.PARAMETER, value, part, frozen=frozen))
        else:
            items.append(Item(name, Kind.BUFFER if name in buffers else Kind.MODULE_STATE, value, part))
    equal_groups = _equal_groups(optimizers)
    for number, each in enumerate(optimizers):
        items += _optimizer_items(each, parameters, f"{UNNAMED}{number}", equal_groups)
    items += _nested_items(Kind.EXTRA, (), extra)
    items += _nested_items(Kind.PER_RANK, (PER_RANK_KEY, str(rank)), per_rank)
    return items


def _equal_groups(optimizers: Sequence[Optimizer]) -> set[int]:
    """The ``id`` of each such group. Optimizers that were built alike, one for each stage, count as one."""
    if sum(len(optimizer.param_groups) for optimizer in optimizers) < 2:
        return set()
    alike: dict[str, list[tuple[int, str, int]]] = {}
    for optimizer in optimizers:
        for position, group in enumerate(optimizer.param_groups):
            if group["params"]:
                alike.setdefault(_settings_text(group), []).append((position, repr(optimizer.defaults), id(group)))
    found = set()
    for groups in alike.values():
        if len({(position, defaults) for position, defaults, _ in groups}) > 1:
            found |= {identity for _, _, identity in groups}
    return found


def _settings_text(group: Mapping[str, Any]) -> str:
    return repr([(key, group[key]) for key in sorted(group, key=str) if key not in NOT_HYPERPARAMETERS])


def _optimizer_items(
    optimizer: Optimizer, parameters: Mapping[int, list[ModelKey]], unnamed: str, equal_groups: set[int]
) -> list[Item]:
    require_visible_state(optimizer)
    state, kind = state_holder(optimizer).state, Kind.OPTIMIZER
    wide = {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}
    subclass = _subclass_of_shards(state.values())
    items = []
    for group_number, group in enumerate(optimizer.param_groups):
        settings = {key: value for key, value in group.items() if key not in NOT_HYPERPARAMETERS}
        settings |= {OPTIMIZER_WIDE: wide} if wide else {}
        settings |= {EQUAL_GROUPS: True} if id(group) in equal_groups else {}
        for position, parameter in enumerate(group["params"]):
            keys = parameters.get(id(parameter)) or [ModelKey(f"{unnamed}_{group_number}_{position}", "", parameter, 0)]
            own = state.get(parameter, {})
            if not all(isinstance(slot, str) for slot in own):
                raise ConfigError(f"the optimizer state of {keys[0].name} has a key that is no string. Name its slots.")
            own = {slot: sharded_like(parameter, value) for slot, value in own.items()}
            for name, _, _, part in keys:
                for slot, value in own.items():
                    elsewhere = subclass if subclass and _is_sharded_unevenly(value) else None
                    items.append(Item(f"{STATE_PREFIX}{name}.{slot}", kind, value, part, (), name, False, elsewhere))
                for setting, value in settings.items():
                    items.append(Item(f"{GROUPS_PREFIX}{name}.{setting}", kind, value, part, (), name))
    return items


@torch.no_grad()
def _subclass_of_shards(states: Iterable[Any]) -> type | None:
    """torchao quantizes a shard or not by its size, so one rank's may be a subclass and another's plain."""
    for state in states:
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, DTensor) and is_wrapper(value.to_local()):
                return type(value.to_local())
    return None


def _is_sharded_unevenly(value: Any) -> bool:
    if not isinstance(value, DTensor):
        return False
    counts = [1] * value.ndim
    for placement, size in zip(value.placements, value.device_mesh.shape, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            counts[dim] *= size
    return any(length % count for length, count in zip(value.shape, counts, strict=True))


def _nested_items(kind: Kind, prefix: tuple[str, ...], state: Mapping[str, Any] | None) -> list[Item]:
    items = []
    for path, value in split_into_entries(kind.value, state):
        if kind is Kind.PER_RANK and isinstance(value, DTensor):  # No other rank has the rest under this name.
            with torch.no_grad():
                value = value.to_local()
        items.append(Item(".".join(prefix + path), kind, value, 0, prefix + path))
    return items
