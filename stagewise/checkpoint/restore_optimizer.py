"""Optimizer state follows the parameter's name, whatever optimizer or group the parameter is in now.

State is put straight into ``optimizer.state``. DCP's helpers would first take a step to create it,
and ``load_state_dict`` would cast it to the parameter's dtype.
"""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import empty as empty_dtensor
from torch.optim import Optimizer

from stagewise.checkpoint.format.contents import GROUPS_PREFIX, STATE_PREFIX, Contents, Entry, Role
from stagewise.checkpoint.format.values import is_simple
from stagewise.checkpoint.state import NOT_HYPERPARAMETERS, is_dense, keys_by_parameter
from stagewise.checkpoint.stored import StoredCheckpoint
from stagewise.errors import ConfigError
from stagewise.names import summarize_names

logger = logging.getLogger("stagewise")

IMPLEMENTATION_SWITCHES = ("foreach", "fused", "capturable", "differentiable")
"""These say how this machine computes a step, so they are not taken from a checkpoint."""


class OptimizerRestore:
    """What one rank's optimizers take from a checkpoint. Nothing changes before ``apply`` or a read."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        parts: Sequence[nn.Module],
        contents: Contents,
        tied: dict[str, tuple[str, ...]],
        unloaded: set[str],
    ) -> None:
        self._entries = contents.entries
        self._slots = _slots_by_parameter(contents, STATE_PREFIX)
        self._settings = _slots_by_parameter(contents, GROUPS_PREFIX)
        self._groups: list[tuple[Optimizer, dict[str, Any], list[tuple[torch.Tensor, str]]]] = []
        self._states: list[tuple[Optimizer, torch.Tensor, dict[str, Any]]] = []
        self._new_settings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.fresh: list[str] = []
        """Parameters that no optimizer trained when the checkpoint was saved."""
        self.mismatched: dict[str, str] = {}
        keys = keys_by_parameter(parts)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if any(id(parameter) not in keys for parameter in group["params"]):
                    raise ConfigError(
                        "the optimizer has parameters that the model does not, so their state cannot be found. "
                        "Pass every module that it trains, and build it after splitting, sharding and to_empty()."
                    )
                named = [(parameter, keys[id(parameter)][0].name) for parameter in group["params"]]
                members = [(p, self._source(optimizer, name, tied)) for p, name in named if name not in unloaded]
                self._groups.append((optimizer, group, members))

    def read_values(self, stored: StoredCheckpoint) -> list[tuple[str, torch.Tensor]]:
        """Read all that is no tensor, and return the tensors still to fill."""
        values = _ValueCache(stored)
        tensors = []
        for optimizer, group, members in self._groups:
            for parameter, source in members:
                state = {}
                for slot, name in self._slots.get(source, {}).items():
                    if self._entries[name].dtype is None:
                        state[slot] = values.read(name)
                        continue
                    live = optimizer.state.get(parameter, {}).get(slot)
                    state[slot] = _tensor_for(self._entries[name], slot, live, parameter, group)
                    tensors.append((name, state[slot]))
                self._states.append((optimizer, parameter, state))
            self._new_settings.append((group, self._group_settings([source for _, source in members], values)))
        return tensors

    def apply(self) -> None:
        for optimizer, parameter, state in self._states:
            if state:
                optimizer.state[parameter] = state
            else:
                optimizer.state.pop(parameter, None)
        for group, settings in self._new_settings:
            for key, value in settings.items():
                if is_dense(group.get(key)):
                    group[key].copy_(torch.as_tensor(value))  # A captured graph holds on to a tensor LR.
                else:
                    group[key] = value

    def _source(self, optimizer: Optimizer, name: str, tied: dict[str, tuple[str, ...]]) -> str:
        """The name under which a parameter's state was saved; empty if there is none to take."""
        names = (name, *tied.get(name, ()))
        source = next((found for found in names if found in self._slots or found in self._settings), "")
        if not source:
            self.fresh.append(name)
        saved = self._settings.get(source, {}).keys() - {"initial_lr"}
        ours = optimizer.defaults.keys() - IMPLEMENTATION_SWITCHES
        # A newer torch or a scheduler adds settings on one side. Another algorithm differs on both.
        if saved and ours - saved and saved - ours - set(IMPLEMENTATION_SWITCHES):
            theirs = ", ".join(sorted(saved - ours - set(IMPLEMENTATION_SWITCHES)))
            self.mismatched[STATE_PREFIX + name] = (
                f"{type(optimizer).__name__} here, an optimizer with {theirs} in the checkpoint"
            )
            return ""
        return source

    def _group_settings(self, sources: list[str], values: "_ValueCache") -> dict[str, Any]:
        found: dict[str, dict[object, str]] = {}
        for source in sources:
            for key, name in self._settings.get(source, {}).items():
                if key not in IMPLEMENTATION_SWITCHES and key not in NOT_HYPERPARAMETERS:
                    found.setdefault(key, {})[values.identity(name)] = name
        if split := [key for key, variants in found.items() if len(variants) > 1]:
            logger.warning(
                "%s share a parameter group now, but were saved with different %s. The group keeps its own.",
                summarize_names(filter(None, sources)),
                ", ".join(split),
            )
        return {key: values.read(*variants.values()) for key, variants in found.items() if key not in split}


class _ValueCache:
    """Equal hyperparameters share their bytes, so each is read once for all parameters."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._stored = stored
        self._known: dict[object, Any] = {}

    def read(self, name: str) -> Any:
        chunks = self._stored.contents.entries[name].chunks
        if chunks not in self._known:
            self._known[chunks] = self._stored.read(name)
        value = self._known[chunks]
        return value if is_simple(value) else copy.deepcopy(value)

    def identity(self, name: str) -> str:
        value = self.read(name)
        return repr(value.tolist() if isinstance(value, torch.Tensor) else value)


def _slots_by_parameter(contents: Contents, prefix: str) -> dict[str, dict[str, str]]:
    slots: dict[str, dict[str, str]] = {}
    for name in contents.names(Role.OPTIMIZER):
        if name.startswith(prefix):
            parameter, _, slot = name[len(prefix) :].rpartition(".")
            slots.setdefault(parameter, {})[slot] = name
    return slots


def _tensor_for(entry: Entry, slot: str, live: Any, parameter: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """The tensor that one slot is read into: the live one if it fits, else a new one where torch would put it."""
    if is_dense(live) and (live.shape, live.dtype) == (entry.shape, entry.dtype):
        return live
    if slot == "step":
        on_device = group.get("fused") or group.get("capturable")
        return torch.empty(entry.shape, dtype=entry.dtype, device=parameter.device if on_device else "cpu")
    if entry.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=entry.dtype, requires_grad=False)
    if isinstance(parameter, DTensor) and entry.shape:
        return empty_dtensor(*entry.shape, dtype=entry.dtype, device_mesh=parameter.device_mesh)
    return torch.empty(entry.shape, dtype=entry.dtype, device=parameter.device)
