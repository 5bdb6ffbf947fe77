"""Deciding what each stage holds, and on which rank it runs."""

import logging
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

import torch
from torch import nn

from stagewise.errors import LayoutError
from stagewise.pipeline.balance import balance
from stagewise.pipeline.costs import Workload, room_for_stages, total, unit_costs
from stagewise.pipeline.layout import Layout, Stage
from stagewise.pipeline.ordering import ForwardOrder
from stagewise.pipeline.ownership import describe, named_state
from stagewise.pipeline.units import Unit, find_units, is_norm

logger = logging.getLogger("stagewise")

Placement = Literal["loop", "v"]
"""How stages are dealt to ranks: ``"loop"`` as 0, 1, 0, 1, and ``"v"`` as 0, 1, 1, 0."""


class StageSize(NamedTuple):
    """What one stage holds. A weight that is tied across stages counts on each of them."""

    parameters: int
    bytes: int
    """Of its parameters and its persistent buffers."""


def plan_stages(
    model: nn.Module,
    pp_degree: int,
    *,
    num_stages: int | None = None,
    placement: Placement = "loop",
    modules: Sequence[Sequence[str]] | None = None,
) -> Layout:
    """Lay ``model``, which may be on the meta device, out over ``pp_degree`` pipeline ranks.

    Args:
        num_stages: A multiple of ``pp_degree``. By default one stage per rank, or two with ``placement="v"``.
        placement: ``"loop"`` deals the stages to ranks 0, 1, 0, 1, and ``"v"`` to ranks 0, 1, 1, 0.
        modules: The names that each stage holds. By default the stages are balanced by parameter count,
            and each has at least one layer.
    """
    if modules is not None:
        _check_lists(modules, num_stages)
        num_stages = len(modules)
    ranks = _place(pp_degree, num_stages, placement)
    held = _balanced(model, len(ranks)) if modules is None else modules
    return describe(model, [Stage(index, rank, tuple(held[index])) for index, rank in enumerate(ranks)])


def plan_by_time(
    model: nn.Module, pp_degree: int, in_flight: Sequence[int], placement: Placement, workload: Workload
) -> Layout:
    """The default layout of a ``Pipeline``, whose stages can be cut wherever the forward does not go back.

    ``in_flight`` has, for each stage, the most microbatches that wait for their backward there.
    """
    if len(in_flight) == 1:
        return plan_stages(model, 1, modules=[[unit.name for unit in find_units(model)]])
    order = ForwardOrder(model)
    groups = _inseparable(model, order, len(in_flight), anything_crosses=True)
    of_unit = unit_costs(model, order.units, workload)
    costs = [total([of_unit[name] for name in group]) for group in groups]
    sizes = [[cost.state + waiting * cost.kept for cost in costs] for waiting in in_flight]
    capacity = room_for_stages(costs, workload) * pp_degree // len(in_flight)
    runs = balance([cost.time for cost in costs], len(in_flight), sizes, capacity)
    return plan_stages(model, pp_degree, placement=placement, modules=_joined(groups, runs))


def stage_units(model: nn.Module) -> list[str]:
    """The names that ``plan_stages`` deals out to stages, in forward order."""
    return [unit.name for unit in ForwardOrder(model).units]


def stage_layers(model: nn.Module) -> list[str]:
    """Those of ``stage_units`` that are layers, in order of registration: what to shard, checkpoint or compile."""
    return [unit.name for unit in find_units(model) if unit.is_layer]


def stage_sizes(model: nn.Module, layout: Layout) -> list[StageSize]:
    """The size of each stage of the unsplit ``model``, by stage index."""
    return [size_of(tensors.values()) for tensors in tensors_by_stage(model, layout)]


def size_of(tensors: Iterable[torch.Tensor]) -> StageSize:
    """A tied tensor counts once."""
    unique = set(tensors)
    return StageSize(
        sum(t.numel() for t in unique if isinstance(t, nn.Parameter)), sum(t.numel() * t.itemsize for t in unique)
    )


def tensors_by_stage(model: nn.Module, layout: Layout) -> list[dict[str, torch.Tensor]]:
    """The tensors of the model's state dict that each stage holds."""
    held: list[dict[str, torch.Tensor]] = [{} for _ in layout.stages]
    for name, value in named_state(model).items():
        if isinstance(value, torch.Tensor):
            owner = layout.owner(name)
            for stage in [owner] if owner else layout.stages:
                held[stage.index][name] = value
    return held


