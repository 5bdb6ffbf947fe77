"""The ranks of a job: which of them form a pipeline, which are replicas, and the device and groups of this one."""

import atexit
import logging
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from stagewise.checkpoint.collectives import Collectives, lost_contact_as_error
from stagewise.errors import ConfigError

logger = logging.getLogger("stagewise")

_DATA_DIMENSIONS = ("dp", "fsdp", "cp")
# A process group cannot be let go of on one rank alone, so pipelines over the same ranks share theirs.
_shared: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Ranks:
    """Every rank constructs it together. By default the ranks of one stage are neighbours, as in torchtitan."""

    def __init__(self, pp_degree: int | None, mesh: DeviceMesh | None) -> None:
        _join_process_group()
        self.device = _device(mesh)
        self.world = Collectives()
        with self.world.all_or_none("checking the ranks"):
            pp_degree = _checked_degree(pp_degree, mesh, self.world.size)
        if len(degrees := set(self.world.all_gather(pp_degree))) > 1:
            raise ConfigError(f"The ranks were given different pp_degrees, {sorted(degrees)}. Give all the same.")
        if mesh is None and self.world.size > 1:
            mesh = _default_mesh(self.device.type, pp_degree, self.world.size // pp_degree)
        self.mesh = mesh
        self.grid = _grid(mesh)
        """The global ranks, by replica, tensor-parallel rank and pipeline rank."""
        self.dp_degree, self.tp_degree, self.pp_degree = self.grid.shape
        self.dp_rank, self.tp_rank, self.pp_rank = (self.grid == self.world.rank).nonzero()[0].tolist()
        self.group = mesh.get_group("pp") if mesh is not None and pp_degree > 1 else None
        self.control, self.upward, self.downward = _link_groups(self.grid.flatten(0, 1).tolist())
        """This pipeline's groups: for messages on the host, and for tensors to higher and to lower ranks."""
        self.pipeline = None if self.control is None else Collectives(self.control)

    @property
    def data_dimensions(self) -> tuple[str, ...]:
        names = (self.mesh.mesh_dim_names or ()) if self.mesh is not None else ()
        return tuple(name for name in names if name.startswith(_DATA_DIMENSIONS))

    def groups_of_stage(self) -> list[dist.ProcessGroup]:
        """One for each dimension along which other ranks hold the same stages."""
        if self.mesh is None:
            return []
        return [self.mesh.get_group(name) for name in self.mesh.mesh_dim_names or () if name != "pp"]

    def sum(self, numbers: Sequence[float]) -> list[float]:
        """Over all ranks of the job."""
        sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.world.size > 1:
            with lost_contact_as_error(self.world):
                dist.all_reduce(sums, group=self.world.group)
        return sums.tolist()

    def disconnect(self) -> None:
        """Make the ranks that wait for this one fail now."""
        self.world.disconnect()
        if self.pipeline is not None:
            self.pipeline.disconnect()


def _join_process_group() -> None:
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backend = "gloo"
    if accelerator is not None and accelerator.type in ("cuda", "xpu"):
        backend = f"cpu:gloo,{accelerator.type}:{dist.get_default_backend_for_device(accelerator)}"
    shares_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if shares_store and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and os.environ.get("RANK") == "0":
        logger.warning(
            "torchrun keeps its store across restarts, so restarted ranks may find dead addresses in it, and a new "
            "node ends the job. Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1."
        )
    dist.init_process_group(backend)
    atexit.register(_leave_process_group)


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _device(mesh: DeviceMesh | None) -> torch.device:
    """This rank's accelerator, unless the job's process group is gloo's alone, which sends from the host only."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator is not None and accelerator.type in ("cuda", "xpu") else "cpu"
    if mesh is not None:
        kind = mesh.device_type
    elif dist.is_initialized() and f"{kind}:gloo" in dist.get_backend_config():
        kind = "cpu"
    if kind == "cpu":
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ and torch.accelerator.device_count() > 1:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    return torch.device(kind, torch.accelerator.current_device_index())


def _checked_degree(pp_degree: int | None, mesh: DeviceMesh | None, world_size: int) -> int:
    if mesh is not None:
        names = mesh.mesh_dim_names or ("",)
        if not all(name in ("pp", "tp") or name.startswith(_DATA_DIMENSIONS) for name in names):
            raise ConfigError(
                f"The mesh has the dimensions {mesh.mesh_dim_names}. Name them 'pp', 'tp', and 'dp' for the one along "
                "which the batch differs; several of those may start with 'dp', 'fsdp' or 'cp'."
            )
        if mesh.size() != world_size:
            raise ConfigError(f"The mesh has {mesh.size()} of the job's {world_size} ranks. Pass the whole mesh.")
        in_mesh = mesh["pp"].size() if "pp" in names else 1
        if pp_degree not in (None, in_mesh):
            raise ConfigError(f"pp_degree is {pp_degree}, and the mesh has {in_mesh} pipeline ranks. Leave it out.")
        return in_mesh
    if pp_degree is None:
        return world_size
    if type(pp_degree) is not int or pp_degree < 1:
        raise ConfigError(f"pp_degree is {pp_degree!r}. It counts the pipeline's ranks, so give 1 or more.")
    if world_size % pp_degree:
        raise ConfigError(
            f"pp_degree is {pp_degree}, and the job has {world_size} rank{'s' * (world_size > 1)}. Start it on a "
            f"multiple of {pp_degree}, as with torchrun --nproc-per-node {pp_degree}, or leave pp_degree out."
        )
    return pp_degree


def _default_mesh(device_type: str, pp_degree: int, dp_degree: int) -> DeviceMesh:
    shared, key = _shared_by_job(), (device_type, pp_degree)
    if key not in shared:
        shared[key] = init_device_mesh(device_type, (pp_degree, dp_degree), mesh_dim_names=("pp", "dp"))
    return shared[key]


def _grid(mesh: DeviceMesh | None) -> torch.Tensor:
    if mesh is None:
        return torch.zeros(1, 1, 1, dtype=torch.int64, device="cpu")
    names, ranks = list(mesh.mesh_dim_names or ()), mesh.mesh
    for name in ("tp", "pp"):
        if name not in names:
            names, ranks = [*names, name], ranks.unsqueeze(-1)
    ranks = ranks.movedim((names.index("tp"), names.index("pp")), (-2, -1))
    return ranks.reshape(-1, *ranks.shape[-2:])


def _link_groups(pipelines: list[list[int]]) -> tuple[Any, Any, Any]:
    """NCCL runs a group's sends and receives in order, so two ranks that sent to each other in one would both wait."""
    if len(pipelines[0]) == 1:
        return None, None, None
    if any(ranks != sorted(ranks) for ranks in pipelines):
        raise ConfigError("The ranks of the mesh must rise along its 'pp' dimension. Build it with init_device_mesh.")
    shared, key = _shared_by_job(), repr(pipelines)
    if key not in shared:
        backends = ("gloo", None, None)
        shared[key] = tuple(dist.new_subgroups_by_enumeration(pipelines, backend=each)[0] for each in backends)
    return shared[key]


def _shared_by_job() -> dict[Any, Any]:
    world: Any = dist.group.WORLD
    return _shared.setdefault(world, {})
