"""To the stock trainer and to accelerate, each replica is one process. Its other stages get what the first reads."""

from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import initialize_tensors, recursively_apply, send_to_device
from torch import nn

from stagewise import Pipeline
from stagewise.checkpoint import Collectives

T = TypeVar("T")


class Replica:
    """This rank's pipeline among the job's. Constructing it is collective."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.index, self.count = pipeline.dp_rank, pipeline.dp_degree
        self.world = self._stages = Collectives()
        self._peers = None
        if self.count > 1:
            pipelines: list[list[int]] = [[] for _ in range(self.count)]
            for rank, replica in enumerate(self.world.all_gather(self.index)):
                pipelines[replica].append(rank)
            self._stages = Collectives(dist.new_subgroups_by_enumeration(pipelines, backend="gloo")[0])
            self._peers = dist.new_subgroups_by_enumeration([list(each) for each in zip(*pipelines, strict=True)])[0]
        self.is_first_stage = self._stages.is_coordinator

    def from_first_stage(self, batches: T) -> T:
        """On the host. A collator or a dataset may draw from any generator, so the stages' own batches may differ."""
        return self._stages.broadcast(send_to_device(batches, "cpu") if self.is_first_stage else batches)

    def from_last_stage(self, figures: T) -> T:
        return self._stages.all_gather(figures)[-1]

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """The replicas' tensors, joined along their rows."""
        tensor = torch.atleast_1d(tensor).contiguous()
        if self._peers is None:
            return tensor
        gathered = [torch.empty_like(tensor) for _ in range(self.count)]
        dist.all_gather(gathered, tensor, group=self._peers)
        return torch.cat(gathered)


class ReplicaAccelerator(Accelerator):
    """Shards the data and gathers tensors by replica, and leaves the model alone."""

    def __init__(self, replica: Replica, **arguments: Any) -> None:
        self._replica = replica
        super().__init__(**arguments)

    @property
    def num_processes(self) -> int:
        return self._replica.count

    @property
    def process_index(self) -> int:
        return self._replica.index

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(self._replica.gather, send_to_device(tensor, self.device), error_on_other_type=True)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return model

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        return self.dispatching_by_replica(super().prepare_data_loader(*args, **kwargs))

    def dispatching_by_replica(self, loader: T) -> T:
        """The loader of an iterable dataset asks the global state how many processes to deal its batches out to."""
        if isinstance(loader, DataLoaderDispatcher):
            loader.state, loader._fetch_batches = self, partial(self._fetch_on_rank_0, loader)
        return loader

    def _fetch_on_rank_0(self, loader: DataLoaderDispatcher, iterator: Any) -> Any:
        """The first replica's other stages only receive, as the other replicas do."""
        loader.state = SimpleNamespace(num_processes=self.num_processes, process_index=self._replica.world.rank)
        try:
            batch, description = DataLoaderDispatcher._fetch_batches(loader, iterator)
        finally:
            loader.state = self
        if batch is None and description[0] is not None:
            batch = initialize_tensors(description[0])
        return batch, description
