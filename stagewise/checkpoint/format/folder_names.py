"""The names in a run's folder, and taking a step out of its run without deleting it.

A step is ``step-N``, and nothing else may pass for one. To set it aside, its folder is renamed where that is one call.
Elsewhere a small marker does the same at once, and the files are moved only if their place is needed: by a later save
of that step. Each file that was moved stays moved, however often that is cut.
"""

import contextlib
import itertools
import re

from stagewise.checkpoint.storage import LocalStore, Store
from stagewise.errors import StorageError

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
ASIDE_MARKER = ".set-aside"


def step_name(step: int) -> str:
    return f"step-{step}"


def step_number(name: str) -> int | None:
    found = _STEP.fullmatch(name)
    return int(found[1]) if found else None


def name_aside(store: Store, reason: str) -> str:
    """An unused name beside ``store``. Upstream takes any name with ``step-<digits>`` in it for a step, so not that."""
    stem = re.sub(r"step-(?=[0-9])", "step_", store.name)
    names = (f"{stem}.{reason}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not store.sibling(name).names())


def set_aside(store: Store, reason: str) -> str:
    """Returns what became of it, as the end of a sentence."""
    name = name_aside(store, reason)
    if isinstance(store, LocalStore):
        with contextlib.suppress(StorageError):  # A mounted bucket may rename files, but not folders.
            store.rename(name)
        if not store.is_link and not store.names():
            return f"was moved to {store.sibling(name)}"
    store.put(ASIDE_MARKER, name.encode())
    return f"no longer counts: {store} is marked with a file {ASIDE_MARKER}"


def is_set_aside(store: Store) -> bool:
    return store.size(ASIDE_MARKER) is not None


def clear_for_a_save(store: Store) -> None:
    """If the folder is marked, move its files to the name that the marker has for them."""
    if (marker := store.read(ASIDE_MARKER)) is None:
        return
    name = marker.decode() if re.fullmatch(rb"\w[\w.-]*", marker) else name_aside(store, "aside")
    target = store.sibling(name)
    target.make()
    store.move_files(target, but=ASIDE_MARKER)
    store.delete(ASIDE_MARKER)
