"""The split: one module per stage, around the model's own tensors and under the model's own names."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NoReturn

import torch
from torch import nn

from stagewise.errors import LayoutError
from stagewise.names import summarize_names
from stagewise.pipeline.autoforward.meta_copy import MetaCopy
from stagewise.pipeline.autoforward.replay.stage_forward import ReplayingForward
from stagewise.pipeline.autoforward.run.stage_forward import StageForward
from stagewise.pipeline.autoforward.trace.example_inputs import Example, NoForward
from stagewise.pipeline.autoforward.trace.forward_plan import ForwardPlan, plan_forward
from stagewise.pipeline.emptied_buffers import notice_to_empty
from stagewise.pipeline.layout import Layout, Stage
from stagewise.pipeline.ownership import describe
from stagewise.pipeline.shared_memory import shared_memory
from stagewise.pipeline.structure import Copier, like
from stagewise.pipeline.units import children, has_forward, has_state, parents_of

_EXPORT = "On every rank, call Pipeline.save_pretrained(folder) or stagewise.save_pretrained(folder, model=parts)"
_WHOLE_MODEL_METHODS = {
    "save_pretrained": f"{_EXPORT}.",
    "push_to_hub": f"{_EXPORT}, and upload that folder with `hf upload`.",
    "generate": "On every rank, call generate() of a stagewise.Pipeline.",
    "resize_token_embeddings": "Pass vocab_size to Pipeline.from_pretrained(), or resize the model before the split.",
}


def split_model(
    model: nn.Module,
    layout: Layout,
    pp_rank: int,
    *,
    forward: Callable[..., Any] | Literal["own"] | None = None,
    example: Example | None = None,
) -> list[nn.Module]:
    """Return one part for each stage of ``pp_rank``, and leave ``model`` as it is.

    A part is an instance of the model's class, around the model's own tensors. The children of other stages are
    ``None``, or gone from their ``ModuleDict`` or ``Sequential``, so its ``state_dict()`` has the unsplit names.

    Args:
        forward: What a part does when it is called. By default, its stage's share of the model's forward; a forward
            that cannot be shared out is a ``LayoutError``. ``"own"`` leaves the forward alone, unchecked, for models
            that skip absent children themselves. A function is called as ``forward(part, stage, *inputs, **keywords)``.
        example: An input tensor, or a dict of the forward's arguments, if the default cannot guess one.
    """
    if not (forward is None or forward == "own" or callable(forward)):
        raise LayoutError(f"forward is {forward!r}. Leave it out, or pass 'own' or a callable(part, stage, *inputs).")
    _check_fit(model, layout, pp_rank)
    stage_of = _stage_of_unit(model, layout)
    if forward is None:
        stage_of = _without_helpers(model, stage_of)
        plan = _plan(model, stage_of, len(layout.stages), example)
    parts = _parts(model, layout, pp_rank, stage_of)
    for stage, part in zip(layout.stages_on(pp_rank), parts, strict=True):
        if callable(forward):
            part.forward = partial(forward, part, stage)
        elif forward is None:
            part.forward = StageForward(part, stage.index, plan, MetaCopy(model, stage_of)) if plan else _no_forward
    return parts


def split_for_replay(model: nn.Module, layout: Layout, pp_rank: int, whole: nn.Module) -> list[nn.Module]:
    """The parts of a ``Pipeline``. ``whole`` is a copy of the model with no memory."""
    _check_fit(model, layout, pp_rank)
    if not has_forward(model):
        raise LayoutError(f"{type(model).__name__} has no forward. Pass forward=callable(part, stage, *inputs).")
    if model._forward_pre_hooks or model._forward_hooks:
        raise LayoutError(
            f"{type(model).__name__} has a forward hook, which every stage would run. Move it to one of its modules."
        )
    stage_of = _without_helpers(model, _stage_of_unit(model, layout))
    parts = _parts(model, layout, pp_rank, stage_of)
    for stage, part in zip(layout.stages_on(pp_rank), parts, strict=True):
        part.forward = ReplayingForward(part, stage.index, stage_of, whole)
    return parts


def _parts(model: nn.Module, layout: Layout, pp_rank: int, stage_of: Mapping[str, int]) -> list[nn.Module]:
    parts: list[nn.Module] = []
    for stage in layout.stages_on(pp_rank):
        part = _part(model, stage, stage_of, taken={p for earlier in parts for p in earlier.parameters()})
        notice_to_empty(part)
        if len(layout.stages) > 1:
            _refuse_whole_model_methods(part, stage_of)
            refuse_stock_trainer(part)
        parts.append(part)
    return parts


def _refuse_whole_model_methods(part: nn.Module, stage_of: Mapping[str, int]) -> None:
    """A part, and each model of transformers or peft inside it, inherits methods that take it for the whole."""
    for path in parents_of(stage_of):
        module = part.get_submodule(path)
        for method, remedy in _WHOLE_MODEL_METHODS.items():
            if hasattr(module, method):
                vars(module)[method] = partial(_refuse, f"{method}() would see only this stage of the model. {remedy}")


class _StockTrainerRefusal:
    def __bool__(self) -> NoReturn:
        raise LayoutError(
            "transformers' Trainer would take this rank's stage for the whole model: the stages would read different "
            "batches, and a checkpoint would hold only one of them. Give the unsplit model, or its name, to "
            "stagewise.integrations.transformers.PipelineTrainer or stagewise.integrations.trl.PipelineSFTTrainer."
        )


def refuse_stock_trainer(stages: object) -> None:
    """The constructor of transformers' ``Trainer`` tests this flag of its model, and nothing else reads it."""
    flag = "is_distributed_loading_by_transformers"
    vars(stages)[flag] = vars(stages)[f"_{flag}"] = (
        _StockTrainerRefusal()
    )  # In its own models, the first is a property.