def _check_lists(modules: Sequence[Sequence[str]], num_stages: int | None) -> None:
    if isinstance(modules, str) or any(isinstance(names, str) for names in modules):
        raise LayoutError("modules takes one list of names per stage, such as [['embed', 'blocks.0'], ['head']].")
    if num_stages not in (None, len(modules)):
        raise LayoutError(f"num_stages is {num_stages}, but modules lists {len(modules)} stages. Leave num_stages out.")


def _place(pp_degree: int, num_stages: int | None, placement: Placement) -> list[int]:
    """The pipeline rank of each stage."""
    if not isinstance(pp_degree, int) or pp_degree < 1:
        raise LayoutError(f"pp_degree is {pp_degree!r}. It counts the pipeline's ranks, so give 1 or more.")
    if placement == "v":
        if num_stages not in (None, 2 * pp_degree):
            raise LayoutError(
                f"A V placement puts two stages on each rank, so {pp_degree} ranks need {2 * pp_degree} stages, "
                f"not {num_stages}. Use that many, or placement='loop'."
            )
        return [*range(pp_degree), *reversed(range(pp_degree))]
    if placement != "loop":
        raise LayoutError(f"There is no placement {placement!r}. Use 'loop' or 'v'.")
    count = pp_degree if num_stages is None else num_stages
    if not isinstance(count, int) or count < 1 or count % pp_degree:
        raise LayoutError(
            f"{count} stages cannot be dealt evenly to {pp_degree} pipeline ranks. Use a multiple of {pp_degree}."
        )
    return [index % pp_degree for index in range(count)]


def _balanced(model: nn.Module, num_stages: int) -> list[list[str]]:
    groups = _inseparable(model, ForwardOrder(model), num_stages, anything_crosses=False)
    return _joined(groups, balance([_count_parameters(model, group) for group in groups], num_stages))


def _joined(groups: Sequence[list[str]], runs: Sequence[range]) -> list[list[str]]:
    return [[name for position in run for name in groups[position]] for run in runs]


def _inseparable(model: nn.Module, order: ForwardOrder, num_stages: int, anything_crosses: bool) -> list[list[str]]:
    """The groups of units that stay together, of which there is at least one for each stage."""
    groups = _around_layers(model, order.units)
    if not groups:
        raise LayoutError(f"{type(model).__name__} has no parameters or buffers, so there is nothing to split.")
    if num_stages > len(groups):
        raise LayoutError(
            f"{num_stages} stages are more than the {len(groups)} layer{'s' * (len(groups) > 1)} of "
            f"{type(model).__name__}. Use at most {len(groups)}, or name each stage's modules yourself with "
            "modules=[[...], ...], where a stage may hold only the embedding or only the head."
        )
    if len(inseparable := order.merge_uncuttable(groups, anything_crosses)) >= num_stages:
        if not anything_crosses:
            _warn_if_lopsided(model, inseparable, order.merge_uncuttable(groups, True), num_stages)
        return inseparable
    return groups


def _warn_if_lopsided(model: nn.Module, groups: list[list[str]], finer: list[list[str]], num_stages: int) -> None:
    def largest_stage(groups: list[list[str]]) -> int:
        sizes = [_count_parameters(model, group) for group in groups]
        return max(sum(sizes[run.start : run.stop]) for run in balance(sizes, num_stages))

    if len(finer) > len(groups) and (ratio := largest_stage(groups) / largest_stage(finer)) > 1.25:
        logger.warning(
            "The forward of %s carries values that split_model cannot send, so its largest stage is %.1f times as "
            "large as it need be. A stagewise.Pipeline that is given no layout can cut it evenly.",
            type(model).__name__,
            ratio,
        )


def _around_layers(model: nn.Module, units: Sequence[Unit]) -> list[list[str]]:
    """Group the units that stay together: each layer with what follows it, the first with what precedes it too."""
    layers = [position for position, unit in enumerate(units) if unit.is_layer]
    if len(layers) > 1 and is_norm(attrgetter(units[layers[-2]].name)(model)):
        layers.pop()  # With no stack, the head counts as a layer; it still belongs with the final norm.
    starts = [0, *layers[1:]] if units else []
    return [[unit.name for unit in units[a:b]] for a, b in zip(starts, [*starts[1:], len(units)], strict=False)]


def _count_parameters(model: nn.Module, names: Sequence[str]) -> int:
    held = [attrgetter(name)(model) for name in names]
    tensors = {p for unit in held for p in (unit.parameters() if isinstance(unit, nn.Module) else [unit])}
    return sum(0 if nn.parameter.is_lazy(tensor) else tensor.numel() for tensor in tensors)
