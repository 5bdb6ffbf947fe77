"""Pipeline stages that keep their names, and checkpoints that are always whole."""

from typing import TYPE_CHECKING

from stagewise._exports import lazy_exports
from stagewise.errors import CheckpointNotFoundError as CheckpointNotFoundError
from stagewise.errors import CheckpointRemovedError as CheckpointRemovedError
from stagewise.errors import ConfigError as ConfigError
from stagewise.errors import CorruptCheckpointError as CorruptCheckpointError
from stagewise.errors import FolderInUseError as FolderInUseError
from stagewise.errors import IncompleteCheckpointError as IncompleteCheckpointError
from stagewise.errors import KeyCollisionError as KeyCollisionError
from stagewise.errors import LayoutError as LayoutError
from stagewise.errors import LostRankError as LostRankError
from stagewise.errors import NonFiniteError as NonFiniteError
from stagewise.errors import OutageError as OutageError
from stagewise.errors import StagewiseError as StagewiseError
from stagewise.errors import StorageError as StorageError
from stagewise.errors import UnsupportedCheckpointError as UnsupportedCheckpointError
from stagewise.pipeline.layout import Layout as Layout
from stagewise.pipeline.layout import Stage as Stage

if TYPE_CHECKING:  # These need torch, and `stagewise --help` must not wait for it.
    from stagewise.checkpoint.audit.planner import AuditedSavePlanner as AuditedSavePlanner
    from stagewise.checkpoint.load.loader import LoadReport as LoadReport
    from stagewise.checkpoint.load.loader import load as load
    from stagewise.checkpoint.load.mapping import Checkpoint as Checkpoint
    from stagewise.checkpoint.load.reader import VerifiedStorageReader as VerifiedStorageReader
    from stagewise.checkpoint.run.checkpointer import Checkpointer as Checkpointer
    from stagewise.checkpoint.run.reading import follow as follow
    from stagewise.checkpoint.run.reading import open_checkpoint as open_checkpoint
    from stagewise.checkpoint.run.retention import KeepBest as KeepBest
    from stagewise.checkpoint.run.schedule import SaveSchedule as SaveSchedule
    from stagewise.checkpoint.save.saver import SaveReport as SaveReport
    from stagewise.checkpoint.save.saver import save as save
    from stagewise.checkpoint.save.writer import AtomicStorageWriter as AtomicStorageWriter
    from stagewise.huggingface.loading import PretrainedReport as PretrainedReport
    from stagewise.huggingface.loading import load_pretrained as load_pretrained
    from stagewise.huggingface.saving import save_pretrained as save_pretrained
    from stagewise.pipeline.materialization import materialize as materialize
    from stagewise.pipeline.planning import plan_stages as plan_stages
    from stagewise.pipeline.split import split_model as split_model
    from stagewise.pipeline.ties import TiedWeights as TiedWeights
    from stagewise.training.pipeline import Pipeline as Pipeline
    from stagewise.training.watchdog import Watchdog as Watchdog
else:
    __all__, __getattr__ = lazy_exports(__name__)
