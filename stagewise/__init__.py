"""Pipeline stages that keep their names, and checkpoints that are always whole."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stagewise.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    FolderInUseError,
    IncompleteCheckpointError,
    KeyCollisionError,
    LayoutError,
    LostRankError,
    OutageError,
    StagewiseError,
    StorageError,
    UnsupportedCheckpointError,
)
from stagewise.pipeline.layout import Layout, Stage

if TYPE_CHECKING:
    from stagewise.checkpoint.checkpointer import Checkpointer
    from stagewise.checkpoint.guard import AuditedSavePlanner
    from stagewise.checkpoint.loading import LoadReport, load
    from stagewise.checkpoint.saving import SaveReport, save
    from stagewise.checkpoint.schedule import SaveSchedule
    from stagewise.pipeline.planning import plan_stages
    from stagewise.pipeline.split import split_model
    from stagewise.pipeline.ties import TiedWeights

# These need torch, which takes seconds to import; `stagewise --help` must not wait for it.
_ON_FIRST_USE = {
    "AuditedSavePlanner": "checkpoint.guard",
    "Checkpointer": "checkpoint.checkpointer",
    "LoadReport": "checkpoint.loading",
    "SaveReport": "checkpoint.saving",
    "SaveSchedule": "checkpoint.schedule",
    "TiedWeights": "pipeline.ties",
    "load": "checkpoint.loading",
    "plan_stages": "pipeline.planning",
    "save": "checkpoint.saving",
    "split_model": "pipeline.split",
}

__all__ = [
    "AuditedSavePlanner",
    "CheckpointNotFoundError",
    "Checkpointer",
    "ConfigError",
    "CorruptCheckpointError",
    "FolderInUseError",
    "IncompleteCheckpointError",
    "KeyCollisionError",
    "Layout",
    "LayoutError",
    "LoadReport",
    "LostRankError",
    "OutageError",
    "SaveReport",
    "SaveSchedule",
    "Stage",
    "StagewiseError",
    "StorageError",
    "TiedWeights",
    "UnsupportedCheckpointError",
    "load",
    "plan_stages",
    "save",
    "split_model",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
    return getattr(import_module(f"stagewise.{_ON_FIRST_USE[name]}"), name)
