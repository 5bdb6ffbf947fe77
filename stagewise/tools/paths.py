"""The paths that users give: what is at one, and writing to one without harming what is there."""

import re

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.step_folders import address_of, find_run
from stagewise.checkpoint.storage import LocalStore, PathLike, Store, open_store
from stagewise.checkpoint.storage.files import is_file
from stagewise.checkpoint.storage.store import TEMPORARY_PREFIX
from stagewise.errors import CheckpointNotFoundError, ConfigError
from stagewise.names import printable

RESCUE_PART = re.compile(r"rank-([0-9]+)\.part-([0-9]+)")
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")

_MOST_SUBFOLDERS = 16


def open_step(path: PathLike | Store) -> StoredCheckpoint:
    """Open a checkpoint, or say in one line what is at ``path`` instead."""
    store = open_store(path)
    if not commit.holds_checkpoint(store):
        raise CheckpointNotFoundError(f"{store} {describe_non_checkpoint(store)}")
    return StoredCheckpoint(store)


def describe_non_checkpoint(store: Store) -> str:
    """The rest of a sentence about a path that holds no checkpoint."""
    wanted = "Give the folder of one step, such as outputs/checkpoint/step-100."
    if is_file(store):
        return f"is a single file, and a checkpoint is a folder. {wanted}"
    names = store.names()
    if not names:
        if not isinstance(store, LocalStore):
            return f"does not exist or is empty. {wanted}"
        return f"{'is empty' if store.path.is_dir() else 'does not exist'}. {wanted}"
    if commit.MARKER in names:
        return "holds a save that never finished, or a step that is being deleted. Use another step."
    if run := find_run(store):
        steps = run.steps()
        advice = f"Give one of its steps, such as {run.step(steps[-1])}." if steps else "It has no committed step."
        return f"is a run's folder. {advice}"
    if any(map(RESCUE_PART.fullmatch, names)):
        return "is a rescue folder. Make a checkpoint of it with `stagewise repair`."
    if any(name.endswith(".safetensors") for name in names):
        return "is a Hugging Face model, not a checkpoint. Convert it with `stagewise import`."
    for name in names if len(names) <= _MOST_SUBFOLDERS else ():  # As OLMo-core's model_and_optim.
        if store.size(name) is None and store.child(name).size(commit.METADATA) is not None:
            return f"has a checkpoint in a subfolder. Give {printable(str(store.child(name)))}."
    if any(name.endswith(TORCH_SUFFIXES) for name in names):
        return "holds torch.save files, not a checkpoint. If each is a stage, join them with `stagewise repair`."
    return f"is not a checkpoint: it has no {commit.METADATA}. {wanted}"


def unused_folder(path: PathLike | Store, *inputs: Store) -> Store:
    """The store for a command's output, which must be new or empty and lie in none of its inputs."""
    store = open_store(path)
    require_outside(store, *inputs)
    names = [name for name in store.names() if name == commit.MARKER or not name.startswith(TEMPORARY_PREFIX)]
    # What a killed command left is no reason to refuse its second try.
    unfinished = commit.MARKER in names and not commit.holds_checkpoint(store)
    if is_file(store) or (names and not unfinished):
        raise ConfigError(f"{store} already exists, and nothing is written over. Choose a new folder, or delete it.")
    return store


def require_outside(output: Store, *inputs: Store) -> None:
    for source in inputs:
        if f"{address_of(output)}/".startswith(f"{address_of(source)}/"):
            raise ConfigError(f"{output} lies in the input {source}, which is never changed. Write it somewhere else.")
