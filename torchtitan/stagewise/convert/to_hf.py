"""A checkpoint of a torchtitan model as a folder that ``transformers`` loads, written a tensor at a time."""

import contextlib
import dataclasses
import os
from typing import Any, NamedTuple

import torch
from torchtitan.components.optimizer import build_optimizers_with_moe_load_balancing
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec

from stagewise import ConfigError
from stagewise.checkpoint import PathLike, Store
from stagewise.huggingface import CONFIG_FILE, SHARD_BYTES, TensorInfo, Written, main_dtype, write_model_folder
from stagewise.names import printable, summarize_names
from stagewise.pipeline import is_transformers_model
from stagewise.tools import (
    ExpectedKeys,
    Meter,
    Progress,
    StoredCheckpoint,
    export_folder,
    export_pretrained,
    has_transformers_names,
    match_stored_keys,
    open_step,
    read_tensor,
)
from torchtitan.stagewise.config import JobConfig, load_config
from torchtitan.stagewise.convert.assets import asset_files, find_vocabulary, tokenizer_details
from torchtitan.stagewise.convert.names import NameMapping
from torchtitan.stagewise.data import build_tokenizer
from torchtitan.stagewise.models.from_hf_config import hf_config, model_from_config
from torchtitan.stagewise.models.hf_repository import config_of
from torchtitan.stagewise.models.registry import PRETRAINED, model_from_record, model_record, resolve_model


class _Weight(NamedTuple):
    """One stored tensor, and what it becomes."""

    stored_as: str
    ours: str | None
    """Its torchtitan name; ``None`` if it has Hugging Face's already."""
    tensors: dict[str, TensorInfo]

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.tensors.values())


def export_to_hf(
    checkpoint: PathLike | Store,
    out: PathLike | Store,
    *,
    merge: bool = False,
    dtype: torch.dtype | None = None,
    config: PathLike | None = None,
    tokenizer: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress | None = None,
) -> Written:
    """As ``stagewise.tools.export_pretrained``, for torchtitan's models too. ``config`` may be a job's TOML file."""
    with open_step(checkpoint) as stored:
        if has_transformers_names(stored, config):
            options: dict[str, Any] = {"config": config, "tokenizer": tokenizer, "shard_bytes": shard_bytes}
            return export_pretrained(checkpoint, out, merge=merge, dtype=dtype, progress=progress, **options)
        folder = export_folder(stored, out)
        record, vocabulary = _model_of(stored, config, tokenizer)
        spec, args = model_from_record(record)
        mapping, notes = NameMapping(spec, args), list[str]()
        weights = _weights(stored, mapping, dtype)
        files = asset_files(hf_config(args, mapping.layout.shapes), main_dtype(weights), vocabulary, notes)
        meter = Meter(sum(weight.nbytes for weight in weights), progress)

        def compute(weight: _Weight) -> dict[str, torch.Tensor]:
            whole = read_tensor(stored, weight.stored_as)
            meter.advance(weight.nbytes)
            return mapping.to_hf(weight.ours, whole) if weight.ours else dict.fromkeys(weight.tensors, whole)

        return dataclasses.replace(write_model_folder(folder, weights, compute, files, shard_bytes), notes=notes)


def check_last_export(config: JobConfig, spec: TrainSpec, model_args: BaseModelArgs, model: torch.nn.Module) -> None:
    """Before a job starts: refuse the export that would fail after its last step."""
    settings = config.checkpoint
    if not (settings.enable and settings.last_save_in_hf) or settings.load_only or is_transformers_model(model):
        return
    pieces = NameMapping(spec, model_args).pieces
    biases = [name for name, theirs in pieces.items() if name.endswith("expert_bias") and not theirs]
    if biases and spec.build_optimizers_fn is build_optimizers_with_moe_load_balancing:  # Others leave them at zero.
        raise ConfigError(
            f"Hugging Face's model has no {summarize_names(biases)}, which this job trains. Turn "
            'checkpoint.last_save_in_hf off and export to a .pt file, or train with model.name = "transformers".'
        )


def _model_of(stored: StoredCheckpoint, config: PathLike | None, tokenizer: str | None) -> tuple[Any, str]:
    """The model's record, and the main file of its tokenizer, if one is known."""
    details = stored.contents.details
    vocabulary = find_vocabulary(tokenizer) if tokenizer else str((details.get("tokenizer") or [""])[0])
    if not tokenizer and os.path.isfile(vocabulary):
        fingerprints = {each.get("tokenizer_fingerprint") for each in (details, tokenizer_details(vocabulary))}
        if len(fingerprints - {None}) > 1:
            raise ConfigError(
                f"{printable(vocabulary)} has changed since {stored.store} was saved. Pass --tokenizer with the one "
                "that the model was trained with."
            )
    if config is None:
        if not isinstance(details.get("model"), dict):
            raise ConfigError(
                f"{stored.store} does not record its model. Pass --config with the job's TOML file or a {CONFIG_FILE}."
            )
        return details["model"], vocabulary
    location = os.fspath(config)
    if location.lower().endswith(".toml"):
        job = load_config(["--job.config_file", location])
        _, args = resolve_model(job)
        return model_record(job.model.name, job.model.flavor, args), vocabulary or str(build_tokenizer(job).files[0])
    name, args = model_from_config(config_of(location))
    with contextlib.suppress(ConfigError):
        vocabulary = vocabulary or find_vocabulary(location.removesuffix(CONFIG_FILE) or ".")
    return model_record(name, PRETRAINED, args), vocabulary


def _weights(stored: StoredCheckpoint, mapping: NameMapping, dtype: torch.dtype | None) -> list[_Weight]:
    """Match the checkpoint to the model under either library's names, and list each tied weight once."""
    layout, pieces = mapping.layout, mapping.pieces
    ours = ExpectedKeys(layout.shapes, layout.ties)
    theirs = ExpectedKeys(
        {name: shape for own in pieces.values() for name, shape in own.items()},
        tuple(tuple(piece for name in tie for piece in pieces[name]) for tie in layout.ties),
    )
    naming, keys = match_stored_keys(stored, (ours, theirs))
    weights, dropped = [], []
    for name, key in keys.items():
        entry = stored.contents.entries[key]
        if entry.dtype is None:
            continue
        wanted = dtype if dtype and entry.dtype.is_floating_point else entry.dtype
        shapes = pieces[name] if naming is ours else {name: entry.shape}
        if shapes:
            tensors = {piece: TensorInfo(wanted, shape) for piece, shape in shapes.items()}
            weights.append(_Weight(key, name if naming is ours else None, tensors))
        elif read_tensor(stored, key).any():
            dropped.append(key)
    if dropped:
        raise ConfigError(
            f"Hugging Face's model has no {summarize_names(dropped)}, so it would compute something else than the "
            'trained one. Export to a .pt file, or train with model.name = "transformers".'
        )
    return weights
