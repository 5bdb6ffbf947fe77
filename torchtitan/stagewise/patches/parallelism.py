"""Data and pipeline parallelism that sums gradients on any backend, and resumes exactly."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage
from torchtitan.distributed import ParallelDims


class ReplicatingDims(ParallelDims):
    """Runs replicated data parallelism as HSDP with one shard.

    Upstream's DDP averages gradients that are already divided by the global token count, and refuses PP and TP.
    DDP also regroups its buckets after the first step, which changes the order of sums after a resume.
    """

    @property
    def fsdp_enabled(self) -> bool:
        return super().fsdp_enabled or self.dp_replicate_enabled

    def _mesh_exist(self, name: str, degree: int) -> bool:
        return super()._mesh_exist(name, degree) or (name == "fsdp" and self.dp_replicate_enabled)


def sum_fsdp_gradients_plainly(part: nn.Module) -> None:
    """Upstream's divide factor of 1 makes FSDP reduce with ``PREMUL_SUM``, which gloo lacks. A sum is the same."""
    for module in part.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


class BufferKeepingStage(PipelineStage):
    """A stage learns its shapes from a trial forward at each start, so a resumed run has one more than an unbroken one.

    Torch restores the random state after it, but not buffers such as the experts' token counts.
    """

    _before_trial: list[tuple[torch.Tensor, torch.Tensor]] = []  # noqa: RUF012

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        self._before_trial = [(buffer, buffer.clone()) for buffer in self.submod.buffers()]
        return super()._prepare_forward_infra(*args, **kwargs)

    def _post_metadata_inference_cleanup(self) -> None:
        super()._post_metadata_inference_cleanup()
        for buffer, value in self._before_trial:
            buffer.copy_(value)
        self._before_trial = []
