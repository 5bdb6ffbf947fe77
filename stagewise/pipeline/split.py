"""The split: one module per stage, around the model's own tensors and under the model's own names."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from stagewise.errors import LayoutError
from stagewise.names import summarize_names
from stagewise.pipeline.layout import Layout, Stage
from stagewise.pipeline.ownership import describe
from stagewise.pipeline.structure import Copier, keep_modules, like
from stagewise.pipeline.units import parents_of

__all__ = ["keep_modules", "split_model"]


def split_model(
    model: nn.Module,
    layout: Layout,
    pp_rank: int,
    *,
    forward: Callable[..., Any] | Literal["own"] | None = None,
) -> list[nn.Module]:
    """Return one part for each stage of ``pp_rank``."""
    _check_fit(model, layout, pp_rank)
    names = {name for stage in layout.stages for name in stage.modules}
    parts: list[nn.Module] = []
    for stage in layout.stages_on(pp_rank):
        part = _part(model, stage, names, taken={p for earlier in parts for p in earlier.parameters()})
        if callable(forward):
            part.forward = partial(forward, part, stage)
        parts.append(part)
    return parts


def _part(model: nn.Module, stage: Stage, units: set[str], taken: set[nn.Parameter]) -> nn.Module:
    def share(tensor: torch.Tensor) -> torch.Tensor:
        # Schedules scale, and FSDP shards, each stage's parameters in turn: one in two stages would get it twice.
        return like(tensor, tensor.detach().clone()) if tensor in taken else tensor

    return Copier(share).pruned(model, set(stage.modules), parents_of(units), elsewhere=units)


def _check_fit(model: nn.Module, layout: Layout, pp_rank: int) -> None:
    if pp_rank not in range(layout.pp_degree):
        raise LayoutError(
            f"The layout has pipeline ranks 0 to {layout.pp_degree - 1}, and pp_rank is {pp_rank!r}. "
            "Pass this process's rank in the pipeline group, not its global rank."
        )
    actual = describe(model, layout.stages)
    changed = {key for key, _ in actual.shapes.items() ^ layout.shapes.items()}
    changed |= {key for tie in set(actual.ties) ^ set(layout.ties) for key in tie}
    if changed:
        raise LayoutError(
            f"The layout was planned for another model: {summarize_names(changed)} differ in name, shape or tying. "
            "Call plan_stages on the model as it is now."
        )
