"""A checkpoint of a transformers model as a folder that ``from_pretrained`` loads, written a tensor at a time."""

import dataclasses
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.key_patterns import container_prefix, split_optimizer_key
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.subclasses.entries import is_stored_in_parts
from stagewise.checkpoint.format.tensor_bytes import same_bits, view_of_box
from stagewise.checkpoint.save.transformers_record import RECORD_KEY, Assets
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.files import is_file, locate_file
from stagewise.checkpoint.storage.store import location_of
from stagewise.errors import ConfigError, CorruptCheckpointError, IncompleteCheckpointError
from stagewise.huggingface.folder_writer import SHARD_BYTES, Written, bytes_of, write_model_folder
from stagewise.huggingface.hub import model_folder
from stagewise.huggingface.model_config import CONFIG_FILE, read_model_config
from stagewise.huggingface.safetensors_files import TensorInfo
from stagewise.names import printable, summarize_names
from stagewise.tools.export import require_whole
from stagewise.tools.paths import open_step, unused_folder
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.reference_model import ExpectedKeys, ReferenceModel
from stagewise.tools.tensors import read_tensor
from stagewise.tools.verify import model_shapes

if TYPE_CHECKING:
    from stagewise.huggingface.export_plan import Output


def export_pretrained(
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
    """Write what ``save_pretrained`` would have written for the model in a checkpoint, or after an error nothing.

    Args:
        checkpoint: A checkpoint of any layout, whose tensors have the names of transformers' modules.
        out: A new folder, or the checkpoint's own: the files then stand beside it.
        merge: Write a peft model whole, with its adapter folded into the base weights.
        dtype: For floating-point weights; by default, as stored.
        config: A ``config.json``, its folder or a name on the Hub, in place of the checkpoint's record of its model.
        tokenizer: A folder or a name on the Hub, in place of the checkpoint's record.
        shard_bytes: A shard is at most this large, unless one tensor is larger.
    """
    # These import transformers, which takes seconds.
    from stagewise.huggingface.export_plan import ExportPlan
    from stagewise.huggingface.meta_model import MetaModel, shapes_of

    with open_step(checkpoint) as stored:
        folder = export_folder(stored, out, merge=merge)
        record, assets = _record(stored, config)
        model = MetaModel.from_record(record, str(config or stored.store))
        if config is not None and not model.adapters:  # Nothing but the names shows that it is the right one.
            match_stored_keys(stored, [ExpectedKeys(model.shapes, tuple(model.ties))])
        names = shapes_of(model.with_adapters) if model.adapters else model.shapes
        prefix = container_prefix(model_shapes(stored.contents), names)
        held = {}
        for key in model_shapes(stored.contents):
            entry, name = stored.contents.entries[key], key.removeprefix(prefix)
            if entry.dtype and key.startswith(prefix) and (config is None or name in names):
                held[name] = TensorInfo(entry.dtype, entry.shape)
        if merge and record.get("merged"):
            raise ConfigError(
                f"{stored.store} was saved after merge_adapter(), and its adapter would be added twice. Load it into "
                "the model, and call save_pretrained() on what unload() returns."
            )
        trained = {*record.get("trainable", ()), *_optimized(stored)}
        plan = ExportPlan(model, held, dtype, assets, merge=merge, trained=trained)
        if tokenizer is None and plan.lacks_new_tokenizer:
            raise ConfigError(
                f"the model in {stored.store} has added tokens, and the recorded tokenizer lacks them. Pass "
                "--tokenizer with the folder of the one that it was trained with."
            )
        if beside := [key for key in model_shapes(stored.contents) if not key.startswith(prefix)]:
            plan.notes.append(f"The model is {printable(prefix)}*, so {summarize_names(beside)} were left out.")
        files = plan.small_files(tokenizer, "--tokenizer")
        for tie in plan.ties:
            _require_equal(stored, [prefix + name for name in tie], {prefix + name for name in plan.transposed})

        meter = Meter(sum(map(bytes_of, plan.outputs)), progress)
        last_read: dict[str, torch.Tensor] = {}  # The experts of a layer are one tensor, and many outputs.

        def compute(output: "Output") -> dict[str, torch.Tensor]:
            regions = output.inputs
            if last_read.keys() != {region.name for region in regions}:
                last_read.clear()
                last_read.update({region.name: read_tensor(stored, prefix + region.name) for region in regions})
            meter.advance(bytes_of(output))
            return output.compute(model, [view_of_box(last_read[name], *box) for name, *box in regions])

        return dataclasses.replace(
            write_model_folder(folder, plan.outputs, compute, files, shard_bytes), notes=plan.notes
        )


def has_transformers_names(stored: StoredCheckpoint, config: PathLike | None) -> bool:
    """Whether ``export_pretrained`` is the way to export a checkpoint. A model of torchtitan needs the trainer."""
    if RECORD_KEY in stored.contents.details:
        return True
    if config is None:
        return "model" not in stored.contents.details
    from_torchtitan = any(name.endswith("tok_embeddings.weight") for name in stored.contents.entries)
    is_transformers_too = any(name.endswith(("lm_head.weight", "decoder.weight")) for name in stored.contents.entries)
    return not _is_job_file(config) and (is_transformers_too or not from_torchtitan)


def export_folder(stored: StoredCheckpoint, out: PathLike | Store, *, merge: bool = False) -> Store:
    """The folder for an export of a checkpoint that is whole: an unused one, or the checkpoint's own."""
    folder = open_store(out)
    if str(folder) != str(stored.store):
        unused_folder(folder, stored.store)
    require_whole(stored)
    entries, record = stored.contents.entries, stored.contents.details.get(RECORD_KEY)
    quantized = [name for name in stored.contents.names(Role.MODEL) if is_stored_in_parts(entries, name)]
    if quantized and (merge or not (isinstance(record, dict) and record.get("adapters"))):
        raise ConfigError(
            f"{summarize_names(quantized)} are quantized, or of another tensor subclass, and safetensors files cannot "
            "stand for them. Load the checkpoint, dequantize the model and call save_pretrained()."
        )
    return folder


def match_stored_keys(stored: StoredCheckpoint, namings: Sequence[ExpectedKeys]) -> tuple[ExpectedKeys, dict[str, str]]:
    """The naming that a checkpoint uses, and the stored key of each name in it, with each tie under its first name.

    Raises:
        IncompleteCheckpointError: The checkpoint has other keys or shapes, or different values for tied names.
    """
    reference, shapes = ReferenceModel("the model", tuple(namings)), model_shapes(stored.contents)
    if problems := [finding.message for finding in reference.compare(shapes) if finding.certain]:
        raise IncompleteCheckpointError(f"{stored.store} was not exported. {' '.join(problems)}")
    naming, prefix = reference.match_naming(shapes) or (namings[0], "")
    keys = {name: prefix + name for name in naming.shapes}
    for tie in naming.ties:
        present = [key for name in tie if (key := keys.pop(name)) in shapes]
        _require_equal(stored, present)
        keys[tie[0]] = present[0]
    return naming, {name: keys[name] for name in naming.shapes if name in keys}


def _optimized(stored: StoredCheckpoint) -> set[str]:
    """The weights that an optimizer has state for."""
    keys = map(split_optimizer_key, stored.contents.names(Role.OPTIMIZER))
    return {key.parameter for key in keys if key}


def _require_equal(stored: StoredCheckpoint, tie: Sequence[str], transposed: Collection[str] = ()) -> None:
    def read(name: str) -> torch.Tensor:
        return read_tensor(stored, name).T.contiguous() if name in transposed else read_tensor(stored, name)

    from stagewise.huggingface.export_plan import equal_up_to_rounding

    first, *others = tie
    is_equal = equal_up_to_rounding if any(name in transposed for name in tie) else same_bits
    for other in others:
        shared = stored.contents.entries[other].chunks == stored.contents.entries[first].chunks
        if not shared and not is_equal(read(first), read(other)):
            raise IncompleteCheckpointError(
                f"the model ties {summarize_names(tie)}, but they differ in {stored.store}, and an export would "
                'drop one. For embeddings, pass --config with a config.json that has "tie_word_embeddings": false.'
            )


def _record(stored: StoredCheckpoint, config: PathLike | None) -> tuple[Mapping[str, Any], Assets]:
    """What describes the model, and the tokenizer and generation config that go with it."""
    record = stored.contents.details.get(RECORD_KEY, {})
    try:
        assets = Assets.from_record(record)
    except (AttributeError, TypeError, ValueError, zlib.error):
        raise CorruptCheckpointError(f"the record of the model in {stored.store} cannot be read.") from None
    if record and (config is None or _is_job_file(config)):
        return record, assets
    if config is None:
        raise ConfigError(
            f"{stored.store} does not record its model. Pass --config with the job's TOML file or a {CONFIG_FILE}."
        )
    location = location_of(config)
    one_file = is_file(open_store(location))
    folder = locate_file(location)[0] if one_file else model_folder(location, weights=False)
    values = read_model_config(location if one_file else folder).values
    architectures = values.get("architectures")
    architecture = architectures[0] if isinstance(architectures, list) and architectures else None
    record = {"architecture": architecture, **record, "config": values}
    return record, assets if assets.files else dataclasses.replace(assets, files=Assets.read(folder, location).files)


def _is_job_file(config: PathLike) -> bool:
    return location_of(config).lower().endswith(".toml")
