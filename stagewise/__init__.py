"""Pipeline stages that keep their names, and checkpoints that are always whole."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stagewise.errors import (
    CheckpointNotFoundError,
    CheckpointRemovedError,
    ConfigError,
    CorruptCheckpointError,
    FolderInUseError,
    IncompleteCheckpointError,
    KeyCollisionError,
    LayoutError,
    LostRankError,
    NonFiniteError,
    OutageError,
    StagewiseError,
    StorageError,
    UnsupportedCheckpointError,
)
from stagewise.pipeline.layout import Layout, Stage

if TYPE_CHECKING:
    from stagewise.checkpoint.audit.planner import AuditedSavePlanner
    from stagewise.checkpoint.load.loader import LoadReport, load
    from stagewise.checkpoint.load.mapping import Checkpoint
    from stagewise.checkpoint.load.reader import VerifiedStorageReader
    from stagewise.checkpoint.run.checkpointer import Checkpointer
    from stagewise.checkpoint.run.reading import follow, open_checkpoint
    from stagewise.checkpoint.run.retention import KeepBest
    from stagewise.checkpoint.run.schedule import SaveSchedule
    from stagewise.checkpoint.save.saver import SaveReport, save
    from stagewise.checkpoint.save.writer import AtomicStorageWriter
    from stagewise.huggingface.loading import PretrainedReport, load_pretrained
    from stagewise.huggingface.saving import save_pretrained
    from stagewise.pipeline.materialization import materialize
    from stagewise.pipeline.planning import plan_stages
    from stagewise.pipeline.split import split_model
    from stagewise.pipeline.ties import TiedWeights
    from stagewise.training.pipeline import Pipeline

# These need torch, which takes seconds to import; `stagewise --help` must not wait for it.
_ON_FIRST_USE = {
    "AtomicStorageWriter": "checkpoint.save.writer",
    "AuditedSavePlanner": "checkpoint.audit.planner",
    "Checkpoint": "checkpoint.load.mapping",
    "Checkpointer": "checkpoint.run.checkpointer",
    "KeepBest": "checkpoint.run.retention",
    "LoadReport": "checkpoint.load.loader",
    "Pipeline": "training.pipeline",
    "PretrainedReport": "huggingface.loading",
    "SaveReport": "checkpoint.save.saver",
    "SaveSchedule": "checkpoint.run.schedule",
    "TiedWeights": "pipeline.ties",
    "VerifiedStorageReader": "checkpoint.load.reader",
    "follow": "checkpoint.run.reading",
    "load": "checkpoint.load.loader",
    "load_pretrained": "huggingface.loading",
    "materialize": "pipeline.materialization",
    "open_checkpoint": "checkpoint.run.reading",
    "plan_stages": "pipeline.planning",
    "save": "checkpoint.save.saver",
    "save_pretrained": "huggingface.saving",
    "split_model": "pipeline.split",
}

__all__ = [
    "AtomicStorageWriter",
    "AuditedSavePlanner",
    "Checkpoint",
    "CheckpointNotFoundError",
    "CheckpointRemovedError",
    "Checkpointer",
    "ConfigError",
    "CorruptCheckpointError",
    "FolderInUseError",
    "IncompleteCheckpointError",
    "KeepBest",
    "KeyCollisionError",
    "Layout",
    "LayoutError",
    "LoadReport",
    "LostRankError",
    "NonFiniteError",
    "OutageError",
    "Pipeline",
    "PretrainedReport",
    "SaveReport",
    "SaveSchedule",
    "Stage",
    "StagewiseError",
    "StorageError",
    "TiedWeights",
    "UnsupportedCheckpointError",
    "VerifiedStorageReader",
    "follow",
    "load",
    "load_pretrained",
    "materialize",
    "open_checkpoint",
    "plan_stages",
    "save",
    "save_pretrained",
    "split_model",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
    return getattr(import_module(f"stagewise.{_ON_FIRST_USE[name]}"), name)
