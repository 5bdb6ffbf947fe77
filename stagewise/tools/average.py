"""The mean of several checkpoints' weights, a tensor at a time."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stagewise.checkpoint.format.builder import Builder, build_checkpoint
from stagewise.checkpoint.format.index import Entry, Role
from stagewise.checkpoint.format.keys import CheckpointKeys, likely_model_keys, model_container
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.subclasses.entries import open_subclass
from stagewise.checkpoint.state.provenance import provenance
from stagewise.checkpoint.storage import PathLike, Store
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.huggingface.folder_writer import Written
from stagewise.names import summarize_names
from stagewise.tools.export import require_whole
from stagewise.tools.paths import open_step, unused_folder
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.tensors import slabs


@dataclass(frozen=True)
class _Input:
    stored: StoredCheckpoint
    step: int | None
    keys: CheckpointKeys
    names: dict[str, str]
    """Each key of the model, with its name in this checkpoint."""

    def entry(self, key: str) -> Entry:
        """Extra state that stock DCP took apart has no entry of its own."""
        return self.stored.contents.entries.get(self.names[key]) or Entry(Role.MODEL, None, (), ())


def average_checkpoints(
    checkpoints: Sequence[PathLike | Store],
    out: PathLike | Store,
    *,
    dtype: torch.dtype | None = None,
    progress: Progress | None = None,
) -> Written:
    """Write a checkpoint of the mean of the floating-point weights and buffers. All else comes from the last step.

    That is the one with the highest step number or, where one has no number, the last one given.
    """
    with contextlib.ExitStack() as stack:
        inputs = [_open(stack.enter_context(open_step(path))) for path in checkpoints]
        if not inputs:
            raise ConfigError("there is nothing to average. Give one checkpoint or more.")
        store = unused_folder(out, *(each.stored.store for each in inputs))
        notes = [note for each in inputs for note in require_whole(each.stored)]
        if all(each.step is not None for each in inputs):
            inputs.sort(key=lambda each: each.step or 0)  # A shell's glob puts step-100 before step-20.
        _require_one_model(inputs)
        last = inputs[-1].stored.contents
        details = {key: value for key, value in last.details.items() if key not in ("foreign_names", "repaired_from")}
        meter = Meter(sum(inputs[-1].entry(key).nbytes for key in inputs[-1].names), progress)
        with build_checkpoint(store, layout=last.layout, details=details) as builder:
            sources = [{"path": str(each.stored.store), "step": each.step} for each in inputs]
            builder.contents.provenance = provenance() | {"average_of": sources}
            _add_means(builder, inputs, dtype, meter)
    lengths = builder.contents.file_lengths()
    tensors = sum(entry.dtype is not None for entry in builder.contents.entries.values())
    return Written(str(store), tensors, sum(lengths.values()), list(lengths), notes)


def _open(stored: StoredCheckpoint) -> _Input:
    prefix = "".join(f"{level}." for level in model_container(stored.contents))
    keys = CheckpointKeys(stored, [name.removeprefix(prefix) for name in likely_model_keys(stored.contents)])
    if not keys.model:
        raise ConfigError(f"{stored.store} holds no weights, so it cannot be averaged.")
    return _Input(stored, stored.step(), keys, {name.removeprefix(keys.prefix): name for name in keys.model})


def _require_one_model(inputs: Sequence[_Input]) -> None:
    last = inputs[-1]
    for each in inputs:
        different = each.names.keys() ^ last.names.keys()
        different = different or {key for key in last.names if _form(each.entry(key)) != _form(last.entry(key))}
        if different:
            raise IncompleteCheckpointError(
                f"{each.stored.store} and {last.stored.store} are not of one model: they differ in the names, shapes "
                f"or types of {summarize_names(different)}. Nothing was written. See `stagewise diff`."
            )


def _form(entry: Entry) -> object:
    return entry.shape, "float" if entry.dtype and entry.dtype.is_floating_point else entry.dtype


def _add_means(builder: Builder, inputs: Sequence[_Input], dtype: torch.dtype | None, meter: Meter) -> None:
    last = inputs[-1]
    first_key: dict[object, str] = {}
    for key, name in last.names.items():
        entry = last.entry(key)
        if any(open_subclass(each.stored, each.names[key]) for each in inputs):
            raise ConfigError(
                f"{summarize_names([key])} is a tensor subclass, such as a quantized weight, whose mean could not be "
                "stored in the same form. Average before quantizing."
            )
        if entry.dtype is None:
            builder.add(key, last.keys.read_model_value(name), Role.MODEL)
        elif (tied := first_key.setdefault(tuple(tuple(each.entry(key).chunks) for each in inputs), key)) != key:
            builder.tie(key, tied)
        elif entry.dtype.is_floating_point or entry.dtype.is_complex:
            wanted = dtype if dtype and entry.dtype.is_floating_point else entry.dtype
            builder.add(key, _mean(inputs, key, wanted), Role.MODEL)
        else:
            builder.add(key, last.stored.read(name), Role.MODEL)
        meter.advance(entry.nbytes)


def _mean(inputs: Sequence[_Input], key: str, dtype: torch.dtype) -> torch.Tensor:
    """The sum is twice as wide as the weights, so one that is the same in all inputs comes out bit for bit."""
    widest = max((each.entry(key).dtype or dtype).itemsize for each in inputs)
    wide = torch.complex128 if dtype.is_complex else torch.float64 if widest >= 4 else torch.float32
    total = torch.zeros(inputs[-1].entry(key).shape, dtype=wide, device="cpu")
    for each in inputs:
        for region, slab in slabs(each.stored, each.names[key]):
            total[region] += slab.to(wide)
        each.stored.chunks.close()  # A hundred inputs must not hold their files open together.
    return total.div_(len(inputs)).to(dtype)
