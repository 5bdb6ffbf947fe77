"""The errors that Stagewise raises. Each message says what happened, where, and what to do."""


class StagewiseError(Exception):
    """The base of every error below."""


class ConfigError(StagewiseError):
    """A setting, an argument or an input file cannot be used as given."""


class LayoutError(StagewiseError):
    """The model cannot be split into the stages that were asked for."""


class KeyCollisionError(StagewiseError):
    """Different values would be saved under one name, so all but one would be lost."""


class IncompleteCheckpointError(StagewiseError):
    """The names or shapes in a checkpoint are not those of the model."""


class CheckpointNotFoundError(IncompleteCheckpointError):
    """The path holds no committed checkpoint."""


class CheckpointRemovedError(CheckpointNotFoundError):
    """The checkpoint was deleted or replaced while it was read, as by a running job's retention. It was not damaged."""


class CorruptCheckpointError(StagewiseError):
    """A file of a committed checkpoint is missing, cut short or changed."""


class UnsupportedCheckpointError(StagewiseError):
    """The checkpoint may be sound, but it is too new, too large or not safe to open."""


class NonFiniteError(StagewiseError):
    """The weights have diverged to NaN or infinity. They were not saved, and a restart would diverge again."""


class LostRankError(StagewiseError):
    """Another rank died, or did not make the same call in time."""


class StorageError(StagewiseError):
    """The storage failed. This says nothing about the checkpoints on it."""


class OutageError(StorageError):
    """An object store gave no answer, so a write that was sent to it may yet take effect."""


class FolderInUseError(StorageError):
    """Another running job saves to the same folder."""
