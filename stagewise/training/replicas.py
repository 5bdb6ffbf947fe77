"""Data-parallel replicas of the stages, under FSDP2."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from stagewise._torch import forget_failed_step
from stagewise.errors import ConfigError
from stagewise.training.ranks import Ranks


@torch.no_grad()
def make_equal(parts: Sequence[nn.Module], ranks: Ranks) -> None:
    """Give every replica the first one's weights and buffers, as DDP does."""
    tensors = dict.fromkeys(tensor for part in parts for tensor in (*part.parameters(), *part.buffers()))
    for group in ranks.groups_of_stage():
        for tensor in tensors if dist.get_world_size(group) > 1 else ():
            if not isinstance(tensor, DTensor):
                wire = tensor.detach().contiguous()
                dist.broadcast(wire, group=group, group_src=0)
                tensor.copy_(wire)


class Replicas:
    """Shards the parts that are not sharded yet, and sums their gradients once in each call.

    A stage gathers its weights before its first microbatch and reduces its gradients after the last. So replicas
    need not agree in between: they may have different numbers of microbatches, or take different branches.

    Args:
        layers: Of each part. Each is a group of its own, which keeps the buffers of the collectives small.
        stage_count: A model in one stage that its owner has sharded keeps to FSDP's own order and memory.
    """

    def __init__(
        self, parts: Sequence[nn.Module], layers: Sequence[Sequence[nn.Module]], ranks: Ranks, stage_count: int
    ) -> None:
        self._parts, self._ranks = parts, ranks
        is_given = bool(_sharded_modules(parts))
        self.is_in_lockstep = is_given or ranks.tp_degree > 1
        """Whether a forward or a backward may hold collectives, so that all replicas must make the same calls."""
        self._owns_gradients, defers = not is_given, stage_count > 1 or not is_given
        self._scalars: list[nn.Parameter] = []
        for part, its_layers in zip(parts, layers, strict=True):
            if ranks.dp_degree > 1 and not isinstance(part, FSDPModule):
                self._shard(part, [] if is_given else its_layers)
        self._modules = _sharded_modules(parts)
        for module in self._modules:  # Each microbatch is weighed by its share of all replicas' items already.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        self._roots: list[Any] = [part for part in parts if isinstance(part, FSDPModule) and defers]
        for root in self._roots:
            root.empty_forward = torch.clone
            register_fsdp_forward_method(root, "empty_forward")

    @contextlib.contextmanager
    def gathered(self, reduces: bool) -> Iterator[None]:
        """Around the microbatches of one call. If it fails, on every rank, its gradients are dropped."""
        if not self._roots:
            yield
            return
        earlier = [parameter.grad for parameter in self._scalars]
        for parameter in self._scalars:
            parameter.grad = None
        self._set_last_backward(False)
        for root in self._roots:  # FSDP sets itself up in a forward, and a replica may fail before its first.
            root.empty_forward(torch.zeros((), device=self._ranks.device))
        self.unshard()
        gathered = dict.fromkeys(weight for part in self._parts for weight in part.parameters() if weight.requires_grad)
        try:
            yield
        except Exception:
            for parameter in gathered:
                parameter.grad = None
            if not self._ranks.world.is_disconnected:
                self._finish(has_failed=True)
            raise
        else:
            if reduces:
                self._even_out(list(gathered) if self._owns_gradients else self._scalars)
            self._finish(has_failed=False)
        finally:
            for parameter, gradient in zip(self._scalars, earlier, strict=True):
                if gradient is not None:
                    parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad

    def unshard(self) -> None:
        for module in self._modules:
            module.unshard()

    def _shard(self, part: nn.Module, layers: Sequence[nn.Module]) -> None:
        mesh, dimensions = self._ranks.mesh, self._ranks.data_dimensions
        if mesh is None or len(dimensions) > 2:
            raise ConfigError(f"FSDP takes one or two dimensions of a mesh, not {dimensions}. Shard in parallelize=.")
        scalars = [parameter for parameter in part.parameters() if parameter.ndim == 0]  # FSDP refuses these.
        self._scalars += scalars
        owners: dict[nn.Parameter, list[nn.Module]] = {}
        for module in part.modules():
            for parameter in module.parameters(recurse=False):
                owners.setdefault(parameter, []).append(module)
        for module in (*layers, part):
            inside = set(module.modules())
            if all(inside.issuperset(owners.get(parameter, ())) for parameter in module.parameters()):
                fully_shard(module, mesh=mesh[dimensions], reshard_after_forward=False, ignored_params=set(scalars))

    def _finish(self, has_failed: bool) -> None:
        """FSDP reduces what it has held back, and shards the weights again, at the end of a backward. This is one."""
        self._set_last_backward(True)
        for root in self._roots:
            if not (has_failed and forget_failed_step(root)):
                with torch.enable_grad():
                    root.empty_forward(torch.zeros((), device=self._ranks.device, requires_grad=True)).backward()

    def _set_last_backward(self, is_last: bool) -> None:
        for root in self._roots:
            root.set_is_last_backward(is_last)
            root.set_reshard_after_backward(is_last)
            root.set_requires_gradient_sync(is_last)

    def _even_out(self, parameters: Sequence[nn.Parameter]) -> None:
        """FSDP reduces the gradients that exist, and needs those to be the same on all replicas."""
        mesh = self._ranks.mesh
        if not parameters or mesh is None:
            return
        groups = [mesh.get_group(name) for name in self._ranks.data_dimensions]
        used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=self._ranks.device)
        for group in groups:
            dist.all_reduce(used, group=group)
        for parameter, is_used in zip(parameters, used.tolist(), strict=True):
            if is_used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            for group in groups if is_used and parameter.ndim == 0 else ():
                dist.all_reduce(parameter.grad, group=group)


def _sharded_modules(parts: Sequence[nn.Module]) -> list[FSDPModule]:
    return [module for part in parts for module in part.modules() if isinstance(module, FSDPModule)]
