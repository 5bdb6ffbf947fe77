"""Cutting a batch into microbatches, so that every entry stays with its rows."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from stagewise.errors import ConfigError
from stagewise.pipeline.autoforward.placeholder import PLAIN, tensors_in
from stagewise.training.media import media_of_rows

logger = logging.getLogger("stagewise")

Batch = dict[str, Any]

# These follow the positions, the packed sequences or the classes, whatever their length happens to equal.
_NOT_BY_ROW = ("cache_position", "logits_to_keep", "cu_seq_lens_q", "cu_seq_lens_k")
_BY_CLASS = ("pos_weight", "class_weight", "class_weights")
_ONE_FOR_EACH_ROW = ("label", "target", "weight", "_positions", "length")


class _Uncuttable(Exception):
    """It cannot be told which rows an entry belongs to."""


def main_input(batch: Mapping[str, Any], first_argument: str | None) -> torch.Tensor:
    """The entry whose first dimension counts the rows."""
    for name in ("input_ids", "inputs_embeds", first_argument, *batch):
        for tensor in tensors_in(batch.get(name or "")):
            if tensor.ndim:
                return tensor
    raise ConfigError(
        f"The batch has no tensor with rows, only {sorted(batch)}. Pass what the model takes, by keyword; "
        "a tokenizer gives tensors with return_tensors='pt'."
    )


def has_time_first(model: nn.Module) -> bool:
    """torch's attention and recurrent layers take that by default. transformers' models never expose it."""
    layers = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention | nn.RNNBase))
    return not hasattr(model, "save_pretrained") and not all(layer.batch_first for layer in layers)


def cut(batch: Batch, count: int, first_argument: str | None, config: Any, time_first: bool = False) -> list[Batch]:
    """At most ``count`` microbatches of nearly equal size. A batch that cannot be cut safely is one microbatch."""
    main = main_input(batch, first_argument)
    rows = len(main)
    _check_rows(batch, rows)
    count = min(count, rows)
    if count <= 1:
        return [batch] * count
    ends = [-(-rows * number // count) for number in range(count + 1)]
    groups = [range(start, stop) for start, stop in pairwise(ends)]
    try:
        if time_first:
            raise _Uncuttable("the model has layers with batch_first=False, so its rows may not be the first dimension")
        _check_answers(batch, main)
        media = media_of_rows(batch, config)
        if media is None:
            raise _Uncuttable("its images or sounds cannot be matched to their rows")
        return [_select(batch, main, media.offsets, group) for group in _joined(groups, media.padded_rows)]
    except _Uncuttable as reason:
        _say_once(str(reason))
        return [batch]


def _joined(groups: Sequence[range], padded_rows: set[int]) -> list[range]:
    """A group whose images are all padding joins its neighbour."""
    joined: list[range] = []
    for group in groups:
        if joined and (padded_rows.issuperset(group) or padded_rows.issuperset(joined[-1])):
            joined[-1] = range(joined[-1].start, group.stop)
        else:
            joined.append(group)
    return joined


def _select(batch: Batch, main: torch.Tensor, media: Mapping[str, Sequence[int]], rows: range) -> Batch:
    microbatch = {}
    for name, entry in batch.items():
        if name not in media:
            microbatch[name] = _rows_of(name, entry, main, rows)
        elif media[name][rows.start] < media[name][rows.stop]:
            microbatch[name] = entry[media[name][rows.start] : media[name][rows.stop]]
    return microbatch


def _rows_of(name: str, entry: Any, main: torch.Tensor, rows: range) -> Any:
    if isinstance(entry, PLAIN):
        return entry
    if isinstance(entry, torch.Tensor):
        if entry.ndim == 0 or name in _NOT_BY_ROW or (name in _BY_CLASS and entry.ndim == 1):
            return entry
        if name == "position_ids" and entry.ndim == 3 and entry.shape[1] == len(main):  # One plane for each axis.
            return entry[:, rows.start : rows.stop]
        may_follow_positions = entry.shape == main.shape[1:2] and not any(word in name for word in _ONE_FOR_EACH_ROW)
        if len(entry) == len(main) and not may_follow_positions:
            return entry[rows.start : rows.stop]
        if len(entry) == 1:
            return entry
    elif isinstance(entry, list) and len(entry) == len(main):
        return entry[rows.start : rows.stop]
    elif type(entry) is tuple:
        return tuple(_rows_of(name, each, main, rows) for each in entry)
    elif isinstance(entry, dict):
        return type(entry)(**{key: _rows_of(name, each, main, rows) for key, each in entry.items()})
    raise _Uncuttable(f"it cannot be told which rows {name!r} belongs to")


def _check_rows(batch: Batch, rows: int) -> None:
    for name in ("attention_mask", "labels", "decoder_input_ids"):
        entry = batch.get(name)
        if isinstance(entry, torch.Tensor) and entry.ndim and len(entry) != rows:
            is_flattened_or_shared = (
                entry.ndim == 1 and len(entry) % max(1, rows) == 0 if name == "labels" else len(entry) == 1
            )
            if not is_flattened_or_shared and "input_ids" in batch:
                raise ConfigError(f"The batch has {rows} rows, and its {name} has {len(entry)}. Give it one for each.")


def _check_answers(batch: Batch, main: torch.Tensor) -> None:
    """Question answering averages over the starts and over the ends that lie in the text, and adds the two means."""
    starts, ends = batch.get("start_positions"), batch.get("end_positions")
    if starts is not None and ends is not None and not torch.equal(starts < main.shape[1], ends < main.shape[1]):
        raise _Uncuttable("an answer in it begins inside the text and ends outside")


@cache
def _say_once(reason: str) -> None:
    logger.warning(
        "A batch runs as one microbatch, since %s. The result is right, but the stages wait for each other. "
        "To have them overlap, cut it yourself: forward_backward(microbatch, microbatch, ...).",
        reason,
    )
