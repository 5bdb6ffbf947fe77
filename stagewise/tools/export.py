"""A checkpoint as one ``torch.save`` file, written a tensor at a time."""

import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stagewise._torch import PyTorchFileWriter, rebuild_tensor
from stagewise.checkpoint.format.index import Contents, Role, Shape
from stagewise.checkpoint.format.key_patterns import split_optimizer_key
from stagewise.checkpoint.format.keys import has_guessed_roles, unflatten
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.subclasses.entries import outer_name, read_whole
from stagewise.checkpoint.format.subclasses.parts import is_wrapper
from stagewise.checkpoint.format.tensor_bytes import is_dense
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.files import is_file, locate_file, whole_file
from stagewise.checkpoint.storage.store import Sink
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.huggingface.folder_writer import Written, never_filled
from stagewise.names import summarize_names
from stagewise.tools.paths import open_step, require_outside
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.tensors import read_tensor, slabs
from stagewise.tools.verify import name_findings


@dataclass(frozen=True, eq=False)
class _Deferred:
    """Is pickled as a tensor, whose bytes follow later."""

    dtype: torch.dtype
    shape: Shape
    read: Callable[[], torch.Tensor]


def export_to_file(
    checkpoint: PathLike | Store,
    out: PathLike,
    *,
    dtype: torch.dtype | None = None,
    roles: Iterable[Role] = (Role.MODEL,),
    progress: Progress | None = None,
) -> Written:
    """Write the state of ``roles``, nested as it was saved. ``dtype`` applies to floating-point weights."""
    folder, name = locate_file(out)
    with open_step(checkpoint) as stored:
        target = open_store(out)
        require_outside(target, stored.store)
        if is_file(target) or target.names():
            raise ConfigError(f"{target} already exists, and nothing is written over. Choose another name.")
        notes = require_whole(stored)
        roles = list(roles)
        weights_only = roles == [Role.MODEL]  # All state is exported as it is, to be looked into.
        names = [name for role in roles for name in stored.contents.names(role)]
        if not names:
            raise ConfigError(f"{stored.store} holds no weights. Pass --all-state to export what it does hold.")
        notes += _left_out_by_guess(stored.contents, names)
        state = unflatten(stored.contents, _placeholders(stored, names, dtype, weights_only))
        folder.make()
        with whole_file(folder, name) as sink:
            count = _write_archive(sink, state, progress)
    return Written(str(target), count, folder.size(name) or 0, [name], notes)


def require_whole(stored: StoredCheckpoint) -> list[str]:
    """An export would hide that a checkpoint has lost tensors, so it stops here. Guesses are returned as notes."""
    found = name_findings(stored.contents, None)
    for finding in found:
        if finding.certain:
            raise IncompleteCheckpointError(f"{stored.store} was not exported. {finding.message}")
    return [finding.message for finding in found]


def _left_out_by_guess(contents: Contents, exported: list[str]) -> list[str]:
    left_out = contents.entries.keys() - set(exported) if has_guessed_roles(contents) else ()
    tensors = [name for name in left_out if contents.entries[name].dtype and not split_optimizer_key(name)]
    if not tensors:
        return []
    return [f"Guessed from their names to be no weights, and left out: {summarize_names(tensors)}. See --all-state."]


def _placeholders(stored: StoredCheckpoint, names: list[str], dtype: torch.dtype | None, check: bool) -> dict[str, Any]:
    tied: dict[object, _Deferred] = {}
    values = {}
    for name in names:
        entry = stored.contents.entries[name]
        if outer_name(name) != name:
            continue
        if entry.dtype is None:
            values[name] = read_whole(stored, name)
            continue
        wanted = dtype if dtype and entry.role is Role.MODEL and entry.dtype.is_floating_point else entry.dtype
        values[name] = tied.setdefault(
            entry.chunks, _Deferred(wanted, entry.shape, partial(_read, stored, name, wanted, check))
        )
    return values


def _read(stored: StoredCheckpoint, name: str, dtype: torch.dtype, check: bool) -> torch.Tensor:
    entry = stored.contents.entries[name]
    if dtype == entry.dtype:
        tensor = read_tensor(stored, name)
    else:
        tensor = torch.empty(entry.shape, dtype=dtype)
        for region, slab in slabs(stored, name):
            tensor[region] = slab
    # Any module may be in this file, and some mark single values with NaN. materialize() leaves nothing else.
    may_be_unfilled = (
        check and is_dense(tensor) and dtype.is_floating_point and dtype.itemsize > 1 and tensor.numel() > 1
    )
    if may_be_unfilled and tensor.reshape(-1)[0].isnan() and tensor.isnan().all():
        raise never_filled(name)
    return tensor


def _write_archive(sink: Sink, state: dict[Any, Any], progress: Progress | None) -> int:
    """``torch.save`` wants every tensor in memory at once, so its two steps are taken here one after the other."""
    index = io.BytesIO()
    pickler = _Pickler(index)
    pickler.dump(state)
    failsafe = _FirstError(sink)
    archive = PyTorchFileWriter(failsafe)  # type: ignore[call-overload]
    meter = Meter(sum(record.nbytes for record in pickler.records), progress)
    try:
        archive.write_record("data.pkl", index.getvalue(), index.tell())
        archive.write_record("byteorder", sys.byteorder, len(sys.byteorder))
        for record in pickler.records:
            tensor = record.read()
            if not tensor.is_contiguous() or tensor.storage_offset() or tensor.is_conj() or tensor.is_neg():
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
            archive.write_record(f"data/{record.key}", tensor.untyped_storage(), record.nbytes)
            del tensor
            failsafe.check()
            meter.advance(record.nbytes)
    finally:
        archive.write_end_of_file()
    failsafe.check()
    return len(pickler.records)


@dataclass(frozen=True)
class _Record:
    key: int
    nbytes: int
    read: Callable[[], torch.Tensor]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self.records: list[_Record] = []

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Record):
            return "storage", torch.UntypedStorage, str(value.key), "cpu", value.nbytes
        if torch.is_storage(value):
            raise ConfigError(
                "a sparse or quantized value cannot be exported. Load the checkpoint and save it instead."
            )
        return None

    def reducer_override(self, value: Any) -> Any:
        if is_dense(value) and not is_wrapper(value):  # Inside a value that DCP stored whole.
            value = _Deferred(value.dtype, tuple(value.shape), value.detach)
        if not isinstance(value, _Deferred):
            return NotImplemented
        form = torch.empty(value.shape, dtype=value.dtype, device="meta")
        self.records.append(_Record(len(self.records), form.nbytes, value.read))
        hooks: OrderedDict[int, object] = OrderedDict()
        arguments = (self.records[-1], 0, value.shape, form.stride(), False, hooks, value.dtype)
        return rebuild_tensor, arguments


class _FirstError:
    """An exception that passes through torch's zip writer loses its message and leaves the writer unable to close."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> None:
        try:
            if self._error is None:
                self._sink.write(data)
        except BaseException as error:
            self._error = error

    def check(self) -> None:
        if self._error is not None:
            raise self._error
