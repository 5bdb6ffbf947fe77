"""Hugging Face weights into a running job's stages, or into a new checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec

from stagewise.checkpoint.format.builder import build_checkpoint
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.tensor_bytes import same_bits
from stagewise.checkpoint.state.items import Item, Kind, model_keys
from stagewise.checkpoint.state.shards import local_shards
from stagewise.checkpoint.storage import PathLike, Store
from stagewise.checkpoint.storage.store import location_of
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.huggingface.model_config import CONFIG_FILE, ModelConfig, read_json
from stagewise.huggingface.safetensors_files import SafetensorsFolder
from stagewise.names import printable, summarize_names
from stagewise.pipeline.layout import Layout
from stagewise.tools.export import Written
from stagewise.tools.paths import unused_folder
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.tensors import cast
from torchtitan.stagewise.huggingface.companions import tokenizer_details
from torchtitan.stagewise.huggingface.repository import weights_folder
from torchtitan.stagewise.huggingface.translation import Translation
from torchtitan.stagewise.models.from_hf_config import model_from_hf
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
    weights = _Weights(weights_folder(name_or_folder), Translation(spec, model_args))
    if weights.quantized and not quantized:
        raise ConfigError(
            f"{weights.folder} holds float8 weights with scales. "
            "Set checkpoint.initial_load_in_hf_quantized to convert them as they are loaded."
        )
    first_of_tie = {name: tie[0] for tie in layout.ties for name in tie}
    copies: dict[str, dict[int, torch.Tensor]] = {}
    for key in model_keys(parts):
        copies.setdefault(first_of_tie.get(key.name, key.name), {})[id(key.value)] = key.value
    for name in filter(weights.has, copies):
        whole = weights.read(name)
        for claim, local, _ in local_shards(Item(name, Kind.PARAMETER, copy) for copy in copies[name].values()):
            local.copy_(whole[tuple(slice(low, low + n) for low, n in zip(claim.offsets, claim.sizes, strict=True))])
        del whole


def details_of_hf(name_or_folder: PathLike) -> dict[str, Any]:
    """A model's settings and tokenizer, as a checkpoint records them."""
    name, args = model_from_hf(name_or_folder)
    return {"model": model_record(name, PRETRAINED, args), **tokenizer_details(location_of(name_or_folder))}


def import_from_hf(
    name_or_folder: PathLike, out: PathLike, *, dtype: torch.dtype | None = None, progress: Progress | None = None
) -> Written:
    """Write a model as a checkpoint of step 0, which any layout can start from."""
    unused_folder(out)  # Before a download that may take an hour.
    details: dict[str, Any] = {"step": 0, **details_of_hf(name_or_folder)}
    translation = Translation(*model_from_record(details["model"]))
    weights = _Weights(weights_folder(name_or_folder), translation)
    store = unused_folder(out, weights.folder)
    notes = [] if details["tokenizer"] else [_NO_TOKENIZER]
    meter = Meter(sum(map(weights.size, translation.layout.shapes)), progress)
    with build_checkpoint(store, layout=translation.layout, details=details) as builder:
        builder.contents.degrees = _ONE_RANK
        for key in translation.layout.shapes:
            if key in translation.first_of_tie:
                builder.tie(key, translation.first_of_tie[key])
            else:
                builder.add(key, cast(weights.read(key), dtype), Role.MODEL)
            meter.advance(weights.size(key))
    files = builder.contents.file_lengths()
    return Written(str(store), len(translation.layout.shapes), sum(files.values()), list(files), notes)


class _Weights:
    """A folder's tensors, known to be exactly the model's, under our names."""

    def __init__(self, folder: Store, translation: Translation) -> None:
        self.folder = folder
        self._files = SafetensorsFolder(folder)
        self._translation = translation
        self.quantized = any(name.endswith(_SCALE) for name in self._files.tensors)
        self._stored_as = {name: name for name, pieces in translation.pieces.items() if pieces}
        for tie in translation.layout.ties:
            self._stored_as |= dict.fromkeys(tie, next(filter(self._is_stored, tie), tie[0]))
        self._check_names()

    def has(self, name: str) -> bool:
        """A buffer that Hugging Face's model lacks, such as a routing bias, keeps its initial value."""
        return name in self._stored_as

    def size(self, name: str) -> int:
        pieces = self._translation.pieces[self._stored_as[name]] if self.has(name) else ()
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
        return self._translation.from_hf(name, {each: self._plain(each) for each in self._translation.pieces[name]})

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
        return all(piece in self._files.tensors for piece in self._translation.pieces[name])

    def _check_names(self) -> None:
        forms, pieces = self._files.tensors, self._translation.pieces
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
