"""Replicated data parallelism that sums its gradients, and resumes exactly."""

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