def _refuse(message: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise LayoutError(message)


def _part(model: nn.Module, stage: Stage, stage_of: Mapping[str, int], taken: set[nn.Parameter]) -> nn.Module:
    memory = shared_memory(model.parameters())
    views = {view for _, view in (*memory.aliases, *memory.transposes)}

    def share(tensor: torch.Tensor) -> torch.Tensor:
        if tensor in views:  # Each copy of a tie gets the whole gradient, so one memory would be stepped twice.
            return like(tensor, tensor.detach().clone(memory_format=torch.contiguous_format))
        # Schedules scale, and FSDP shards, each stage's parameters in turn: one in two stages would get it twice.
        return like(tensor, tensor.detach().clone()) if tensor in taken else tensor

    kept = {name for name, index in stage_of.items() if index == stage.index}
    return Copier(share).pruned(model, kept, parents_of(stage_of), elsewhere=stage_of)


def _stage_of_unit(model: nn.Module, layout: Layout) -> dict[str, int]:
    """The layout's names. A ``Sequential`` runs all it holds, so an entry left out goes with the unit before it."""
    stage_of = {name: stage.index for stage in layout.stages for name in stage.modules}
    parents = parents_of(stage_of)
    for path in sorted(parents):
        if isinstance(parent := model.get_submodule(path), nn.Sequential):
            prefix = f"{path}." if path else ""
            stage = min(index for unit, index in stage_of.items() if unit.startswith(prefix))
            for name in (prefix + entry for entry in children(parent)):
                if name in parents:
                    stage = max(index for unit, index in stage_of.items() if unit.startswith(f"{name}."))
                else:
                    stage = stage_of.setdefault(name, stage)
    return stage_of


def _without_helpers(model: nn.Module, stage_of: Mapping[str, int]) -> dict[str, int]:
    """A module with no state, such as a rotary embedding, stays on every stage even if the layout names it."""

    def is_helper(name: str) -> bool:
        unit, parent = attrgetter(name)(model), model.get_submodule(name.rpartition(".")[0])
        return isinstance(unit, nn.Module) and not has_state(unit) and not isinstance(parent, nn.Sequential)

    units = {name: index for name, index in stage_of.items() if not is_helper(name)}
    busy = set(units.values())
    return {name: index for name, index in stage_of.items() if name in units or index not in busy}


def _plan(model: nn.Module, stage_of: Mapping[str, int], count: int, example: Example | None) -> ForwardPlan | None:
    try:
        return plan_forward(model, stage_of, count, example) if has_forward(model) else None
    except NoForward:
        return None


def _no_forward(*args: Any, **kwargs: Any) -> NoReturn:
    raise LayoutError(
        "The model has no forward, so its parts can be saved and loaded but not run. "
        "Pass forward=callable(part, stage, *inputs) to split_model."
    )


def _check_fit(model: nn.Module, layout: Layout, pp_rank: int) -> None:
    if pp_rank not in range(layout.pp_degree):
        raise LayoutError(
            f"The layout has pipeline ranks 0 to {layout.pp_degree - 1}, and pp_rank is {pp_rank!r}. "
            "Pass this process's rank in the pipeline group, not its global rank."
        )
    actual = describe(model, layout.stages)
    changed = {key for key, _ in actual.shapes.items() ^ layout.shapes.items()}
    changed |= {key for tie in {*actual.ties, *actual.transposes} ^ {*layout.ties, *layout.transposes} for key in tie}
    if changed:
        raise LayoutError(
            f"The layout was planned for another model: {summarize_names(changed)} differ in name, shape or tying. "
            "Call plan_stages on the model as it is now."
        )
