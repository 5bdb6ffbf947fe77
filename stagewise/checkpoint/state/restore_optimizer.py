"""Optimizer state follows the parameter's name, whatever optimizer or group the parameter is in now.

State is put straight into ``optimizer.state``. DCP's helpers would first take a step to create it,
and ``load_state_dict`` would cast all of it to the parameter's dtype.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import empty as empty_dtensor
from torch.optim import Optimizer

from stagewise import _torch
from stagewise.checkpoint.format.index import STATE_PREFIX, Entry
from stagewise.checkpoint.format.keys import CheckpointKeys
from stagewise.checkpoint.format.subclasses.context import SubclassError, class_name
from stagewise.checkpoint.format.subclasses.entries import StoredSubclass, is_stored_in_parts, open_subclass
from stagewise.checkpoint.format.subclasses.parts import copy_to, flatten, is_wrapper
from stagewise.checkpoint.format.tensor_bytes import is_dense
from stagewise.checkpoint.format.values import is_simple
from stagewise.checkpoint.state.checkpointable import global_shape, is_checkpointable, sharded_like
from stagewise.checkpoint.state.items import EQUAL_GROUPS, NOT_HYPERPARAMETERS, OPTIMIZER_WIDE, keys_by_parameter
from stagewise.checkpoint.state.optimizers import require_visible_state, state_holder
from stagewise.checkpoint.state.regrouping import Group, describe_group
from stagewise.checkpoint.state.shards import box_of
from stagewise.checkpoint.state.subclasses import local_tensor
from stagewise.errors import ConfigError

IMPLEMENTATION_SWITCHES = ("foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
"""These say how this machine computes a step, or whether it is Adam's or AdamW's, so the live ones stay."""

_NOT_RESTORED = frozenset((*IMPLEMENTATION_SWITCHES, *NOT_HYPERPARAMETERS))
_TELLING_SLOT: dict[type, str] = {
    **dict.fromkeys((optim.Adam, optim.AdamW, optim.RAdam), "exp_avg_sq"),
    optim.Adamax: "exp_inf",
    optim.NAdam: "mu_product",
}
"""For the algorithms whose settings do not tell them apart."""


class _SubclassState:
    """A slot that is a tensor subclass. It waits in host memory, so that the device never holds old and new state."""

    def __init__(self, saved: StoredSubclass, name: str, parameter: torch.Tensor) -> None:
        self._is_sharded = saved.shape == parameter.shape
        box = box_of(name, parameter) if self._is_sharded else ((0,) * len(saved.shape), saved.shape)
        local = saved.read(box) if all(box[1]) else torch.empty(box[1], dtype=saved.dtype, device="cpu")
        self._parts = flatten(copy_to(flatten(local), torch.device("cpu")))  # A slice holds on to its whole shard.

    def build(self, parameter: torch.Tensor) -> torch.Tensor:
        local = copy_to(self._parts, parameter.device)
        return _placed_like(parameter, local) if self._is_sharded else local


class OptimizerRestore:
    """What one rank's optimizers take from a checkpoint. Nothing changes before ``apply`` or a read."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        parts: Sequence[nn.Module],
        stored_keys: CheckpointKeys,
        tied: dict[str, tuple[str, ...]],
        unloaded: set[str],
        keeps_settings: bool,
    ) -> None:
        self._stored_keys = stored_keys
        self._tied = tied
        self._keeps_settings = keeps_settings
        self._values: dict[object, Any] = {}
        self._setting_entries: dict[tuple[str, ...], dict[str, dict[object, str]]] = {}
        self._groups: list[tuple[Optimizer, dict[str, Any], list[tuple[torch.Tensor, str]]]] = []
        self._states: list[tuple[Optimizer, torch.Tensor, dict[str, Any]]] = []
        self._new_settings: list[tuple[Optimizer, dict[str, Any], dict[str, Any]]] = []
        self._subclasses: dict[tuple[int, str], _SubclassState] = {}
        """By parameter ``id`` and slot."""
        self._stepped_here: set[int] = set()
        self.fresh: list[str] = []
        """Parameters that no optimizer trained when the checkpoint was saved."""
        self.mismatched: dict[str, str] = {}
        keys = keys_by_parameter(parts) if optimizers else {}
        self.known = {STATE_PREFIX + key.name for names in keys.values() for key in names}
        """The optimizer state that this rank accounts for."""
        for optimizer in optimizers:
            require_visible_state(optimizer)
            holder = state_holder(optimizer)
            self._stepped_here.update(id(parameter) for group in holder.param_groups for parameter in group["params"])
            for group in optimizer.param_groups:
                members = []
                for parameter in group["params"]:
                    if id(parameter) not in keys:
                        raise ConfigError(
                            "the optimizer has parameters that the model does not, so their state cannot be found. "
                            "Pass all modules that it trains, and build it after splitting, sharding and materialize()."
                        )
                    name = keys[id(parameter)][0].name
                    source = None if name in unloaded else self._source(holder, name)
                    if source is not None and self._match_subclasses(holder, parameter, name, source):
                        members.append((parameter, source))
                self._groups.append((holder, group, members))

    def match_groups(self) -> list[Group]:
        """Raise if a group's parameters were saved with different settings. Return what ranks must yet compare."""
        groups = []
        for _, group, members in self._groups:
            sources = [source for _, source in members if source]
            if described := describe_group(sources, group, self._saved_settings(sources)):
                groups.append(described)
        return groups

    def read_values(self) -> list[tuple[str, torch.Tensor]]:
        """Read all that is no tensor, and return the tensors still to fill."""
        entries, tensors = self._stored_keys.entries, []
        for holder, group, members in self._groups:
            for parameter, source in members:
                if id(parameter) not in self._stepped_here:
                    continue
                state: dict[str, Any] = {}
                live, weight = holder.state.get(parameter, {}), entries.get(self._stored_keys.prefix + source)
                for slot, name in self._stored_keys.slots.get(source, {}).items():
                    if (id(parameter), slot) in self._subclasses:
                        state[slot] = self._subclasses[id(parameter), slot]
                    elif entries[name].dtype is None:
                        state[slot] = _on_device(self._read(name), parameter.device)
                    else:
                        state[slot] = _tensor_for(entries[name], weight, slot, live.get(slot), parameter, group)
                        tensors.append((name, sharded_like(parameter, state[slot])))
                self._states.append(
                    (holder, parameter, state or _torch.state_before_first_step(holder, parameter, group))
                )
            saved = self._saved_settings([source for _, source in members])
            settings = {key: values[0] for key, values in saved.items() if key != EQUAL_GROUPS}
            self._new_settings.append((holder, group, settings))
        return tensors

    def apply(self) -> None:
        for holder, parameter, state in self._states:
            for slot, value in state.items():
                if isinstance(value, _SubclassState):
                    state[slot] = value.build(parameter)
            if state:
                holder.state[parameter] = state
            else:
                holder.state.pop(parameter, None)
        for holder, group, settings in self._new_settings:
            holder.state.update(settings.pop(OPTIMIZER_WIDE, {}))
            for key, value in settings.items():
                if is_dense(group.get(key)):  # A captured graph holds on to a tensor LR.
                    group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
                else:
                    group[key] = value.item() if is_dense(value) and isinstance(group.get(key), float) else value

    def _source(self, holder: Optimizer, name: str) -> str | None:
        """The name under which a parameter's state was saved: empty if there is none, ``None`` if it does not fit."""
        slots, settings = self._stored_keys.slots, self._stored_keys.settings
        names = (name, *self._tied.get(name, ()))
        source = next((found for table in (slots, settings) for found in names if found in table), "")
        if not source:
            self.fresh.append(name)
        saved, ours = settings.get(source, {}).keys() - _NOT_RESTORED, holder.defaults.keys() - _NOT_RESTORED
        # A newer torch or a scheduler adds settings on one side. Another algorithm differs on both.
        theirs = saved - ours - {"initial_lr", EQUAL_GROUPS} if ours - saved else set()
        telling = _TELLING_SLOT.get(type(holder))
        if not theirs and telling and source in slots and telling not in slots[source]:
            theirs = set(slots[source])
        if theirs:
            self.mismatched[STATE_PREFIX + name] = (
                f"{type(holder).__name__} here, an optimizer with {', '.join(sorted(theirs))} in the checkpoint"
            )
        return None if theirs else source

    def _match_subclasses(self, holder: Optimizer, parameter: torch.Tensor, name: str, source: str) -> bool:
        """Read the parameter's slots that are tensor subclasses now, since that shows whether they fit."""
        stored_keys, is_torchs = self._stored_keys, type(holder).__module__.startswith("torch.optim.")
        if id(parameter) not in self._stepped_here:
            return True
        for slot, key in stored_keys.slots.get(source, {}).items():
            if not is_stored_in_parts(stored_keys.entries, key) and (is_torchs or not stored_keys.foreign):
                continue
            if not (saved := open_subclass(stored_keys.stored, key)):
                continue
            at_hand = parameter, holder.state.get(parameter, {}).get(slot)
            try:
                if is_torchs and saved.class_name not in [class_name(type(local_tensor(each))) for each in at_hand]:
                    raise SubclassError(f"{type(holder).__name__} steps with plain tensors")
                self._subclasses[id(parameter), slot] = _SubclassState(saved, key, parameter)
            except SubclassError as error:
                kind = saved.class_name.rpartition(".")[2]
                self.mismatched[STATE_PREFIX + name] = f"its {slot} is a {kind} in the checkpoint, and {error}"
                return False
        return True

    def _saved_settings(self, sources: list[str]) -> dict[str, list[Any]]:
        """Each setting's distinct values. A group is asked for twice: to match it, and to restore it."""
        members = tuple(filter(None, sources))
        if members not in self._setting_entries:
            self._setting_entries[members] = self._distinct_settings(members)
        saved = {}
        for key, names in self._setting_entries[members].items():
            saved[key] = [self._read(name) for name in names.values()]
        return saved

    def _distinct_settings(self, sources: Sequence[str]) -> dict[str, dict[object, str]]:
        """For each setting, one entry for each place where a value of it is stored."""
        places: dict[str, dict[object, str]] = {}
        for source in sources:
            for key, name in self._stored_keys.settings.get(source, {}).items():
                if key == OPTIMIZER_WIDE or not (self._keeps_settings or key in _NOT_RESTORED):
                    places.setdefault(key, {})[self._place_of(name)] = name
        return places

    def _read(self, name: str) -> Any:
        """Equal values share their bytes, so each is read once for all parameters."""
        place = self._place_of(name)
        if place not in self._values:
            self._values[place] = self._stored_keys.stored.read(name)
        value = self._values[place]
        return value if is_simple(value) else copy.deepcopy(value)

    def _place_of(self, name: str) -> object:
        entry = self._stored_keys.entries[name]
        return entry.chunks if entry.dtype else entry.chunks[0]  # A value has one chunk, which is quicker to compare.


