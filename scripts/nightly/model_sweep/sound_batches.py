"""What a collator gives for each task on sound: waves or spectrograms of unequal length."""

from typing import Any

import torch

from scripts.nightly.model_sweep import batches
from scripts.nightly.model_sweep.batches import IGNORED, ROWS, Batch, arguments_of, mask_of, setting

SAMPLES, FRAMES = (8000, 5000, 7000, 4000), (100, 64, 88, 48)
SOUNDS_BY_ROW = (2, 1, 0, 1)
_MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask")
_BINS = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "d_model")


def sounds(model: Any) -> tuple[str, torch.Tensor, Any]:
    """The entry's name, a sound for each row, and their mask."""
    config, arguments = model.config, arguments_of(model)
    if config.model_type == "audio-spectrogram-transformer":
        return "input_values", torch.randn(ROWS, config.max_length, config.num_mel_bins), None
    if "input_values" in arguments:
        mask = mask_of(SAMPLES)
        waves = torch.randn(mask.shape) * mask
        return "input_values", waves[:, None] if "padding_mask" in arguments else waves, mask.long()
    bins, mask = setting(config, *_BINS), mask_of(FRAMES)
    if config.model_type == "granite_speech5_ctc":  # These two stack their frames.
        bins *= 4
    if config.model_type == "fun_asr_nano":
        bins *= config.audio_config.num_stacked_frames
    if config.model_type in ("glmasr", "qwen3_asr"):
        return "input_features", torch.randn(ROWS, bins, max(FRAMES)) * mask[:, None], mask.long()
    if setting(config, "num_mel_bins") and (positions := setting(config, "max_source_positions")):  # As in Whisper.
        mask = mask_of([frames * 2 * positions // max(FRAMES) for frames in FRAMES])
        return "input_features", torch.randn(ROWS, bins, 2 * positions) * mask[:, None], mask.long()
    return "input_features", torch.randn(*mask.shape, bins) * mask[..., None], mask.long()


def speech(model: Any) -> Batch:
    name, values, mask = sounds(model)
    if mask is None:
        return {name: values}
    return {name: values} | dict.fromkeys(arguments_of(model) & {"attention_mask", "padding_mask"}, mask)


def classification(model: Any) -> Batch:
    return speech(model) | {"labels": batches.classes()}


def ctc(model: Any) -> Batch:
    """Those that pad their labels with a token of their own ignore no -100."""
    labels = batches.targets()
    has_wave = "attention_mask" in arguments_of(model) and hasattr(model.config, "ctc_zero_infinity")
    is_wav2vec = has_wave and not model.config.sub_configs
    return speech(model) | {"labels": labels if is_wav2vec else labels.masked_fill(labels == IGNORED, 0)}


def seq2seq(model: Any) -> Batch:
    """The auto classes of both tasks hold encoder-decoders, and language models that take sounds among their tokens."""
    config, arguments = model.config, arguments_of(model)
    has_sound = not arguments.isdisjoint({"input_values", "input_features"})
    if "decoder_input_ids" in arguments:
        batch = (speech(model) if has_sound else batches.text(model)) | {"labels": batches.targets()}
        if config.model_type == "fsmt":  # It does not make them from the labels.
            batch["decoder_input_ids"] = batch["labels"].clamp(min=0).roll(1, 1)
        return batch
    if not has_sound:
        return batches.causal_lm(model)
    name, values, mask = sounds(model)
    entries = {name: values} | {key: mask for key in _MASKS if key in arguments}
    if config.model_type.startswith("granite_speech"):  # Its mask is over the tokens, and optional.
        del entries["input_features_mask"]
    counts = []
    for number in range(ROWS):
        one = {key: entry[number : number + 1] for key, entry in entries.items()}
        if config.model_type == "qwen2_audio":
            counts.append((int(mask[number].sum()) + 1) // 4)
        else:
            counts.append(batches.tokens_for(model, "get_audio_features", one))
    return batches.text_around(model, "audio", batches.by_row(counts, SOUNDS_BY_ROW)) | entries
