"""How the tensors in a model's files become those of its modules, and back, by transformers' own mappings.

Most tensors are only renamed. Those of a mixture of experts are stacked and concatenated, so each stored tensor is a
box of a module's tensor, and can be read or written alone. For any other conversion, transformers' own is run.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from stagewise.checkpoint.format.index import Shape
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.names import summarize_names

Shapes = Mapping[str, Shape]
Read = Callable[[str], torch.Tensor]

_COMPUTED_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.masked_bias$")


class Region(NamedTuple):
    """A box of the tensor that has this name in the model."""

    name: str
    offsets: Shape
    sizes: Shape

    @classmethod
    def whole(cls, name: str, shape: Shape) -> "Region":
        return cls(name, (0,) * len(shape), shape)

    def overlap(self, offsets: Shape, sizes: Shape) -> "Region | None":
        lows = tuple(map(max, self.offsets, offsets))
        highs = [min(a + m, b + n) for a, m, b, n in zip(self.offsets, self.sizes, offsets, sizes, strict=True)]
        common = tuple(high - low for low, high in zip(lows, highs, strict=True))
        return Region(self.name, lows, common) if min(common, default=1) > 0 else None

    def offsets_from(self, origin: Shape) -> Shape:
        return tuple(low - start for low, start in zip(self.offsets, origin, strict=True))


class Conversion(NamedTuple):
    """Stored tensors, and the regions of the model that they fill."""

    stored: dict[str, Shape]
    regions: tuple[Region, ...]
    direct: bool = True
    """Whether one stored tensor is one region, element for element."""
    stacked_dim: int | None = None
    """The dimension, of size 1, that a direct conversion's region has and its stored tensor has not."""


@dataclass
class KeyMatch:
    """How a set of stored tensors fills a model."""

    conversions: dict[str, list[Conversion]] = field(default_factory=dict)
    """By the name of each tensor that they fill."""
    shapes: dict[str, Shape] = field(default_factory=dict)
    """The shape that each of those tensors would have."""
    converters: dict[str, Callable[[Read], dict[str, torch.Tensor]]] = field(default_factory=dict)
    """For a name whose conversion is not direct, a function from a reader of stored tensors to all that it fills."""
    unused: list[str] = field(default_factory=list)

    def add(self, name: str, shape: Shape, conversions: list[Conversion]) -> None:
        if name in self.conversions:
            keys = [key for each in (*self.conversions[name], *conversions) for key in each.stored]
            raise IncompleteCheckpointError(f"{summarize_names(keys)} all stand for {name}. Remove the stale ones.")
        self.shapes[name], self.conversions[name] = shape, conversions


def renamed(key: str, name: str, shape: Shape) -> Conversion:
    """The conversion of a tensor that is stored as it is."""
    return Conversion({key: shape}, (Region.whole(name, shape),))


def match_keys(model: PreTrainedModel, names: Shapes, stored: Shapes) -> KeyMatch:
    """Decide as ``from_pretrained`` does where each stored tensor goes. ``model`` is whole, and on the meta device."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    ignored = re.compile("|".join((*_COMPUTED_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ()))))
    known, match = dict(names), KeyMatch()
    collected: dict[str, dict[str, list[str]]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if name not in known:
            match.unused += [] if ignored.search(name) else [key]
        elif pattern is None:
            match.add(name, stored[key], [renamed(key, name, stored[key])])
        else:
            collected.setdefault(name, {}).setdefault(pattern, []).append(key)

    for name, keys in collected.items():
        converter = converter_of[next(iter(keys))]
        if boxes := _as_boxes(name, converter, keys, stored):
            match.add(name, *boxes)
            continue
        convert = partial(_convert, model, name, converter, keys)
        inputs = {key: stored[key] for group in keys.values() for key in group}
        outputs = _output_shapes(convert, inputs)
        conversion = Conversion(inputs, tuple(Region.whole(*output) for output in outputs.items()), direct=False)
        for output, shape in outputs.items():
            match.add(output, shape, [conversion])
            match.converters[output] = convert
    return match


def conversions_to_store(model: PreTrainedModel, names: Shapes) -> list[Conversion]:
    """The tensors that ``save_pretrained`` would write for ``names``, known to load back as those."""
    meta = {name: torch.empty(shape, device="meta") for name, shape in names.items()}
    original_format = {key: tuple(tensor.shape) for key, tensor in revert_weight_conversion(model, meta).items()}
    # Not every mapping can be reversed. from_pretrained also reads the modules' own names.
    for stored in (original_format, names):
        match = match_keys(model, names, stored)
        if match.shapes == names and not match.unused:
            distinct = {id(each): each for name in names for each in match.conversions[name]}
            return list(distinct.values())
    lost = [name for name in names if match.shapes.get(name) != names[name]]
    raise ConfigError(f"transformers could not load {summarize_names(lost)} back under any name. Save a checkpoint.")


def to_stored(
    model: PreTrainedModel, conversion: Conversion, regions: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The stored tensors of a conversion, from the values of its regions."""
    if conversion.direct:
        return {key: regions[0].reshape(shape) for key, shape in conversion.stored.items()}
    tensors = {region.name: tensor for region, tensor in zip(conversion.regions, regions, strict=True)}
    stored = revert_weight_conversion(model, tensors)
    if {key: tuple(tensor.shape) for key, tensor in stored.items()} != conversion.stored:
        raise ConfigError(f"transformers cannot convert {summarize_names(tensors)} alone. Save a checkpoint.")
    return stored


