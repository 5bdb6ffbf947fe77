"""A checkpoint as a folder that ``transformers`` loads, written a tensor at a time."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.tensor_bytes import host_bytes, same_bits
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.files import whole_file
from stagewise.checkpoint.storage.store import Sink, location_of
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.huggingface.model_config import CONFIG_FILE
from stagewise.huggingface.safetensors_files import INDEX_FILE, TensorInfo, header
from stagewise.names import summarize_names
from stagewise.tools.export import Written, require_whole
from stagewise.tools.paths import open_step, unused_folder
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.reference_model import ExpectedKeys, ReferenceModel
from stagewise.tools.tensors import SLAB_ELEMENTS, dtype_name, read_tensor
from stagewise.tools.verify import model_shapes
from torchtitan.stagewise.config import load_config
from torchtitan.stagewise.data import build_tokenizer
from torchtitan.stagewise.huggingface.companions import companion_files, find_tokenizer
from torchtitan.stagewise.huggingface.translation import Translation
from torchtitan.stagewise.models.from_hf_config import hf_config, model_from_config
from torchtitan.stagewise.models.hf_repository import config_of
from torchtitan.stagewise.models.registry import PRETRAINED, model_from_record, model_record, resolve_model

SHARD_BYTES = 5 * 10**9


class _Weight(NamedTuple):
    """One stored tensor, and what it becomes."""

    stored_as: str
    ours: str | None
    """Its torchtitan name; ``None`` if it is in Hugging Face's form already."""
    forms: dict[str, TensorInfo]

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in self.forms.values())


def export_to_hf(
    checkpoint: PathLike | Store,
    out: PathLike | Store,
    *,
    dtype: torch.dtype | None = None,
    config: PathLike | None = None,
    tokenizer: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress | None = None,
) -> Written:
    """Write safetensors shards, their index, ``config.json`` and the tokenizer, or after an error nothing.

    Args:
        checkpoint: A checkpoint of any layout.
        out: A new folder, or the checkpoint's own: the files then stand beside it.
        dtype: For floating-point weights; by default, as stored.
        config: A job's TOML file or a ``config.json``, in place of the checkpoint's record of its model.
        tokenizer: A path or a name on the Hub, in place of the checkpoint's record.
        shard_bytes: A shard is at most this large, unless one tensor is larger.
    """
    with open_step(checkpoint) as stored:
        store = open_store(out)
        if str(store) != str(stored.store):
            unused_folder(store, stored.store)
        require_whole(stored)
        record, tokenizer_files = _model_of(stored, config, tokenizer)
        spec, args = model_from_record(record)
        translation, notes = Translation(spec, args), list[str]()
        weights = list(_weights(stored, translation, dtype, notes))
        shards = _named_shards(weights, shard_bytes)
        files = {INDEX_FILE: _index(shards)}
        files |= companion_files(
            hf_config(args, translation.layout.shapes), _main_dtype(weights), tokenizer_files, notes
        )
        meter = Meter(size := sum(weight.nbytes for weight in weights), progress)
        store.make()
        try:
            for name, shard in shards.items():
                with whole_file(store, name) as sink:
                    _write_shard(sink, shard, stored, translation, meter)
            for name, content in files.items():
                store.put(name, content)
        except BaseException:
            for name in (*shards, *files):
                store.delete(name)
            store.remove_if_empty()
            raise
    return Written(str(store), sum(len(weight.forms) for weight in weights), size, [*shards, *files], notes)


def _model_of(stored: StoredCheckpoint, config: PathLike | None, tokenizer: str | None) -> tuple[Any, list[str]]:
    """The model's record, and the tokenizer's files."""
    details = stored.contents.details
    files = find_tokenizer(tokenizer) if tokenizer else [str(file) for file in details.get("tokenizer") or ()]
    if config is None:
        if not isinstance(details.get("model"), dict):
            raise ConfigError(
                f"{stored.store} does not record its model. Pass --config with the job's TOML file or a {CONFIG_FILE}."
            )
        return details["model"], files
    location = location_of(config)
    if location.lower().endswith(".toml"):
        job = load_config(["--job.config_file", location])
        _, args = resolve_model(job)
        files = files or [str(file) for file in build_tokenizer(job).files]
        return model_record(job.model.name, job.model.flavor, args), files
    name, args = model_from_config(config_of(location))
    try:
        files = files or find_tokenizer(location.removesuffix(CONFIG_FILE) or ".")
    except ConfigError:
        files = []
    return model_record(name, PRETRAINED, args), files