def _placed_like(parameter: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    if not isinstance(parameter, DTensor):
        return local
    mesh, placements = parameter.device_mesh, parameter.placements
    sharded = DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())
    return sharded.to(parameter.device)  # Under CPU offload, from_local has moved it to the mesh's device.


def _on_device(value: Any, device: torch.device) -> Any:
    return value if device.type == "cpu" else _torch.tree_map_only(torch.Tensor, lambda t: t.to(device), value)


def _tensor_for(
    entry: Entry, weight: Entry | None, slot: str, live: Any, parameter: torch.Tensor, group: dict[str, Any]
) -> torch.Tensor:
    """The tensor that one slot is read into: the live one if it fits, else a new one where torch would put it."""
    like_weight = slot != "step" and (bool(entry.shape) or not parameter.shape)
    # State that had its weight's dtype keeps having it. State that was kept wider or narrower stays as it was.
    dtype = parameter.dtype if like_weight and weight and entry.dtype == weight.dtype else entry.dtype
    fits = is_dense(live) and live.shape == entry.shape and live.dtype in (dtype, entry.dtype)
    if fits and not is_wrapper(local_tensor(live)):
        return live
    if slot == "step":
        on_device = group.get("fused") or group.get("capturable")
        return torch.empty(entry.shape, dtype=dtype, device=parameter.device if on_device else "cpu")
    if entry.shape == global_shape(parameter):
        if is_wrapper(local := local_tensor(parameter)):  # Its empty_like would be quantized too.
            return _placed_like(parameter, torch.empty(local.shape, dtype=dtype, device=local.device))
        build = torch.zeros_like if is_checkpointable(parameter) else torch.empty_like  # Padding is not read.
        return build(parameter, dtype=dtype, requires_grad=False)
    if isinstance(parameter, DTensor) and entry.shape:
        return empty_dtensor(*entry.shape, dtype=dtype, device_mesh=parameter.device_mesh)
    return torch.empty(entry.shape, dtype=dtype, device=parameter.device)
