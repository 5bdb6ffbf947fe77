"""Saving and loading. ``stagewise`` itself exports what a training loop needs; this adds what a framework needs."""

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.run.restarts import DivergenceRecord, resume_job
from stagewise.checkpoint.run.schedule import PREEMPTION_SIGNALS
from stagewise.checkpoint.state.items import Item, Kind, collect
from stagewise.checkpoint.state.random_state import random_state, restore_random_state
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.files import locate_file
from stagewise.checkpoint.storage.store import without_secrets

__all__ = [
    "PREEMPTION_SIGNALS",
    "Collectives",
    "DivergenceRecord",
    "Item",
    "Kind",
    "PathLike",
    "Store",
    "collect",
    "locate_file",
    "open_store",
    "random_state",
    "restore_random_state",
    "resume_job",
    "without_secrets",
]
