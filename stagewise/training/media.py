"""Which rows of a batch its images, videos and sounds belong to, where transformers lists them apart from the rows."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch

# For each modality, the words in the names of its entries. An entry goes to the first that fits.
_WORDS = {
    "video": ("video", "second_per_grid"),
    "audio": ("audio", "input_features", "feature_attention_mask", "input_values", "padding_mask"),
    "image": ("image", "pixel", "num_crops", "aspect_ratio", "spatial_shapes"),
}
_BY_ROW = re.compile("(shift_)?labels|position_ids|(cross_)?attention_mask|(decoder|qformer)_.*")


class Media(NamedTuple):
    offsets: dict[str, list[int]]
    """For each such entry, where each row's share of it begins, and its length last."""
    padded_rows: set[int]
    """The rows whose share is nothing but padding. Models cannot be given those alone."""


def media_of_rows(batch: Mapping[str, Any], config: Any) -> Media | None:
    """``None`` if it is in doubt.

    A row has its modality's token in the place of each item, so the tokens tell how the items are shared out.
    """
    tokens, media = batch.get("input_ids"), Media({}, set())
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2:
        return media
    others = {name: entry for name, entry in batch.items() if _may_list_items(name, entry, tokens)}
    for modality, words in _WORDS.items():
        entries = {name: others.pop(name) for name in list(others) if any(word in name for word in words)}
        token = getattr(config, f"{modality}_token_id", getattr(config, f"{modality}_token_index", None))
        if not entries or not isinstance(token, int):
            continue
        places = tokens.cpu() == token
        if padded_rows := _padded_rows(entries, places):
            media.padded_rows.update(padded_rows)
        elif (offsets := _share_out(entries, places)) is not None:
            media.offsets.update(offsets)
        else:
            return None
    # With as many items as rows, an entry of an unknown name may follow either.
    by_row = list(range(len(tokens) + 1))
    is_uneven = any(offsets[-1] == len(tokens) and offsets != by_row for offsets in media.offsets.values())
    return None if is_uneven and any(len(entry) == len(tokens) for entry in others.values()) else media


def _may_list_items(name: str, entry: Any, tokens: torch.Tensor) -> bool:
    if not isinstance(entry, torch.Tensor):
        return isinstance(entry, list)
    return entry.ndim > 0 and entry.shape != tokens.shape and not _BY_ROW.fullmatch(name)


def _padded_rows(entries: Mapping[str, Any], places: torch.Tensor) -> list[int]:
    """Idefics, SmolVLM and Mllama give each row as many images as any has, and fill them up with zeros."""
    pixels, is_without = entries.get("pixel_values"), ~places.any(1)
    if getattr(pixels, "ndim", 0) < 5 or any(len(entry) != len(places) for entry in entries.values()):
        return []
    is_padding = ~pixels.flatten(1).any(1).cpu()  # type: ignore[union-attr]
    return is_without.nonzero().flatten().tolist() if torch.equal(is_padding, is_without) else []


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
    has_tiles = any(getattr(entry, "ndim", 0) > 4 for entry in entries.values())
    if items == len(places) and (tokens.all() or not tokens.any()):
        counts = [1] * items
    elif items == len(places) and has_tiles and not any("sizes" in name for name in entries):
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