def _as_boxes(
    name: str, converter: WeightConverter, keys: Mapping[str, list[str]], stored: Shapes
) -> tuple[Shape, list[Conversion]] | None:
    """The result's shape and each stored tensor's box in it, if the converter only stacks and concatenates."""
    operations: list[Any] = list(converter.operations)
    stack = operations.pop(0) if type(operations[0]) is MergeModulelist else None
    concatenate = operations.pop(0) if operations and type(operations[0]) is Concatenate else None
    groups = [keys[pattern] for pattern in converter.source_patterns if pattern in keys]
    if operations or len(converter.target_patterns) > 1 or (len(groups) > 1 and not concatenate):
        return None
    if not stack:
        groups = [[key] for group in groups for key in group]
    ndim = len(stored[groups[0][0]]) + bool(stack)
    stacked_dim, joined_dim = stack.dim % ndim if stack else None, concatenate.dim % ndim if concatenate else 0
    conversions, outlines, joined = [], set(), 0
    for group in groups:
        if len({stored[key] for key in group}) > 1 or len(stored[group[0]]) + bool(stack) != ndim:
            return None
        sizes, offsets = list(stored[group[0]]), [0] * ndim
        offsets[joined_dim] = joined
        if stacked_dim is not None:
            sizes.insert(stacked_dim, 1)
        for key in group:
            region = Region(name, tuple(offsets), tuple(sizes))
            conversions.append(Conversion({key: stored[key]}, (region,), stacked_dim=stacked_dim))
            offsets[stacked_dim or 0] += 1
        sizes[stacked_dim or 0] *= len(group)
        joined += sizes.pop(joined_dim)
        outlines.add(tuple(sizes))
    if len(outlines) > 1:
        return None
    return (*sizes[:joined_dim], joined, *sizes[joined_dim:]), conversions


def _convert(
    model: PreTrainedModel, name: str, converter: WeightConverter, keys: Mapping[str, list[str]], read: Read
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for pattern, group in keys.items():
        for key in group:
            converter.add_tensor(name, key, pattern, partial(read, key))  # type: ignore[arg-type]
    outputs = converter.convert(name, model=model, config=model.config)
    return {output: value[0] if isinstance(value, list) else value for output, value in outputs.items()}


def _output_shapes(convert: Callable[[Read], dict[str, torch.Tensor]], inputs: Shapes) -> dict[str, Shape]:
    try:
        outputs = convert(lambda key: torch.empty(inputs[key], device="meta"))
    except Exception as error:  # Whatever torch says of tensors that do not fit together.
        raise IncompleteCheckpointError(
            f"{summarize_names(inputs)} do not fit together, so the source lacks some of their kind or has other "
            f"shapes ({str(error).splitlines()[0]}). Check that its folder is complete."
        ) from error
    return {name: tuple(tensor.shape) for name, tensor in outputs.items()}
