"""Hugging Face weights into the stages of a torchtitan model, or into a new checkpoint."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec

from stagewise import ConfigError, IncompleteCheckpointError, Layout
from stagewise.checkpoint import PathLike, Store
from stagewise.huggingface import CONFIG_FILE, ModelConfig, SafetensorsFolder, Written, local_weights, read_json
from stagewise.names import printable, summarize_names
from stagewise.tools import Meter, Progress, Role, build_checkpoint, same_bits, unused_folder
from torchtitan.stagewise.convert.assets import tokenizer_details
from torchtitan.stagewise.convert.names import NameMapping
from torchtitan.stagewise.models.from_hf_config import model_from_hf
from torchtitan.stagewise.models.hf_repository import fetch_model
from torchtitan.stagewise.models.registry import PRETRAINED, model_from_record, model_record

_SCALE = "_scale_inv"
_COMPUTED = "rotary_emb.inv_freq"
_NO_TOKENIZER = "The model has no tokenizer. Give one to the job, and to export with --tokenizer."
_ONE_RANK = dict.fromkeys(("pp", "tp", "dp_shard", "dp_replicate", "cp", "ep"), 1)


@torch.no_grad()
def load_hf_weights(
    parts: Sequence[nn.Module],
    layout: Layout,
    spec: TrainSpec,
    model_args: BaseModelArgs,
    name_or_folder: PathLike,
    quantized: bool = False,
) -> None:
    """Fill this rank's stages, with no collective. The names are checked against the whole model first."""
    weights = _Weights(fetch_model(name_or_folder, weights=True), NameMapping(spec, model_args))
    if weights.quantized and not quantized:
        raise ConfigError(
            f"{weights.folder} holds float8 weights with scales. "
            "Set checkpoint.initial_load_in_hf_quantized to convert them as they are loaded."
        )
    for name, local in local_weights(parts, subclasses=True).items():
        if weights.has(name):
            local.copy_from(weights.read(name))


def details_of_hf(name_or_folder: PathLike) -> dict[str, Any]:
    """A model's settings and tokenizer, as a checkpoint records them."""
    name, args = model_from_hf(name_or_folder)
    return {"model": model_record(name, PRETRAINED, args), **tokenizer_details(os.fspath(name_or_folder))}


def import_from_hf(
    name_or_folder: PathLike, out: PathLike, *, dtype: torch.dtype | None = None, progress: Progress | None = None
) -> Written:
    """Write a model as a checkpoint of step 0, which any layout can start from."""
    unused_folder(out)  # Before a download that may take an hour.
    details: dict[str, Any] = {"step": 0, **details_of_hf(name_or_folder)}
    mapping = NameMapping(*model_from_record(details["model"]))
    weights = _Weights(fetch_model(name_or_folder, weights=True), mapping)
    store = unused_folder(out, weights.folder)
    notes = [] if details["tokenizer"] else [_NO_TOKENIZER]
    meter = Meter(sum(map(weights.size, mapping.layout.shapes)), progress)
    with build_checkpoint(store, layout=mapping.layout, details=details) as builder:
        builder.contents.degrees = _ONE_RANK
        for key in mapping.layout.shapes:
            if key in mapping.first_of_tie:
                builder.tie(key, mapping.first_of_tie[key])
            else:
                tensor = weights.read(key)
                builder.add(key, tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor, Role.MODEL)
                del tensor
            meter.advance(weights.size(key))
    files = builder.contents.file_lengths()
    return Written(str(store), len(mapping.layout.shapes), sum(files.values()), list(files), notes)


class _Weights:
    """A folder's tensors, known to be exactly the model's, under our names."""

    def __init__(self, folder: Store, mapping: NameMapping) -> None:
        self.folder = folder
        self._files = SafetensorsFolder(folder)
        self._mapping = mapping
        self.quantized = any(name.endswith(_SCALE) for name in self._files.tensors)
        self._stored_as = {name: name for name, pieces in mapping.pieces.items() if pieces}
        for tie in mapping.layout.ties:
            self._stored_as |= dict.fromkeys(tie, next(filter(self._is_stored, tie), tie[0]))
        self._check_names()

    def has(self, name: str) -> bool:
        """A buffer that Hugging Face's model lacks, such as a routing bias, keeps its initial value."""
        return name in self._stored_as

    def size(self, name: str) -> int:
        pieces = self._mapping.pieces[self._stored_as[name]] if self.has(name) else ()
        return sum(self._files.tensors[piece].nbytes for piece in pieces)

    def read(self, name: str) -> torch.Tensor:
        source = self._stored_as[name]
        tensor = self._read(source)
        twins = [other for other, to in self._stored_as.items() if to == source != other and self._is_stored(other)]
        if twins and not all(same_bits(tensor, self._read(other)) for other in twins):
            raise IncompleteCheckpointError(
                f"the model ties {source} to {summarize_names(twins)}, but {self.folder} holds different values for "
                f'them. Set "tie_word_embeddings": false in its {CONFIG_FILE}, or choose an untied model.'
            )
        return tensor

    def _read(self, name: str) -> torch.Tensor:
        return self._mapping.from_hf(name, {each: self._plain(each) for each in self._mapping.pieces[name]})

    def _plain(self, name: str) -> torch.Tensor:
        """A quantized matrix has one scale for each block."""
        if name + _SCALE not in self._files.tensors:
            return self._files.read(name)
        config = ModelConfig(f"{self.folder}/{CONFIG_FILE}", read_json(self.folder, CONFIG_FILE) or {})
        height, width = config.section("quantization_config").values.get("weight_block_size") or (128, 128)
        matrix, scales = self._files.read(name).float(), self._files.read(name + _SCALE).float()
        if matrix.ndim != 2 or scales.shape != (-(-matrix.shape[0] // height), -(-matrix.shape[1] // width)):
            raise ConfigError(f"the scales of {name} in {self.folder} do not fit blocks of {height} x {width}.")
        for rows, row_scales in zip(matrix.split(height), scales, strict=True):
            rows *= row_scales.repeat_interleave(width)[: matrix.shape[1]]
        return matrix

    def _is_stored(self, name: str) -> bool:
        return all(piece in self._files.tensors for piece in self._mapping.pieces[name])

    def _check_names(self) -> None:
        forms, pieces = self._files.tensors, self._mapping.pieces
        known = {piece: shape for own in pieces.values() for piece, shape in own.items()}
        missing = {piece for name in self._stored_as.values() for piece in pieces[name] if piece not in forms}
        surplus = [name for name in forms if name.removesuffix(_SCALE) not in known and not name.endswith(_COMPUTED)]
        misshapen = [name for name, shape in known.items() if name in forms and forms[name].shape != shape]
        unscaled = [n for n in known if n in forms and forms[n].dtype.itemsize == 1 and n + _SCALE not in forms]
        problems = [f"it lacks {summarize_names(missing)}"] if missing else []
        problems += [f"the model has no {summarize_names(surplus)}"] if surplus else []
        problems += [f"{summarize_names(unscaled)} are quantized and have no block scales"] if unscaled else []
        if misshapen:
            first = f"{printable(misshapen[0])} is {list(forms[misshapen[0]].shape)}, not {list(known[misshapen[0]])}"
            problems.append(f"{summarize_names(misshapen)} have other shapes ({first})")
        if problems:
            raise IncompleteCheckpointError(
                f"{self.folder} does not fit the model: {'; '.join(problems)}. Nothing was loaded. "
                f'Check that the folder is complete and that the job has model.flavor = "{PRETRAINED}".'
            )
