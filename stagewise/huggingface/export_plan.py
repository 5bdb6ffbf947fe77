"""What a model's folder will hold, whether its tensors come from live ranks or from a checkpoint."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch

from stagewise.checkpoint.save.transformers_record import Assets
from stagewise.checkpoint.storage import Store
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.huggingface.adapters import adapter_config_file, adapter_keys, base_name
from stagewise.huggingface.assets import files_of, preprocessing_files
from stagewise.huggingface.folder_writer import main_dtype
from stagewise.huggingface.hub import model_folder
from stagewise.huggingface.key_mapping import Conversion, conversions_to_store, renamed
from stagewise.huggingface.meta_model import MetaModel, keeps_float32, shapes_of
from stagewise.huggingface.model_config import CONFIG_FILE, read_json
from stagewise.huggingface.safetensors_files import TensorInfo
from stagewise.names import printable, summarize_names


class Output(NamedTuple):
    """A conversion, and the tensors that it puts in a file."""

    conversion: Conversion
    tensors: dict[str, TensorInfo]


class ExportPlan:
    """The tensors and small files of an export.

    Args:
        held: The whole model's tensors, by their names in it.
        dtype: For floating-point tensors; by default, as they are.
        assets: The tokenizer's files and the generation config of the model's source, as far as they are known.
        source: Where the model came from.
    """

    def __init__(
        self,
        model: MetaModel,
        held: Mapping[str, TensorInfo],
        dtype: torch.dtype | None,
        assets: Mapping[str, bytes],
        source: str,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ConfigError(f"dtype must be a floating-point dtype such as torch.bfloat16, not {dtype!r}.")
        self._model, self._assets, self._source = model, assets, source
        self.notes: list[str] = []
        self.ties: list[tuple[str, ...]] = []
        """Names of which only the first is stored. The caller must make sure that their values are equal."""
        conversions = self._adapter_conversions(held) if model.adapters else self._model_conversions(held)
        self.outputs = []
        for conversion in conversions:
            name = conversion.regions[0].name
            found = held[name].dtype
            wanted = (
                dtype if dtype and found.is_floating_point and not keeps_float32(model.base, name, dtype) else found
            )
            tensors = {key: TensorInfo(wanted, shape) for key, shape in conversion.stored.items()}
            self.outputs.append(Output(conversion, tensors))

    def small_files(self, tokenizer: Any, option: str) -> dict[str, bytes]:
        """The configs and the tokenizer. ``tokenizer`` is an object or a location, in place of the source's."""
        assets = self._assets or (Assets.read(self._source_folder, self._source).files if self._source_folder else {})
        files = files_of(tokenizer) if tokenizer is not None else preprocessing_files(assets)
        if not files:
            self.notes.append(f"No tokenizer is known for this model, so none was written. Pass {option}.")
        if self._model.adapters:
            return files | adapter_config_file(self._model, self._source)
        return files | self._model.config_files(main_dtype(self.outputs), assets)

    @cached_property
    def _source_folder(self) -> Store | None:
        """Nothing is fetched: the name may come from a checkpoint, or be that of a folder which has moved."""
        try:
            return None if "://" in self._source else model_folder(self._source, weights=False, download=False)
        except ConfigError:
            return None

    def _model_conversions(self, held: Mapping[str, TensorInfo]) -> list[Conversion]:
        model = self._model
        shapes = {name: info.shape for name, info in held.items()}
        wanted = dict(model.shapes)
        for tie in model.ties:
            present = tuple(name for name in tie if name in held)
            self.ties += [present] if len(present) > 1 else []
            for name in set(tie) - set(present[:1] or tie[:1]):
                del wanted[name]
                shapes.pop(name, None)
        for name in model.base._keys_to_ignore_on_save or ():
            wanted.pop(name, None)
            shapes.pop(name, None)
        _require(wanted, shapes)
        if surplus := [name for name in shapes if name not in wanted]:
            self.notes.append(f"{summarize_names(surplus)} were written, but the config's model will not load them.")
        return conversions_to_store(model.base, wanted | shapes)

    def _adapter_conversions(self, held: Mapping[str, TensorInfo]) -> list[Conversion]:
        keys = adapter_keys(self._model, embeddings=self._has_resized_embeddings())
        shapes = shapes_of(self._model.with_adapters)
        _require({name: shapes[name] for name in keys.values()}, {name: info.shape for name, info in held.items()})
        if len(self._model.adapters) > 1:
            self.notes.append(f"Only the active adapter, {printable(self._model.active_adapters[0])}, was written.")
        return [renamed(key, name, shapes[name]) for key, name in keys.items()]

    def note_trained_base_weights(self, trainable: list[str]) -> None:
        """An adapter's file does not hold the base weights that were trained beside it."""
        written = {region.name for output in self.outputs for region in output.conversion.regions}
        lost = [name for name in trainable if name not in written and base_name(self._model, name)]
        if self._model.adapters and lost:
            self.notes.append(
                f"{summarize_names(lost)} are trainable but no part of the adapter, and were not written. "
                "Name their modules in modules_to_save."
            )

    def _has_resized_embeddings(self) -> bool:
        """peft then stores the embeddings with the adapter. Its own test for this asks the Hub."""
        original = read_json(self._source_folder, CONFIG_FILE) if self._source_folder else None
        ours = getattr(self._model.base.config, "vocab_size", None)
        return (original or {}).get("vocab_size", ours) != ours


def _require(wanted: Mapping[str, tuple[int, ...]], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if missing := [name for name in wanted if name not in shapes]:
        raise IncompleteCheckpointError(
            f"the model's config calls for {summarize_names(missing)}, which are missing. Nothing was written. "
            "Give every stage of the model, with the config that it was built from."
        )
    if other := [name for name, shape in wanted.items() if shapes[name] != shape]:
        raise IncompleteCheckpointError(
            f"{summarize_names(other)} have other shapes than the model's config says ({printable(other[0])} is "
            f"{list(shapes[other[0]])}, not {list(wanted[other[0]])}). Nothing was written. Correct the config."
        )
