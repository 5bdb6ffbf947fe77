"""From stages to a full layout, with the checks that give each name exactly one owner."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stagewise.errors import LayoutError
from stagewise.names import suggest, summarize_names
from stagewise.pipeline.layout import Layout, Stage
from stagewise.pipeline.shared_memory import shared_memory
from stagewise.pipeline.units import parents_of
from stagewise.pipeline.wrappers import canonical_names


def describe(model: nn.Module, stages: Sequence[Stage]) -> Layout:
    """Return the layout of ``model`` on ``stages``, or raise unless each key has one owner or is shared."""
    check_names(model, [name for stage in stages for name in stage.modules])
    _check_named_once(stages)
    state = named_state(model)
    shapes = {key: tuple(value.shape) if isinstance(value, torch.Tensor) else None for key, value in state.items()}
    layout = _with_ties(Layout(tuple(stages), shapes), state)
    parents = parents_of(name for stage in stages for name in stage.modules)
    unowned = [key for key in state if layout.owner(key) is None]
    orphans = [k for k in unowned if isinstance(state[k], nn.Parameter) or k.rpartition(".")[0] not in parents]
    if orphans:
        raise _left_out(orphans, parents, stages)
    return replace(layout, shared=tuple(unowned))


def named_state(model: nn.Module) -> dict[str, Any]:
    """The model's live tensors and extra state, under their unwrapped names."""
    canonical = canonical_names(model)
    state = {canonical(key): value for key, value in model.state_dict(keep_vars=True).items()}
    if lazy := [key for key, value in state.items() if nn.parameter.is_lazy(value)]:
        raise LayoutError(f"{summarize_names(lazy)} have no shape yet. Run the model once, then plan its stages.")
    return state


def check_names(model: nn.Module, names: Sequence[str]) -> None:
    """Raise unless each name is a submodule or a parameter of ``model``."""
    canonical = canonical_names(model)
    for name in names:
        if not isinstance(name, str):
            raise LayoutError(f"A stage lists {name!r}, which is no name. Write dotted names, such as 'layers.0'.")
        if canonical(name) != name:
            raise LayoutError(
                f"{name!r} lies inside a wrapper (torch.compile, activation checkpointing or DDP). "
                "Split the plain model, then wrap each part."
            )
        if not _exists(model, name):
            raise _unknown(model, name)


def _exists(model: nn.Module, name: str) -> bool:
    *path, last = name.split(".")
    for piece in path:
        if (child := model._modules.get(piece)) is None:
            return False
        model = child
    return model._modules.get(last) is not None or model._parameters.get(last) is not None


def _unknown(model: nn.Module, name: str) -> LayoutError:
    if name in dict(model.named_buffers(remove_duplicate=False)):
        return LayoutError(f"{name!r} is a buffer, and the buffers of a split parent go to every stage. Leave it out.")
    known = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    known += [path for path, _ in model.named_parameters(remove_duplicate=False)]
    hint = suggest(name, [path for path in known if path.endswith(f".{name}")]) or suggest(name, known)
    return LayoutError(
        f"{type(model).__name__} has no module or parameter named {name!r}.{hint} "
        "stage_units(model) lists the names that a stage can hold."
    )


def _check_named_once(stages: Sequence[Stage]) -> None:
    holder: dict[str, int] = {}
    for stage in stages:
        if not stage.modules:
            raise LayoutError(f"Stage {stage.index} holds nothing. Give it a module, or use fewer stages.")
        for name in stage.modules:
            if name in holder:
                raise LayoutError(
                    f"{name!r} is named twice, by stage {holder[name]} and by stage {stage.index}. Name it once; "
                    "a module with no weights can be left out, and then stays on every stage."
                )
            holder[name] = stage.index
    for name, index in holder.items():
        if outer := next((parent for parent in parents_of([name]) if parent in holder), None):
            raise LayoutError(
                f"{name!r} is named twice: by stage {index}, and as a part of {outer!r} by stage {holder[outer]}. "
                f"Name either {outer!r} or its children."
            )


def _left_out(keys: Sequence[str], parents: set[str], stages: Sequence[Stage]) -> LayoutError:
    def outermost(name: str) -> str:
        while (parent := name.rpartition(".")[0]) not in parents:
            name = parent
        return name

    missing = list(dict.fromkeys(map(outermost, keys)))
    return LayoutError(
        f"No stage holds {summarize_names(keys)}, so {'it' if len(keys) == 1 else 'they'} would be neither trained "
        f"nor saved. Add {summarize_names(missing)} to one of the {len(stages)} stages."
    )


def _with_ties(layout: Layout, state: dict[str, Any]) -> Layout:
    memory = shared_memory(state.values())
    original_of = {id(alias): id(original) for original, alias in memory.aliases}
    keys_of: dict[int, list[str]] = defaultdict(list)
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            keys_of[original_of.get(id(value), id(value))].append(key)
    for pair in memory.overlaps:
        keys = [key for parameter in pair for key in keys_of[id(parameter)]]
        if len(set(map(layout.owner, keys))) > 1 and any(parameter.requires_grad for parameter in pair):
            raise LayoutError(
                f"{summarize_names(keys)} share memory, and neither is the other or its transpose, so on different "
                "stages they would drift apart. Put them on one stage, or make them one parameter."
            )
    ties = tuple(tuple(keys) for keys in keys_of.values() if len(keys) > 1)
    transposes = tuple((keys_of[id(first)][0], keys_of[id(second)][0]) for first, second in memory.transposes)
    return replace(layout, ties=ties, transposes=transposes)
