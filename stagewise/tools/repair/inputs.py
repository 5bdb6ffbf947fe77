"""Telling which of the three kinds of input a repair was given, and reading the kind with prefixed keys."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.key_patterns import stage_prefix
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.storage import PathLike, open_store
from stagewise.checkpoint.storage.files import is_file, locate_file
from stagewise.errors import CheckpointNotFoundError, ConfigError, CorruptCheckpointError, IncompleteCheckpointError
from stagewise.names import natural_key
from stagewise.tools.findings import coverage_findings, file_findings
from stagewise.tools.paths import RESCUE_PART, TORCH_SUFFIXES, describe_non_checkpoint
from stagewise.tools.reference_model import ReferenceModel
from stagewise.tools.repair.rescue_folder import read_rescue
from stagewise.tools.repair.saved_stages import LazyEntry, RepairInput, SavedPart, assign_roles
from stagewise.tools.repair.torch_save_files import read_stage_files
from stagewise.tools.tensors import read_whole
from stagewise.tools.verify import name_findings

_WANTED = "Give a checkpoint with PP0_ keys, a rescue folder, or one torch.save file for each stage."


@contextlib.contextmanager
def open_input(paths: Sequence[PathLike], against: ReferenceModel | None = None) -> Iterator[RepairInput]:
    """Open one folder, or two or more files. Nothing in them is changed, and no tensor is read yet."""
    with contextlib.ExitStack() as stack:
        yield _open(paths, against, stack)


def _open(paths: Sequence[PathLike], against: ReferenceModel | None, stack: contextlib.ExitStack) -> RepairInput:
    stores = [open_store(path) for path in paths]
    if len(stores) != 1:
        if strangers := [store for store in stores if not is_file(store)]:
            raise CheckpointNotFoundError(f"{strangers[0]} is not a file. {_WANTED}")
        return read_stage_files([locate_file(path) for path in paths], stack)
    store, names = stores[0], sorted(stores[0].names(), key=natural_key)
    if commit.holds_checkpoint(store):
        return _read_prefixed(stack.enter_context(StoredCheckpoint(store)), against)
    if any(map(RESCUE_PART.fullmatch, names)):
        return read_rescue(store, stack)
    files = [name for name in names if name.endswith(TORCH_SUFFIXES) and store.size(name) is not None]
    if len(files) > 1:
        return read_stage_files([(store, name) for name in files], stack)
    if files or is_file(store):
        raise CheckpointNotFoundError(f"{store} is a single file, or holds only one. {_WANTED}")
    raise CheckpointNotFoundError(
        f"{store} {describe_non_checkpoint(store).partition(' Give the folder')[0]} {_WANTED}"
    )


def _read_prefixed(stored: StoredCheckpoint, against: ReferenceModel | None) -> RepairInput:
    contents = stored.contents
    for finding in (*file_findings(stored), *coverage_findings(contents)):
        if finding.kind != "mirror":
            raise CorruptCheckpointError(f"{stored.store} cannot be repaired. {finding.message}")
    by_stage: dict[int | None, list[LazyEntry]] = {}
    for name, entry in contents.entries.items():
        read = partial(read_whole, stored, name)
        value = LazyEntry(entry.role, contents.path_of(name), entry.dtype, entry.shape, read, entry.chunks)
        by_stage.setdefault(stage_prefix(name), []).append(value)
    unprefixed = by_stage.pop(None, [])
    source = RepairInput("prefixes", str(stored.store))
    for number in sorted(number for number in by_stage if number is not None):
        part = SavedPart(f"PP{number}", (number,))
        source.add(assign_roles(by_stage[number]), part.values, number)
        source.parts += [part] if part.values else []
    if not source.parts:
        raise _nothing_to_restore(stored, against)
    source.add(assign_roles(unprefixed), source.unassigned, -1)
    return source


def _nothing_to_restore(stored: StoredCheckpoint, against: ReferenceModel | None) -> Exception:
    found = [finding for finding in name_findings(stored.contents, against) if finding.kind != "prefixed"]
    if lost := [finding.message for finding in found if finding.certain]:
        return IncompleteCheckpointError(
            f"{stored.store} cannot be repaired: what it lacks is in none of its files. {' '.join(lost)}"
        )
    doubt = "" if against or stored.contents.layout else " If layers were lost when it was saved, --against names them."
    return ConfigError(f"{stored.store} has no weights under a prefix such as PP0_, so no name needs restoring.{doubt}")
