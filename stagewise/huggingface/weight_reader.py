"""Matching a model's safetensors files to its tensors, and reading this rank's shards from them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import torch

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.format.tensor_bytes import view_of_box
from stagewise.checkpoint.storage import Store
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.huggingface.adapters import adapter_keys, base_name
from stagewise.huggingface.key_mapping import Conversion, KeyMatch, Region, match_keys, renamed
from stagewise.huggingface.local_shards import LocalWeight
from stagewise.huggingface.meta_model import MetaModel, keeps_float32, shapes_of
from stagewise.huggingface.model_config import ADAPTER_CONFIG_FILE, CONFIG_FILE, read_json
from stagewise.huggingface.new_tensors import NewTensors, added_rows, initial_values
from stagewise.huggingface.safetensors_files import ADAPTER_FILE, SafetensorsFolder
from stagewise.names import printable, summarize_names
from stagewise.pipeline.layout import Layout

_READ_THREADS = 4
_ADAPTER_SETTINGS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")
"""They change what an adapter computes, and none of its shapes."""


class WeightReader:
    """A folder's tensors, matched to the whole model and read into this rank's part of it."""

    def __init__(
        self,
        folder: Store,
        whole: MetaModel,
        layout: Layout | None,
        weights: Mapping[str, LocalWeight],
        new: NewTensors | None,
        seed: int,
    ) -> None:
        self._whole, self._weights, self._seed = whole, weights, seed
        names = set(folder.names())
        self.is_adapter = ADAPTER_FILE in names and CONFIG_FILE not in names
        self._files = SafetensorsFolder(folder, [ADAPTER_FILE] if self.is_adapter else ())
        stored = {key: info.shape for key, info in self._files.tensors.items()}
        if layout:
            self._shapes = {name: shape for name, shape in layout.shapes.items() if shape is not None}
        else:
            self._shapes = shapes_of(whole.with_adapters) if whole.adapters else dict(whole.shapes)
        self._shapes |= {name: weight.shape for name, weight in weights.items()}

        # For each name to fill, the names in `self.match` that can fill it: more than one for a tied weight.
        self._candidates: dict[str, tuple[str, ...]] = {}
        self._base_names: dict[str, str | None] = {}
        self.match = self._match_adapter(whole, stored) if self.is_adapter else self._match_base(whole, layout, stored)
        self._sources: dict[str, list[str]] = {}
        for name, candidates in self._candidates.items():
            if found := [candidate for candidate in candidates if candidate in self.match.shapes]:
                self._sources[name] = found
        self.adapter_names = [name for name, found in self._base_names.items() if found is None]
        self.new: dict[str, str] = {}
        """For each tensor of a new head, the name in the base model whose initial value it gets."""
        self._resized: dict[str, int] = {}
        if new and not self.is_adapter:
            self._set_apart(new)
        self.missing = [name for name in self._candidates if name not in self._sources and name not in self.new]

    def _set_apart(self, new: NewTensors) -> None:
        ignored = self._whole.base._keys_to_ignore_on_load_missing or ()
        for name, candidates in self._candidates.items():
            stored = self.match.shapes[self._sources[name][0]] if name in self._sources else None
            if stored == self._shapes[name]:
                continue
            if stored is None:
                # transformers computes what it ignores, such as sinusoidal positions, but a tied weight it does not.
                is_new = len(candidates) == 1 and any(re.search(pattern, candidates[0]) for pattern in ignored)
                if is_new or candidates[0] in new.heads:
                    self.new[name] = candidates[0]
            elif (dim := new.resized_dim(stored, self._shapes[name])) is not None:
                self._resized[name] = dim
            elif new.replace_heads and candidates[0] in new.heads:
                self.new[name] = candidates[0]
                del self._sources[name]

    def _match_base(self, whole: MetaModel, layout: Layout | None, stored: Mapping[str, Shape]) -> KeyMatch:
        plain = self._base_names = {name: base_name(whole, name) for name in self._shapes}
        ties = [tuple(plain.get(name) or name for name in tie) for tie in layout.ties] if layout else whole.ties
        tie_of = {name: tie for tie in ties for name in tie}
        # A copy that the user or peft has untied still starts as the weight that the source ties it to.
        tied_in_source = {name: tie for tie in whole.ties for name in tie}
        shapes = {found: self._shapes[name] for name, found in plain.items() if found}
        match = match_keys(whole.base, shapes, stored)
        for name, found in plain.items():
            if found:
                alone = (found,) if found in match.shapes else tied_in_source.get(found, (found,))
                self._candidates[name] = tie_of.get(found, alone)
        return match

    def _match_adapter(self, whole: MetaModel, stored: Mapping[str, Shape]) -> KeyMatch:
        folder = self._files.folder
        if not whole.adapters:
            raise ConfigError(f"{folder} holds an adapter and no model. Call get_peft_model() before the split.")
        self._candidates = {name: (name,) for name in adapter_keys(whole).values()}
        theirs, ours = read_json(folder, ADAPTER_CONFIG_FILE) or {}, whole.adapters[whole.active_adapters[0]].to_dict()
        if changed := [key for key in _ADAPTER_SETTINGS if key in theirs and theirs[key] != ours.get(key)]:
            raise ConfigError(f"the adapter in {folder} has another {' and '.join(changed)}. Use its config.")
        # The file may also hold base weights, under their names in the model.
        names, match = {name: name for name in self._shapes} | adapter_keys(whole), KeyMatch()
        for key, shape in stored.items():
            if name := names.get(key):
                match.add(name, shape, [renamed(key, name, shape)])
                self._candidates[name] = (name,)
            else:
                match.unused.append(key)
        return match

    def check(self, strict: bool) -> None:
        problems = []
        if not self._sources:
            problems.append(f"it has none of the model's tensors, but {summarize_names(self.match.unused) or 'none'}")
        elif strict and self.missing:
            problems.append(f"it lacks {summarize_names(self.missing)}")
        misshapen, quantized, rounded = {}, set[str](), set[str]()
        for name, sources in self._sources.items():
            for source in sources:
                if self.match.shapes[source] != self._shapes[name] and name not in self._resized:
                    misshapen[name] = f"{list(self.match.shapes[source])}, not {list(self._shapes[name])}"
                if name in self._weights:
                    quantized.update(self._quantized(source, self._weights[name].dtype))
                    rounded.update(self._rounded(source, self._weights[name].dtype))
        if misshapen:
            first, shapes = next(iter(misshapen.items()))
            problems.append(f"{summarize_names(misshapen)} have other shapes ({printable(first)} is {shapes})")
        if problems:
            raise IncompleteCheckpointError(
                f"{self._files.folder} does not fit the model: {'; '.join(problems)}. Nothing was loaded. "
                "Check that the folder is complete, and build the model from its config. For a new head or added "
                "tokens, use Pipeline.from_pretrained() with model_class, vocab_size or ignore_mismatched_sizes."
            )
        if quantized:
            raise ConfigError(
                f"{summarize_names(quantized)} are quantized in {self._files.folder}, and a cast would give wrong "
                "values. Use the model's unquantized release."
            )

        if rounded:
            raise ConfigError(
                f"from_pretrained keeps {summarize_names(rounded)} in float32, and this model would round them. "
                "Nothing was loaded. Cast them to float32 first, as Pipeline.from_pretrained() does."
            )

    def _rounded(self, source: str, dtype: torch.dtype) -> Iterator[str]:
        if keeps_float32(self._whole.base, source, dtype):
            keys = [key for conversion in self.match.conversions[source] for key in conversion.stored]
            if any(self._files.tensors[key].dtype.itemsize > dtype.itemsize for key in keys):
                yield source

    def _quantized(self, source: str, dtype: torch.dtype) -> Iterator[str]:
        for conversion in self.match.conversions[source] if dtype.is_floating_point else ():
            for key in conversion.stored:
                stored = self._files.tensors[key].dtype
                if stored != dtype and (stored.itemsize == 1 or not stored.is_floating_point):
                    yield key

    def read(self) -> None:
        direct: list[Callable[[], None]] = []
        converted: dict[int, list[tuple[str, LocalWeight]]] = {}
        seen = set()
        for name, weight in self._weights.items():
            place = tuple((local.data_ptr(), local.shape) for _, local in weight.shards)
            if name not in self._sources or place in seen:  # Tied names in one part are one tensor.
                continue
            seen.add(place)
            source = self._sources[name][0]
            if source in self.match.converters:
                converted.setdefault(id(self.match.converters[source]), []).append((source, weight))
            else:
                direct += [partial(self._read_direct, each, weight) for each in self.match.conversions[source]]

        for device in {local.device for weight in self._weights.values() for _, local in weight.shards}:
            if device.type != "cpu":  # The threads' copies do not wait for what the caller's stream has queued.
                torch.accelerator.synchronize(device)
        with ThreadPoolExecutor(_READ_THREADS, thread_name_prefix="stagewise-read") as threads:
            list(threads.map(lambda read: read(), direct))
        for targets in converted.values():  # One at a time, as each takes its whole tensors' memory.
            outputs = self.match.converters[targets[0][0]](self._files.read)
            for source, weight in targets:
                weight.copy_from(outputs[source])
            del outputs
        for name, weight in self._weights.items():
            self._fill_new(name, weight)
            torch.autograd.graph.increment_version([local for _, local in weight.shards])
            if name in self._sources and self._base_names.get(name) in self._sources[name][1:]:
                self._check_tie(self._sources[name], weight)

    def read_base(self, name: str, weight: LocalWeight) -> None:
        """Fill ``weight``, which is no part of the model, with the value that ``read`` gives the tensor ``name``."""
        if name in self._sources:
            self._read_source(self._sources[name][0], weight)
        elif name not in self.new:
            raise IncompleteCheckpointError(f"{self._files.folder} lacks {name}, from which its adapter starts.")
        self._fill_new(name, weight)

    @cached_property
    def _initial_values(self) -> dict[str, torch.Tensor]:
        return initial_values(self._whole, set(self.new.values()), self._seed)

    def _fill_new(self, name: str, weight: LocalWeight) -> None:
        if name in self.new:
            weight.copy_from(self._initial_values[self.new[name]])
        if (dim := self._resized.get(name)) is None:
            return
        ((key, stored),) = self.match.conversions[self._sources[name][0]][0].stored.items()
        offsets, sizes = [0] * len(stored), list(stored)
        offsets[dim], sizes[dim] = stored[dim], weight.shape[dim] - stored[dim]
        # transformers pads with zeros the bias of a tied head, and BART's, which has the tokens in its columns.
        by_zeros = dim > 0 or (len(stored) == 1 and bool(self._whole.ties))
        added, values = Region(name, tuple(offsets), tuple(sizes)), None
        for start, local in weight.shards:
            if common := added.overlap(start, tuple(local.shape)):
                if values is None:
                    values = torch.zeros(sizes) if by_zeros else added_rows(self._files, key, sizes[0], self._seed)
                destination = view_of_box(local, common.offsets_from(start), common.sizes)
                destination.copy_(view_of_box(values, common.offsets_from(added.offsets), common.sizes))

    def _read_source(self, source: str, weight: LocalWeight) -> None:
        if source in self.match.converters:
            weight.copy_from(self.match.converters[source](self._files.read)[source])
        else:
            for conversion in self.match.conversions[source]:
                self._read_direct(conversion, weight)

    @torch.inference_mode()  # A new thread does not inherit it, and the tensors may have been made under it.
    def _read_direct(self, conversion: Conversion, weight: LocalWeight) -> None:
        (key,), (region,) = conversion.stored, conversion.regions
        for offsets, local in weight.shards:
            if common := region.overlap(offsets, tuple(local.shape)):
                destination = view_of_box(local, common.offsets_from(offsets), common.sizes)
                start = common.offsets_from(region.offsets)
                if (dim := conversion.stacked_dim) is not None:
                    destination, start = destination.select(dim, 0), start[:dim] + start[dim + 1 :]
                self._files.read_into(key, start, destination)

    def _check_tie(self, sources: Sequence[str], weight: LocalWeight) -> None:
        """The source holds a tied weight under several names. Taking the first is right only if they agree."""
        for other in sources[1:]:
            for offsets, local in weight.shards:
                again = weight._replace(shards=[(offsets, local.clone())])  # It keeps the rows of added tokens.
                self._read_source(other, again)
                if not torch.equal(again.shards[0][1], local):
                    raise IncompleteCheckpointError(
                        f"the model ties {summarize_names(sources)}, but {self._files.folder} holds different values "
                        "for them. Build the model with tie_word_embeddings=False."
                    )
