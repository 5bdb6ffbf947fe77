"""What a checkpoint records of where it comes from."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

_sources: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


def note_source(parts: Sequence[nn.Module], path: str, step: int | None) -> None:
    """Remember where a load took these parts' weights from, for their next saves."""
    for part in parts[:1]:
        _sources[part] = {"path": path, "step": step}


def provenance(parts: Sequence[nn.Module] = ()) -> dict[str, Any]:
    return {
        "written_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "torch": str(torch.__version__),
        "stagewise": _own_version(),
        "loaded_from": _sources.get(parts[0]) if parts else None,
    }


@cache
def _own_version() -> str | None:
    """The library is installed by itself or with the trainer, or is only on the path."""
    for distribution in ("stagewise", "torchtitan-stagewise"):
        for found in metadata.distributions(name=distribution):
            return found.version
    return None
