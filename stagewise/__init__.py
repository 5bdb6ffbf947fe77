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
    from stagewise.checkpoint.audit.planner import AuditedSavePlanner
    from stagewise.checkpoint.load.loader import LoadReport, load
    from stagewise.checkpoint.load.reader import VerifiedStorageReader
    from stagewise.checkpoint.run.checkpointer import Checkpointer
    from stagewise.checkpoint.run.schedule import SaveSchedule
    from stagewise.checkpoint.save.saver import SaveReport, save
    from stagewise.checkpoint.save.writer import AtomicStorageWriter
    from stagewise.pipeline.materialization import materialize
    from stagewise.pipeline.planning import plan_stages
    from stagewise.pipeline.split import split_model
    from stagewise.pipeline.ties import TiedWeights

# These need torch, which takes seconds to import; `stagewise --help` must not wait for it.
_ON_FIRST_USE = {
    "AtomicStorageWriter": "checkpoint.save.writer",
    "VerifiedStorageReader": "checkpoint.load.reader",
    "AuditedSavePlanner": "checkpoint.audit.planner",
    "Checkpointer": "checkpoint.run.checkpointer",
    "LoadReport": "checkpoint.load.loader",
    "SaveReport": "checkpoint.save.saver",
    "SaveSchedule": "checkpoint.run.schedule",
    "TiedWeights": "pipeline.ties",
    "load": "checkpoint.load.loader",
    "materialize": "pipeline.materialization",
    "plan_stages": "pipeline.planning",
    "save": "checkpoint.save.saver",
    "split_model": "pipeline.split",
}

__all__ = [
    "AtomicStorageWriter",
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
    "VerifiedStorageReader",
    "load",
    "materialize",
    "plan_stages",
    "save",
    "split_model",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
    return getattr(import_module(f"stagewise.{_ON_FIRST_USE[name]}"), name)
