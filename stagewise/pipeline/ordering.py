"""What the planner learns from a model's forward: the order of its units, and where it can be cut."""

from collections.abc import Sequence

from torch import nn

from stagewise.pipeline.autoforward.placeholder import Unsplittable
from stagewise.pipeline.autoforward.trace.boundaries import find_boundaries
from stagewise.pipeline.autoforward.trace.example_inputs import quick_trace
from stagewise.pipeline.units import Unit, find_units, unit_around


class ForwardOrder:
    """The units by their first use. Those of a forward that cannot be traced keep their order of registration."""

    def __init__(self, model: nn.Module) -> None:
        self.units = find_units(model)
        names = {unit.name for unit in self.units}
        self._trace = quick_trace(model, names)
        uses = sorted([*self._trace.calls, *self._trace.weight_uses], key=lambda use: use[0]) if self._trace else []
        self._unit_of = {name: unit_around(name, names) for _, name in uses}
        self.units = _by_first_use(self.units, [self._unit_of[name] for _, name in uses])

    def merge_uncuttable(self, groups: Sequence[list[str]]) -> list[list[str]]:
        """Join the neighbours between which the forward cannot be cut, and those that it never calls.

        A stage of nothing but a vision tower's layers, which text does not reach, would have nothing to run.
        """
        called = {self._unit_of[name] for _, name in self._trace.calls} if self._trace else None
        merged: list[list[str]] = []
        before: set[str] = set()
        for group in groups:
            if not merged or ((called is None or not called.isdisjoint(group)) and self._can_cut_after(before)):
                merged.append([])
            merged[-1] += group
            before.update(group)
        return merged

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
