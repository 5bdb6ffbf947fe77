"""Saving and loading. ``stagewise`` itself exports what a training loop needs; this adds what our trainers need."""

from stagewise.checkpoint.collectives import Collectives as Collectives
from stagewise.checkpoint.run.local_tier.handover import hand_over_snapshots as hand_over_snapshots
from stagewise.checkpoint.run.local_tier.lineage import LINEAGE_FILE as LINEAGE_FILE
from stagewise.checkpoint.run.restarts import DivergenceRecord as DivergenceRecord
from stagewise.checkpoint.run.restarts import resume_job as resume_job
from stagewise.checkpoint.run.schedule import PREEMPTION_SIGNALS as PREEMPTION_SIGNALS
from stagewise.checkpoint.run.schedule import Decision as Decision
from stagewise.checkpoint.state.items import Item as Item
from stagewise.checkpoint.state.items import Kind as Kind
from stagewise.checkpoint.state.items import collect as collect
from stagewise.checkpoint.state.random_state import random_state as random_state
from stagewise.checkpoint.state.random_state import restore_random_state as restore_random_state
from stagewise.checkpoint.storage import PathLike as PathLike
from stagewise.checkpoint.storage import Store as Store
from stagewise.checkpoint.storage import open_store as open_store
from stagewise.checkpoint.storage.files import locate_file as locate_file
from stagewise.checkpoint.storage.store import without_secrets as without_secrets
