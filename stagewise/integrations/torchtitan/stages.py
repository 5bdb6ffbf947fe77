"""Upstream decides what each stage holds, and ``split_model`` makes the parts."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from torch import nn
from torch.distributed.pipelining.schedules import ScheduleDualPipeV, ScheduleZBVZeroBubble, get_schedule_class
from torchtitan.distributed import pipeline_parallel as upstream

from stagewise import Layout, plan_stages, split_model
from stagewise.pipeline import Placement


class NameKeepingSplit:
    """Upstream has no hook for the split alone, and a model's own ``pipeline()`` must still run."""

    def __init__(self) -> None:
        self.layout: Layout | None = None
        self._build_stages = upstream._pipeline_module_split  # type: ignore[attr-defined]  # mypy sees 0.2.2.

    @contextlib.contextmanager
    def in_place_of_upstreams(self) -> Iterator[None]:
        with mock.patch.object(upstream, "_pipeline_module_split", self._split):
            yield

    def _split(
        self, model: nn.Module, mesh: Any, schedule: str, device: Any, modules: Sequence[Sequence[str]], **options: Any
    ) -> Any:
        is_v = get_schedule_class(schedule) in (ScheduleZBVZeroBubble, ScheduleDualPipeV)
        placement: Placement = "v" if is_v else "loop"
        self.layout = plan_stages(model, mesh.size(), placement=placement, modules=modules)
        parts = split_model(model, self.layout, mesh.get_local_rank(), forward="own")
        for part in parts:
            _close_gaps_in_lists(part)
            _untie_embeddings(part, model)
        with mock.patch.object(upstream, "_split_module", side_effect=parts):
            return self._build_stages(model, mesh, schedule, device, modules, **options)


class _ByPosition:
    """As in upstream's renumbered list, an index counts the stage's own layers."""

    def __getitem__(self: Any, index: Any) -> Any:
        return list(self)[index]


def _close_gaps_in_lists(part: nn.Module) -> None:
    """A forward that was written for upstream expects no ``None`` in a list. The layers keep their names."""
    for layers in [module for module in part.modules() if isinstance(module, nn.ModuleList)]:
        if absent := [number for number, layer in enumerate(layers) if layer is None]:
            for number in absent:
                delattr(layers, str(number))
            layers.__class__ = type(type(layers).__name__, (_ByPosition, type(layers)), {})


def _untie_embeddings(part: Any, model: Any) -> None:
    """Upstream's decoder would tie again, on a stage with only one of the two. ``TiedWeights`` takes over."""
    if getattr(part, "enable_weight_tying", False):
        part.enable_weight_tying = False
        if part.tok_embeddings is not None:  # A tied embedding is left for the head's initializer to fill.
            part.tok_embeddings._param_init = model.lm_head._param_init
