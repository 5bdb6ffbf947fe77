"""What a model's folder will hold, whether its tensors come from live ranks or from a checkpoint."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.format.tensor_bytes import view_of_box
from stagewise.checkpoint.save.transformers_record import Assets, is_tokenizer_file
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.huggingface.adapters import adapter_config_file, adapter_keys, base_name
from stagewise.huggingface.assets import files_of, preprocessing_files
from stagewise.huggingface.folder_writer import main_dtype
from stagewise.huggingface.hub import model_folder
from stagewise.huggingface.key_mapping import Conversion, Region, conversions_to_store, renamed, to_stored
from stagewise.huggingface.merging import Origin, merge_layer, merged_origins, stays_tied
from stagewise.huggingface.meta_model import MetaModel, keeps_float32, shapes_of
from stagewise.huggingface.model_config import CONFIG_FILE
from stagewise.huggingface.safetensors_files import TensorInfo
from stagewise.names import printable, summarize_names


class Output(NamedTuple):
    """Tensors of a file that are computed together."""

    tensors: dict[str, TensorInfo]
    inputs: tuple[Region, ...]
    """What they are computed from, under the names that the ranks or the checkpoint hold."""
    conversions: tuple[Conversion, ...]
    layer: str | None = None
    """The layer of a peft model that the inputs are, if it is to be merged first."""

    def compute(self, model: MetaModel, values: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.layer is None:
            return to_stored(model.base, self.conversions[0], values)
        inputs = {region.name: value for region, value in zip(self.inputs, values, strict=True)}
        merged = merge_layer(model, self.layer, inputs)
        stored: dict[str, torch.Tensor] = {}
        for conversion in self.conversions:
            boxes = [view_of_box(merged[name], offsets, sizes) for name, offsets, sizes in conversion.regions]
            stored |= to_stored(model.base, conversion, boxes)
        return stored


class ExportPlan:
    """The tensors and small files of an export.

    Args:
        held: The whole model's tensors, by their names in it.
        dtype: For floating-point tensors; by default, as they are.
        assets: The small files of the model's source, as far as they are known.
        merge: Whether a peft model is written whole, with its adapter folded in.
        trained: The names of the weights that are known to train.
    """

    def __init__(
        self,
        model: MetaModel,
        held: Mapping[str, TensorInfo],
        dtype: torch.dtype | None,
        assets: Assets,
        *,
        merge: bool,
        trained: Collection[str],
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ConfigError(f"dtype must be a floating-point dtype such as torch.bfloat16, not {dtype!r}.")
        self._model, self._held, self._dtype, self._assets = model, held, dtype, _completed(assets)
        self._is_adapter = bool(model.adapters) and not merge
        self._vocab_size = getattr(model.base.config.get_text_config(), "vocab_size", None)
        self._source_vocab_size = _vocab_size(self._assets)
        self.notes: list[str] = []
        self.ties: list[tuple[str, ...]] = []
        """Names that will load as one tensor. The caller must make sure that their values are equal."""
        self.transposed = model.adapter_layout.transposed if model.adapters else frozenset()
        """Those of them that hold it transposed."""
        if self._is_adapter:
            self.outputs = self._adapter_outputs(trained)
        else:
            self.outputs = self._merged_outputs() if model.adapters else self._model_outputs()

    @property
    def lacks_new_tokenizer(self) -> bool:
        """Whether the model has added tokens, and the only tokenizer at hand is the one from before."""
        grown = self._source_vocab_size is not None and (self._vocab_size or 0) > self._source_vocab_size
        is_own = any(map(is_tokenizer_file, self._assets.own))
        return grown and not is_own and any(map(is_tokenizer_file, self._assets.files))

    def small_files(self, tokenizer: Any, option: str) -> dict[str, bytes]:
        """The configs, tokenizer and processor. ``tokenizer`` is an object or a location, in place of the source's."""
        assets = self._assets if tokenizer is None else self._assets.with_own_files(files_of(tokenizer))
        files = preprocessing_files(assets.files) | {name: assets.files[name] for name in assets.own}
        if tokenizer is None and self.lacks_new_tokenizer:
            files = {name: content for name, content in files.items() if not is_tokenizer_file(name)}
            self.notes.append(f"The source's tokenizer lacks the added tokens, so none was written. Pass {option}.")
        elif not files:
            self.notes.append(f"No tokenizer or processor is known for this model, so none was written. Pass {option}.")
        if self._is_adapter:
            return files | adapter_config_file(self._model, assets.source)
        return files | self._model.config_files(main_dtype(self.outputs), assets.files)

    def _model_outputs(self) -> list[Output]:
        shapes = {name: info.shape for name, info in self._held.items()}
        self._require_equal(self._model.ties, shapes)
        return [self._output(conversion, conversion.regions) for conversion in self._conversions(shapes)]

    def _merged_outputs(self) -> list[Output]:
        model, origins = self._model, merged_origins(self._model)
        self._require_held([name for origin in origins.values() for name in (origin.frozen, *origin.inputs)])
        broken = [tie for tie in model.ties if not stays_tied(model, [origins[name] for name in tie])]
        if broken:
            self._model = model.untied(broken)
        inputs = {name for tie in self._model.ties for each in tie for name in origins[each].inputs}
        self._require_equal(model.adapter_layout.tie_groups, inputs)

        outputs, layers = [], dict[str, Output]()
        for conversion in self._conversions(dict(model.shapes)):
            sources = [origins[region.name] for region in conversion.regions]
            layer = sources[0].layer
            if any(each.layer != layer for each in sources):
                names = summarize_names(region.name for region in conversion.regions)
                raise ConfigError(f"{names} are stored together, and cannot be merged apart. Export the adapter alone.")
            if layer is None:
                pairs = zip(conversion.regions, sources, strict=True)
                regions = tuple(region._replace(name=origin.inputs[0]) for region, origin in pairs)
                outputs.append(self._output(conversion, regions, sources[0]))
                continue
            if layer not in layers:
                names_here = [f"{layer}.{key}" for key in shapes_of(model.with_adapters.get_submodule(layer))]
                layers[layer] = Output({}, tuple(Region.whole(n, self._held[n].shape) for n in names_here), (), layer)
            so_far, tensors = layers[layer], self._output(conversion, (), sources[0]).tensors
            layers[layer] = Output(so_far.tensors | tensors, so_far.inputs, (*so_far.conversions, conversion), layer)
        return [*outputs, *layers.values()]

    def _adapter_outputs(self, trained: Collection[str]) -> list[Output]:
        """peft loads whatever else the file holds, so base weights that are not the source's go into it too."""
        model, keys = self._model, adapter_keys(self._model)
        shapes, written = shapes_of(model.with_adapters), set(keys.values())
        may_be_resized = self._source_vocab_size != self._vocab_size and bool(self._assets.source)
        for name, shape in shapes.items():
            plain = base_name(model, name)
            if plain is None or name in written or ".original_module." in name or ".modules_to_save." in name:
                continue
            if name in trained or plain in self._assets.absent or (may_be_resized and self._vocab_size in shape):
                keys[name] = name
        self._require_held(list(keys.values()))
        self._require_equal(model.adapter_layout.tie_groups, set(keys.values()))
        if len(model.adapters) > 1:
            self.notes.append(f"Only the active adapter, {printable(model.active_adapters[0])}, was written.")
        conversions = [renamed(key, name, shapes[name]) for key, name in keys.items()]
        return [self._output(conversion, conversion.regions) for conversion in conversions]

    def _conversions(self, shapes: dict[str, Shape]) -> list[Conversion]:
        """Those of a whole model that has these tensors. Each tie is stored once."""
        model, wanted = self._model, dict(self._model.shapes)
        left_out = set(model.base._keys_to_ignore_on_save or ())
        for tie in model.ties:
            left_out |= set(tie) - {next((name for name in tie if name in shapes), tie[0])}
        for name in left_out:
            wanted.pop(name, None)
            shapes.pop(name, None)
        _require(wanted, shapes)
        surplus, children = [name for name in shapes if name not in wanted], dict(model.base.named_children())
        if inside := [name for name in surplus if name.partition(".")[0] in children]:
            raise IncompleteCheckpointError(
                f"the model's config has no place for {summarize_names(inside)}, so transformers would load another "
                "model. Nothing was written. Correct the config, or keep this model as a checkpoint, with save()."
            )
        if surplus:
            self.notes.append(f"{summarize_names(surplus)} were written, but the config's model will not load them.")
        return conversions_to_store(model.base, wanted | shapes)

    def _output(self, conversion: Conversion, inputs: tuple[Region, ...], origin: Origin | None = None) -> Output:
        name = conversion.regions[0].name
        dtype = self._held[origin.frozen if origin else name].dtype
        if self._dtype and dtype.is_floating_point and not keeps_float32(self._model.base, name, self._dtype):
            dtype = self._dtype
        return Output(
            {key: TensorInfo(dtype, shape) for key, shape in conversion.stored.items()}, inputs, (conversion,)
        )

    def _require_equal(self, ties: Iterable[Sequence[str]], used: Collection[str]) -> None:
        for tie in ties:
            if len(names := tuple(name for name in tie if name in used)) > 1:
                self.ties.append(names)

    def _require_held(self, names: Sequence[str]) -> None:
        shapes = shapes_of(self._model.with_adapters)
        # A name that peft's model lacks is reported as missing.
        _require({name: shapes.get(name, ()) for name in names}, {n: info.shape for n, info in self._held.items()})


def _completed(assets: Assets) -> Assets:
    """With what an older record lacks. Nothing is fetched: the name may be that of a folder which has moved."""
    if CONFIG_FILE in assets.files or not assets.source or "://" in assets.source:
        return assets
    try:
        found = Assets.read(model_folder(assets.source, weights=False, download=False), assets.source)
    except ConfigError:
        return assets
    return replace(assets, files=found.files | assets.files)


def _vocab_size(assets: Assets) -> int | None:
    try:
        values = json.loads(assets.files[CONFIG_FILE])
        return int((values.get("text_config") or values)["vocab_size"])
    except (LookupError, ValueError, TypeError, AttributeError):
        return None


def _require(wanted: Mapping[str, Shape], shapes: Mapping[str, Shape]) -> None:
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


def equal_up_to_rounding(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For a tie that is held transposed. An optimizer's kernel rounds an element by its place in memory."""
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps) * float(first.abs().max())
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), rtol=0, atol=tolerance)
