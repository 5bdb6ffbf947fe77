"""Which rows of a batch its images, videos and sounds belong to, where transformers lists them apart from the rows."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch

# For each modality, the words in the names of its entries. An entry goes to the first that fits.
_WORDS = {
    "video": ("video", "second_per_grid"),
    "audio": ("audio", "input_features", "feature_attention_mask", "input_values"),
    "image": ("image", "pixel", "num_crops", "aspect_ratio", "spatial_shapes"),
}


def media_of_rows(batch: Mapping[str, Any], config: Any) -> dict[str, list[int]] | None:
    """For each such entry, where each row's share of it begins, and its length last. ``None`` if that is in doubt.

    A row has its modality's token in the place of each item, so the tokens tell how the items are shared out.
    """
    tokens, offsets = batch.get("input_ids"), {}
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2:
        return {}
    others = {name: entry for name, entry in batch.items() if isinstance(entry, torch.Tensor | list)}
    others = {name: entry for name, entry in others.items() if getattr(entry, "shape", None) not in (tokens.shape, ())}
    for modality, words in _WORDS.items():
        entries = {name: others.pop(name) for name in list(others) if any(word in name for word in words)}
        token = getattr(config, f"{modality}_token_id", None) or getattr(config, f"{modality}_token_index", None)
        if entries and isinstance(token, int):
            found = _share_out(entries, tokens.cpu() == token)
            if found is None:
                return None
            offsets |= found
    return offsets


def _share_out(entries: Mapping[str, Any], places: torch.Tensor) -> dict[str, list[int]] | None:
    tokens = places.sum(1)
    grid = next((entry for name, entry in entries.items() if "grid" in name and getattr(entry, "ndim", 0) == 2), None)
    if grid is not None:
        return _by_grid(entries, grid.prod(1).tolist(), tokens.tolist())
    lengths = {len(entry) for entry in entries.values()}
    if len(lengths) > 1:
        return None
    (items,) = lengths
    runs = (places & ~places.roll(1, 1)).sum(1) + (places[:, 0] & places[:, -1])
    if items == len(places) and (tokens.all() or not tokens.any()):
        counts = [1] * items
    elif items == len(places) and any(getattr(entry, "ndim", 0) > 4 for entry in entries.values()):
        return None  # One image for each of the rows that have any, or for each row its images and padding.
    elif runs.sum() == items:
        counts = runs.tolist()
    elif len(entries) == 1 and tokens.any() and not (tokens * items % tokens.sum()).any():  # All of one size.
        counts = (tokens * items // tokens.sum()).tolist()
    else:
        return None
    return {name: [0, *accumulate(counts)] for name in entries}


def _by_grid(entries: Mapping[str, Any], patches: list[int], tokens: list[int]) -> dict[str, list[int]] | None:
    """The patches of all items lie end to end, and a fixed number of them makes a token."""
    starts = [0, *accumulate(patches)]
    if not sum(tokens) or starts[-1] % sum(tokens):
        return None
    by_patch = [starts[-1] // sum(tokens) * count for count in (0, *accumulate(tokens))]
    if not set(by_patch) <= set(starts):
        return None
    by_length = {starts[-1]: by_patch, len(patches): [starts.index(start) for start in by_patch]}
    if not all(len(entry) in by_length for entry in entries.values()):
        return None
    return {name: by_length[len(entry)] for name, entry in entries.items()}
