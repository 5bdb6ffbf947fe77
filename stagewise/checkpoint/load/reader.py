"""The storage reader with which ``dcp.load`` fills live tensors from verified chunks."""

from collections.abc import Collection
from typing import Any

import torch
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, ReadItem, StorageReader
from torch.futures import Future

from stagewise.checkpoint.format.index import Chunk
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint


class VerifyingReader(StorageReader):
    """Serves the tensors called ``names``."""

    def __init__(self, stored: StoredCheckpoint, names: Collection[str]) -> None:
        self._stored = stored
        self._entries = {name: stored.contents.entries[name] for name in names}

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def reset(self, checkpoint_id: Any = None) -> None:
        """The folder is fixed at construction."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """``ReadPlanner`` works from the entries, so nothing is converted for DCP."""
        return Metadata({})

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        for name in self._entries:
            self._stored.check_coverage(name)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Read each file from front to back."""
        return LoadPlan(sorted(plan.items, key=lambda item: (self._chunk(item).file, self._chunk(item).offset)))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        with torch.no_grad():
            for item in plan.items:
                name, target = item.storage_index.fqn, planner.resolve_tensor(item).detach()
                if target.numel() and (dtype := self._entries[name].dtype):
                    self._stored.chunks.read_box(name, self._chunk(item), dtype, tuple(item.storage_offsets), target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _chunk(self, item: ReadItem) -> Chunk:
        return self._entries[item.storage_index.fqn].chunks[item.storage_index.index or 0]
