"""What a collator gives for each task on images, in the form that each family's processor has."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from scripts.nightly.model_sweep import batches
from scripts.nightly.model_sweep.batches import ROWS, Batch, arguments_of, mask_of, setting
from scripts.nightly.model_sweep.configs import PATCH, PATCHES_A_SIDE

IMAGES_BY_ROW = (2, 1, 0, 1)
"""As many images as rows, so a cut by rows would go through, and be wrong. The second microbatch has none."""
GRIDS = ((4, 4), (2, 4), (4, 2), (4, 2))
"""Each image's height and width in patches, for the models that take several sizes."""


def pixels(model: Any, count: int) -> torch.Tensor:
    size = setting(_vision_config(model), "image_size", default=64)
    return torch.randn(count, 3, *([size] * 2 if isinstance(size, int) else size))


def classification(model: Any) -> Batch:
    arguments, labels = arguments_of(model), {"labels": batches.classes()}
    if "spatial_shapes" in arguments:
        return _joined([_image(model, grid) for grid in GRIDS]) | labels
    if "pixel_values" not in arguments and "input_ids" in arguments:  # ImageGPT's pixels are tokens.
        return {"input_ids": batches.words(ROWS, 16)} | labels
    return {"pixel_values": pixels(model, ROWS)} | labels


def image_text_to_text(model: Any) -> Batch:
    arguments = arguments_of(model)
    if "flattened_patches" in arguments and "input_ids" not in arguments:
        return _screenshots(model) | {"labels": batches.targets()}
    if "pixel_values" not in arguments:
        return batches.causal_lm(model)
    if "image_attention_mask" in arguments:  # The text of Idefics attends to its row's images.
        batch = batches.causal_lm(model) | {"pixel_values": _padded_by_row(pixels(model, sum(IMAGES_BY_ROW)))}
        return batch | {"image_attention_mask": mask_of(IMAGES_BY_ROW)[:, None] & batch["attention_mask"][..., None]}
    if "cross_attention_mask" in arguments:
        return _attended_to(model)
    if setting(model.config, "image_token_id", "image_token_index") is None or hasattr(model, "qformer"):
        return _one_for_each_row(model)
    images = [_image(model, grid) for grid in GRIDS]
    counts = [batches.tokens_for(model, "get_image_features", image) for image in images]
    batch = batches.text_around(model, "image", batches.by_row(counts, IMAGES_BY_ROW)) | _joined(images)
    if _has_images_by_row(model):
        batch["pixel_values"] = _padded_by_row(batch["pixel_values"][:, 0])
    return batch


def _image(model: Any, grid: tuple[int, int]) -> Batch:
    """The entries for one image."""
    arguments, config, (height, width) = arguments_of(model), _vision_config(model), grid
    patch = 3 * PATCH * PATCH
    if "image_grid_thw" in arguments:
        frames = setting(config, "temporal_patch_size", "patch_temporal", default=1)
        image = {"pixel_values": torch.randn(height * width, frames * patch)}
        if model.config.model_type in ("kimi_k25", "paddleocr_vl"):
            image["pixel_values"] = image["pixel_values"][:, :patch].unflatten(1, (3, PATCH, PATCH))
        if "image_merge_sizes" in arguments:
            image["image_merge_sizes"] = torch.tensor([2])
        return image | {"image_grid_thw": torch.tensor([[1, height, width]])}
    mask = torch.arange(PATCHES_A_SIDE**2)[None] < height * width
    if "spatial_shapes" in arguments:
        shapes = {"spatial_shapes": torch.tensor([grid]), "pixel_attention_mask": mask.long()}
        return {"pixel_values": torch.randn(*mask.shape, patch), **shapes}
    if "image_position_ids" in arguments:
        places = torch.full((*mask.shape, 2), -1)
        places[mask] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
        return {"pixel_values": torch.rand(*mask.shape, patch), "image_position_ids": places}
    if "high_res_pixel_values" in arguments:
        return {"pixel_values": pixels(model, 1), "high_res_pixel_values": pixels(model, 1)}
    sizes = torch.tensor([grid]) * PATCH
    if hasattr(model.config, "image_grid_pinpoints"):  # The whole image, and its tiles.
        return {"pixel_values": pixels(model, 3)[None], "image_sizes": sizes}
    if config.model_type == "pixtral":
        return {"pixel_values": pixels(model, 1), "image_sizes": sizes}
    return {"pixel_values": pixels(model, 1)[None] if _has_images_by_row(model) else pixels(model, 1)}


def _one_for_each_row(model: Any) -> Batch:
    arguments, images = arguments_of(model), {"pixel_values": pixels(model, ROWS)}
    if "input_ids" not in arguments:
        return images | {"labels": batches.targets()}
    if hasattr(model, "qformer"):
        batch = batches.text_around(model, "image", [[model.config.num_query_tokens]] * ROWS)
        return (
            batch | images | ({"qformer_input_ids": batches.words(ROWS, 3)} if "qformer_input_ids" in arguments else {})
        )
    batch = batches.causal_lm(model) | images
    if "image_embeds_position_mask" in arguments:
        places = torch.arange(batch["input_ids"].shape[1]) < model.config.latent_query_num
        batch["image_embeds_position_mask"] = places.repeat(ROWS, 1).long()
    return batch | {"labels": batches.targets()} if model.config.is_encoder_decoder else batch


def _attended_to(model: Any) -> Batch:
    """Mllama's text attends to the tiles of each row's images."""
    batch = batches.text_around(model, "image", [[1] * count for count in IMAGES_BY_ROW])
    tiles, is_image = model.config.vision_config.max_num_tiles, mask_of(IMAGES_BY_ROW).long()
    batch["pixel_values"] = _padded_by_row(torch.stack([pixels(model, tiles) for _ in range(sum(IMAGES_BY_ROW))]))
    batch["aspect_ratio_ids"], batch["aspect_ratio_mask"] = is_image, is_image[..., None].repeat(1, 1, tiles)
    batch["cross_attention_mask"] = batch["aspect_ratio_mask"][:, None].repeat(1, batch["input_ids"].shape[1], 1, 1)
    return batch


def _screenshots(model: Any) -> Batch:
    """Pix2Struct's patches each begin with their row and column."""
    mask = mask_of(batches.LENGTHS)
    patches = torch.randn(*mask.shape, model.config.vision_config.patch_embed_hidden_size)
    return {"flattened_patches": torch.cat([batches.words(*mask.shape, 2), patches], 2), "attention_mask": mask.float()}


def _has_images_by_row(model: Any) -> bool:
    """As in Idefics and SmolVLM, which pad each row's images with black ones."""
    return "pixel_attention_mask" in arguments_of(model) and "spatial_shapes" not in arguments_of(model)


def _padded_by_row(images: torch.Tensor) -> torch.Tensor:
    return pad_sequence(list(images.split(IMAGES_BY_ROW)), batch_first=True)


def _joined(images: list[Batch]) -> Batch:
    return {name: torch.cat([image[name] for image in images]) for name in images[0]}


def _vision_config(model: Any) -> Any:
    return setting(model.config, "vision_config", default=model.config)
