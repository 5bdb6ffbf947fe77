"""What the planner learns from a model's forward: the order of its units, and where it can be cut."""

import re
from collections.abc import Sequence

from torch import nn

from stagewise.pipeline.autoforward.calling_convention import Convention
from stagewise.pipeline.autoforward.placeholder import Unsplittable
from stagewise.pipeline.autoforward.trace.boundaries import find_boundaries
from stagewise.pipeline.autoforward.trace.example_inputs import quick_trace
from stagewise.pipeline.source_order import units_in_source_order
from stagewise.pipeline.units import Unit, find_units, unit_around

_TOWER = re.compile("vision|visual|image|video|audio|speech|projector|connector|multi_?modal|perceiver|vqmodel")


class ForwardOrder:
    """The units by their first use. For a forward that cannot be traced, its source code tells."""

    def __init__(self, model: nn.Module) -> None:
        self.units = find_units(model)
        names = {unit.name for unit in self.units}
        self._trace = quick_trace(model, names)
        uses = sorted([*self._trace.calls, *self._trace.weight_uses], key=lambda use: use[0]) if self._trace else []
        self._unit_of = {name: unit_around(name, names) for _, name in uses}
        self._uses = [self._unit_of[name] for _, name in uses]
        self.units = _by_first_use(self.units, self._uses if self._trace else units_in_source_order(model, names))
        if Convention.of(model.forward).input_name == "input_ids":
            self.units = _towers_first(model, self.units, set(self._uses))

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


def _towers_first(model: nn.Module, units: Sequence[Unit], used: set[str]) -> list[Unit]:
    """Text does not reach the encoders of images and sound. Their output joins the tokens' before the first layer.

    They are known by their names, or by coming before that layer in the model or in its source code.
    """
    names = [unit.name for unit in units]
    early = {name for name in names if _TOWER.search(name)}
    first_layer = next((unit.name for unit in units if unit.is_layer and unit.name in used), None)
    if first_layer is not None and any(name not in used for name in names):
        for order in (names, units_in_source_order(model, set(names))):
            if first_layer in order:
                early.update(order[: order.index(first_layer)])
    towers = [unit for unit in units if unit.name in early and unit.name not in used]
    others = [unit for unit in units if unit not in towers]
    if not any(unit.is_layer for unit in others):
        return list(units)
    return [*(Unit(unit.name, is_layer=False) for unit in towers), *others]
