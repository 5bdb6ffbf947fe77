"""What the planner learns from a model's forward: the order of its units, and where it can be cut."""

import re
from collections.abc import Sequence

from torch import nn

from stagewise.pipeline.autoforward.calling_convention import Convention
from stagewise.pipeline.autoforward.placeholder import Unsplittable
from stagewise.pipeline.autoforward.trace.boundaries import find_boundaries
from stagewise.pipeline.autoforward.trace.example_inputs import quick_trace
from stagewise.pipeline.units import Unit, find_units, unit_around

_TOWER = re.compile("vision|visual|image|video|audio|speech|projector|connector|multi_?modal|perceiver|vqmodel")


class ForwardOrder:
    """The units by their first use. Those of a forward that cannot be traced keep their order of registration."""

    def __init__(self, model: nn.Module) -> None:
        self.units = find_units(model)
        names = {unit.name for unit in self.units}
        self._trace = quick_trace(model, names)
        uses = sorted([*self._trace.calls, *self._trace.weight_uses], key=lambda use: use[0]) if self._trace else []
        self._unit_of = {name: unit_around(name, names) for _, name in uses}
        self.units = _by_first_use(self.units, [self._unit_of[name] for _, name in uses])
        self._uses = [self._unit_of[name] for _, name in uses]
        if Convention.of(model.forward).input_name == "input_ids":
            self.units = _towers_first(self.units, set(self._uses))

    def merge_uncuttable(self, groups: Sequence[list[str]], anything_crosses: bool) -> list[list[str]]:
        """Join the neighbours between which the forward cannot be cut, and those that it never calls.

        A stage of nothing but a vision tower's layers, which text does not reach, would have nothing to run.
        """
        called = {self._unit_of[name] for _, name in self._trace.calls} if self._trace else None
        merged: list[list[str]] = []
        before: set[str] = set()
        can_cut_after = self._is_left_for_good if anything_crosses else self._can_cut_after
        for group in groups:
            if not merged or ((called is None or not called.isdisjoint(group)) and can_cut_after(before)):
                merged.append([])
            merged[-1] += group
            before.update(group)
        return merged

    def _is_left_for_good(self, units: set[str]) -> bool:
        is_later = [unit not in units for unit in self._uses]
        return is_later == sorted(is_later)

    def _can_cut_after(self, units: set[str]) -> bool:
        try:
            if self._trace is not None:
                find_boundaries(self._trace, lambda name: int(self._unit_of[name] not in units), 2)
        except Unsplittable:
            return False
        return True


def _by_first_use(units: Sequence[Unit], uses: Sequence[str]) -> list[Unit]:
    """A unit that is never used stays behind the one that was registered before it."""
    first_use = {name: position for position, name in enumerate(dict.fromkeys(uses))}
    position, keys = -1, {}
    for unit in units:
        position = keys[unit] = first_use.get(unit.name, position)
    return sorted(units, key=keys.__getitem__)


def _towers_first(units: Sequence[Unit], used: set[str]) -> list[Unit]:
    """Text does not reach the encoders of images and sound. Their output joins the tokens' before the first layer."""
    towers = [unit for unit in units if unit.name not in used and _TOWER.search(unit.name)]
    others = [unit for unit in units if unit not in towers]
    if not any(unit.is_layer for unit in others):
        return list(units)
    return [*(Unit(unit.name, is_layer=False) for unit in towers), *others]