def _weights(
    stored: StoredCheckpoint, translation: Translation, dtype: torch.dtype | None, notes: list[str]
) -> Iterator[_Weight]:
    """Match the checkpoint to the model under either library's names, and list each tied weight once."""
    entries, layout, pieces = stored.contents.entries, translation.layout, translation.pieces
    ours = ExpectedKeys(layout.shapes, layout.ties)
    theirs = ExpectedKeys(
        {name: shape for own in pieces.values() for name, shape in own.items()},
        tuple(tuple(piece for name in tie for piece in pieces[name]) for tie in layout.ties),
    )
    reference, shapes = ReferenceModel("the model", (ours, theirs)), model_shapes(stored.contents)
    if problems := [finding.message for finding in reference.compare(shapes)]:
        raise IncompleteCheckpointError(f"{stored.store} was not exported. {' '.join(problems)}")
    spelling, prefix = reference.match_naming(shapes) or (ours, "")
    ties = {name: tie for tie in spelling.ties for name in tie}
    for name, shape in spelling.shapes.items():
        if ties.get(name, (name,))[0] != name:
            continue
        source = _one_of_tie(stored, [prefix + each for each in ties.get(name, (name,)) if prefix + each in entries])
        own = pieces[name] if spelling is ours else {name: shape or ()}
        if found := entries[source].dtype:
            wanted = dtype if dtype and found.is_floating_point else found
            if own:
                yield _Weight(source, name if spelling is ours else None, {n: TensorInfo(wanted, s) for n, s in own.items()})
    buffers = [prefix + name for name, own in pieces.items() if not own and spelling is ours]
    if in_use := [name for name in buffers if entries[name].dtype and read_tensor(stored, name).any()]:
        notes.append(f"Hugging Face's model has no {summarize_names(in_use)}, so its outputs will differ.")


def _one_of_tie(stored: StoredCheckpoint, names: list[str]) -> str:
    first, *others = names
    for other in others:
        shared = stored.contents.entries[other].chunks == stored.contents.entries[first].chunks
        if not shared and not same_bits(read_tensor(stored, first), read_tensor(stored, other)):
            raise IncompleteCheckpointError(
                f"the model ties {summarize_names(names)}, but they differ in {stored.store}, and an export would "
                'drop one. Pass --config with a config.json that has "tie_word_embeddings": false.'
            )
    return first


def _named_shards(weights: Sequence[_Weight], limit: int) -> dict[str, list[_Weight]]:
    shards: list[list[_Weight]] = []
    room = 0
    for weight in weights:
        if weight.nbytes > room or not shards:
            shards.append([])
            room = limit
        shards[-1].append(weight)
        room -= weight.nbytes
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _index(shards: dict[str, list[_Weight]]) -> bytes:
    places = {name: file for file, shard in shards.items() for weight in shard for name in weight.forms}
    size = sum(weight.nbytes for shard in shards.values() for weight in shard)
    return (json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2) + "\n").encode()


def _main_dtype(weights: Sequence[_Weight]) -> str:
    return dtype_name(Counter(form.dtype for weight in weights for form in weight.forms.values()).most_common(1)[0][0])


def _write_shard(
    sink: Sink, shard: list[_Weight], stored: StoredCheckpoint, translation: Translation, meter: Meter
) -> None:
    def write(weight: _Weight) -> None:
        whole = read_tensor(stored, weight.stored_as)
        tensors = translation.to_hf(weight.ours, whole) if weight.ours else dict.fromkeys(weight.forms, whole)
        for name, form in weight.forms.items():
            for slab in tensors[name].reshape(-1).split(SLAB_ELEMENTS):
                sink.write(host_bytes(slab.to(form.dtype)))
        meter.advance(weight.nbytes)

    shard = sorted(shard, key=lambda weight: -max(form.dtype.itemsize for form in weight.forms.values()))  # Aligned.
    sink.write(header({name: form for weight in shard for name, form in weight.forms.items()}))
    for weight in shard:
        write(weight)
