"""Trimming the padding of a causal language model's batch, where that changes neither the loss nor a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagewise.pipeline.wrappers import without_peft
from stagewise.training.counting import IGNORED
from stagewise.training.microbatches import Batch
from stagewise.training.swept import is_swept, swept_classes

_BY_POSITION = ("input_ids", "attention_mask", "labels", "shift_labels", "position_ids")
_HARMLESS = ("use_cache", "return_dict", "num_items_in_batch", "fused_lm_head")
_SHORTEST = 2  # A forward of one position is a step of generation to some models.


def trimmable_sides(model: nn.Module) -> frozenset[str]:
    """Of ``"left"`` and ``"right"``: what the sweep has shown for its class, less what its own settings rule out."""
    base = without_peft(model)
    sides = swept_classes().get(type(base).__name__)
    if not sides or not is_swept(model):
        return frozenset()
    config = base.config.get_text_config(decoder=True)
    rope = repr(getattr(config, "rope_parameters", None))
    has_neftune = any(hasattr(module, "neftune_noise_alpha") for module in base.modules())
    # Sparse attention picks its keys by the length, or among equal scores as it happens to.
    picks_keys = any(name.startswith(("index", "keep_window")) for name in vars(config))
    is_sparse = picks_keys or getattr(config, "attention_type", None) == "block_sparse"
    follows_length = "dynamic" in rope or "longrope" in rope or has_neftune or is_sparse
    couples_rows = getattr(config, "output_router_logits", False)
    adapters = getattr(model, "peft_config", {}).values()
    adds_positions = any(each.is_prompt_learning or each.is_adaption_prompt for each in adapters)
    has_own_loss = "_loss_function" in vars(base)
    if follows_length or couples_rows or adds_positions or has_own_loss:
        return frozenset()
    # These count from the first position, in steps that are longer than the sweep's rows.
    has_chunks = not {"full_attention", "sliding_attention"}.issuperset(getattr(config, "layer_types", None) or ())
    scales_by_position = hasattr(config, "floor_scale") or hasattr(config, "log_scaling_alpha")
    return sides - ({"left"} if has_chunks or scales_by_position else set())


def needed_spans(batch: Batch, sides: frozenset[str]) -> list[range] | None:
    """For each row, the positions that it needs. ``None`` if nothing can be trimmed, or an entry is not understood."""
    tokens, mask = batch.get("input_ids"), batch.get("attention_mask")
    labels = batch.get("labels") if batch.get("shift_labels") is None else batch["shift_labels"]
    if not sides or not all(isinstance(each, torch.Tensor) and each.ndim == 2 for each in (tokens, mask, labels)):
        return None
    if not tokens.numel() or not all(_is_understood(name, entry, tokens.shape) for name, entry in batch.items()):  # type: ignore[union-attr]
        return None
    is_token, is_scored = mask.cpu() != 0, labels.cpu() != IGNORED  # type: ignore[union-attr]
    width = is_token.shape[1]
    # What a model computes at a padded position depends on the row's width, and a label may score just that.
    follows_a_token = torch.cat([is_token[:, :1], is_token[:, :-1]], 1)
    scores_padding = (is_scored & ~(is_token & follows_a_token)).any(1).tolist()
    starts = is_token.int().argmax(1).tolist()
    stops = (width - is_token.flip(1).int().argmax(1)).tolist()
    spans = []
    for start, stop, is_whole in zip(starts, stops, scores_padding, strict=True):
        start = start if "left" in sides and not is_whole else 0
        stop = stop if "right" in sides and not is_whole else width
        spans.append(range(max(0, min(start, stop - _SHORTEST)), min(width, max(stop, _SHORTEST))))
    return spans if any(len(span) < width for span in spans) else None


def trimmed(batch: Batch, rows: Sequence[int], spans: Sequence[range]) -> Batch:
    """These rows, with the positions that any of them needs. Each token keeps its position's number."""
    columns = slice(min(spans[row].start for row in rows), max(spans[row].stop for row in rows))
    if batch.get("position_ids") is None and any(span.start for span in spans):
        batch = batch | {"position_ids": torch.arange(batch["input_ids"].shape[1])[None]}
    microbatch = dict(batch)
    for name in _BY_POSITION:
        if (entry := batch.get(name)) is not None:
            microbatch[name] = entry.expand_as(batch["input_ids"])[list(rows), columns].contiguous()
    return microbatch


def _is_understood(name: str, entry: Any, shape: torch.Size) -> bool:
    if name in _BY_POSITION and isinstance(entry, torch.Tensor):
        return entry.shape == shape or (name == "position_ids" and entry.shape == (1, shape[1]))
    return entry is None or name in _HARMLESS
