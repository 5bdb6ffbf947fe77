"""What a collator gives for each task on text: rows of unequal length, with unequal numbers of labels."""

import copy
import inspect
from itertools import islice
from typing import Any

import torch

from scripts.nightly.model_sweep.configs import FIRST_SPECIAL_TOKEN

Batch = dict[str, Any]

LENGTHS, TARGET_LENGTHS, IGNORED = (12, 5, 9, 7), (3, 4, 7, 2), -100
ROWS, CLASSES = len(LENGTHS), 3


def arguments_of(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def mask_of(lengths: Any) -> torch.Tensor:
    lengths = torch.as_tensor(lengths)
    return torch.arange(int(lengths.max())) < lengths[:, None]


def words(*shape: int) -> torch.Tensor:
    return torch.randint(3, FIRST_SPECIAL_TOKEN, shape)


def classes() -> torch.Tensor:
    return torch.arange(ROWS) % CLASSES


def targets() -> torch.Tensor:
    return words(ROWS, max(TARGET_LENGTHS)).masked_fill(~mask_of(TARGET_LENGTHS), IGNORED)


def text(model: Any) -> Batch:
    mask = mask_of(LENGTHS)
    tokens = words(*mask.shape) * mask
    tokens[torch.arange(ROWS), torch.tensor(LENGTHS) - 1] = 2  # BART and T5 classify by the end token.
    batch = {"input_ids": tokens, "attention_mask": mask.long()}
    arguments = arguments_of(model)
    if "bbox" in arguments:
        batch["bbox"] = torch.randint(0, 100, (*mask.shape, 4)).sort().values
    if "global_attention_mask" in arguments:
        batch["global_attention_mask"] = (torch.arange(mask.shape[1]) < 2).repeat(ROWS, 1).long()
    if "visual_feats" in arguments:
        batch["visual_feats"] = torch.randn(ROWS, 3, model.config.visual_feat_dim)
        batch["visual_pos"] = torch.rand(ROWS, 3, model.config.visual_pos_dim)
    return batch


def causal_lm(model: Any) -> Batch:
    batch = text(model)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
    labels[2, :3] = IGNORED  # A prompt.
    if model.config.model_type == "git":  # Its loss takes for granted that an image comes first.
        batch["pixel_values"] = torch.randn(ROWS, 3, *[model.config.vision_config.image_size] * 2)
    return batch | {"labels": labels}


def padded_on(side: str) -> Batch:
    """For a causal language model: rows that are longer than its windows and chunks, each with a prompt."""
    mask = mask_of([30, 6, 19, 11])
    is_scored = mask & (torch.arange(mask.shape[1]) >= 2)
    if side == "left":
        mask, is_scored = mask.flip(1), mask.flip(1).cumsum(1) > 2
    mask, is_scored = (
        torch.nn.functional.pad(each, (3, 0) if side == "left" else (0, 3)) for each in (mask, is_scored)
    )
    tokens = words(*mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~is_scored, IGNORED)}


def masked_lm(model: Any) -> Batch:
    batch = text(model)
    if model.config.is_encoder_decoder:
        return batch | {"labels": targets()}
    is_scored = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    is_scored[0, 1:9:2] = is_scored[1, 2] = is_scored[3, :2] = True  # The third row has no label.
    return batch | {"labels": words(*is_scored.shape).masked_fill(~is_scored, IGNORED)}


def sequence_classification(model: Any) -> Batch:
    return text(model) | {"labels": classes()}


def regression(model: Any) -> Batch:
    return text(model) | {"labels": torch.randn(ROWS)}


def token_classification(model: Any) -> Batch:
    batch = text(model)
    labels = torch.randint(CLASSES, batch["input_ids"].shape).masked_fill(batch["attention_mask"] == 0, IGNORED)
    labels[0, ::3] = IGNORED  # The later pieces of words.
    return batch | {"labels": labels}


def question_answering(model: Any) -> Batch:
    """The second row's answer lies beyond the text, so it does not count."""
    if "start_positions" not in arguments_of(model):  # It picks one of a fixed set of answers.
        return sequence_classification(model)
    return text(model) | {"start_positions": torch.tensor([3, 40, 0, 2]), "end_positions": torch.tensor([8, 44, 0, 5])}


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of ``names`` that ``config`` has, or else one of the configs in it."""
    for name in names:
        if getattr(config, name, None) is not None:
            return getattr(config, name)
    for inner in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        if (found := setting(inner, *names)) is not None:
            return found
    return default


def tokens_for(model: Any, encoder: str, inputs: Batch) -> int:
    """The number of tokens that one image or sound takes the place of, by the model's own method ``encoder``."""
    *_, owner = (module for module in model.modules() if hasattr(module, encoder))
    method = getattr(owner, encoder)
    taken = inspect.signature(method).parameters
    with torch.no_grad():
        output = copy.deepcopy(method)(**{name: entry for name, entry in inputs.items() if name in taken})
    features = getattr(output, "pooler_output", output)
    features = [features] if isinstance(features, torch.Tensor) else features
    return sum(each.shape[:-1].numel() for each in features)


def text_around(model: Any, modality: str, tokens_by_row: list[list[int]]) -> Batch:
    """Rows with the modality's token in the places of their items, which take these numbers of tokens."""
    config = model.config
    token = setting(config, f"{modality}_token_id", f"{modality}_token_index")
    start = setting(config, "vision_start_token_id", "image_start_token_id", default=3)
    rows = []
    for counts, length in zip(tokens_by_row, TARGET_LENGTHS, strict=True):
        row = words(2).tolist()
        for count in counts:
            row += [start, *[token] * count, 4]
        rows.append(torch.tensor(row + words(length).tolist()))
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    is_word = (tokens > 0) & (tokens < FIRST_SPECIAL_TOKEN)
    batch = {
        "input_ids": tokens,
        "attention_mask": (tokens > 0).long(),
        "labels": tokens.masked_fill(~is_word, IGNORED),
    }
    for name in arguments_of(model) & {"token_type_ids", "mm_token_type_ids"}:
        batch[name] = (tokens == token).long() * (modality == "image")
    return batch | {"labels": targets()} if config.is_encoder_decoder else batch


def by_row(items: list[Any], counts: tuple[int, ...]) -> list[list[Any]]:
    remaining = iter(items)
    return [list(islice(remaining, count)) for count in counts]
