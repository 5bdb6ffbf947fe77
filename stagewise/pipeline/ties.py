"""Weights that are one tensor in the unsplit model and one copy per stage after the split."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from stagewise._torch import multiply_each_
from stagewise.errors import LayoutError
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.wrappers import canonical_names


class TiedWeights:
    """Keeps the copies of each tied weight equal, so that they train as the one weight that they were.

    Every rank of the pipeline makes the same calls. Only the ranks that hold a tie exchange it, point to point, so
    no process group is created. Tensors are looked up at each call: ``to_empty`` and FSDP may replace them.

    Args:
        parts: This rank's parts, wrapped or not, or the parts of all stages.
        group: The pipeline's process group, in which a rank's number is its pipeline rank. By default the world.
    """

    def __init__(
        self, parts: nn.Module | Sequence[nn.Module], layout: Layout, group: dist.ProcessGroup | None = None
    ) -> None:
        self._parts = [parts] if isinstance(parts, nn.Module) else list(parts)
        self._group = group
        self._alone = len(self._parts) == len(layout.stages)
        self._rank = 0 if self._alone else _pipeline_rank(layout, group, len(self._parts))
        groups, self._transposed = layout.tie_groups, layout.transposed
        owners = [{name: stage for name in tie if (stage := layout.owner(name))} for tie in groups]
        ties = [{name: 0 if self._alone else stage.rank for name, stage in tie.items()} for tie in owners]
        self._ties = [tie for tie in ties if self._rank in tie.values()]
        self._copies()

    @torch.no_grad()
    def broadcast(self) -> None:
        """Make every copy equal to that under the tie's first name. Call it once the weights are initialized."""
        for ranks, copies in self._copies():
            alike = self._survey(ranks, copies)[0]
            value = self._turned(copies[0], _plain(copies[0], alike))
            value = self._spread(value if self._rank == ranks[0] else torch.empty_like(value), ranks)
            for copy in copies:
                _fill(copy, self._turned(copy, value), alike)

    @torch.no_grad()
    def sum_gradients(self) -> None:
        """Give every copy the same sum of all copies' gradients. Call it once per optimizer step, after backward."""
        for ranks, copies in self._copies():
            if len(ranks) == len(copies) == 1:
                continue
            alike, has_gradient = self._survey(ranks, copies)
            if not has_gradient:
                continue
            gradients = [_dense_gradient(copy) for copy in copies]
            total = self._turned(copies[0], _plain(gradients[0], alike))
            for copy, gradient in zip(copies[1:], gradients[1:], strict=True):
                total.add_(self._turned(copy, _plain(gradient, alike)))
            for other in self._gather(total, ranks):
                total.add_(other)
            self._spread(total, ranks)
            for copy, gradient in zip(copies, gradients, strict=True):
                _fill(gradient, self._turned(copy, total), alike)

    def duplicates(self) -> list[nn.Parameter]:
        """This rank's parameters to leave out of a gradient norm, so that each tie counts once."""
        spare = [copy for ranks, copies in self._copies() for copy in copies[self._rank == ranks[0] :]]
        return [copy for copy in spare if isinstance(copy, nn.Parameter)]

    def sum_and_clip(
        self,
        parameters: Sequence[nn.Parameter],
        max_norm: float,
        clip: Callable[[list[nn.Parameter], float], torch.Tensor],
    ) -> torch.Tensor:
        """Sum the gradients, then clip with a trainer's own ``clip(parameters, max_norm)``, counting each tie once."""
        self.sum_gradients()
        duplicates = self.duplicates()
        spare = set(duplicates)
        counted = [parameter for parameter in parameters if parameter not in spare]
        if not counted:  # A stage with only a tied head still takes part in the sum over stages.
            counted = [nn.Parameter(torch.zeros(1, device=self._device_for_sums()))]
            counted[0].grad = torch.zeros_like(counted[0])
        norm = clip(counted, max_norm)
        nn.utils.clip_grads_with_norm_(duplicates, max_norm, norm)
        return norm

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Clip by the 2-norm of the whole pipeline's gradient, and return that norm. Sum the gradients first."""
        parameters = dict.fromkeys(parameter for part in self._parts for parameter in part.parameters())
        gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        spare = set(self.duplicates())
        squares = torch.zeros((), device=self._device_for_sums())
        squares += _sum_of_squares([gradient for parameter, gradient in gradients.items() if parameter not in spare])
        if not self._alone:
            dist.all_reduce(squares, group=self._group)
        norm = squares.sqrt()
        if gradients and math.isfinite(max_norm):
            scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            multiply_each_([_plain(gradient, alike=True) for gradient in gradients.values()], scale)
        return norm

    def _device_for_sums(self) -> torch.device | None:
        """That of the stage's tensors, even if it has no parameter: NCCL takes no tensor from the host."""
        tensors = (tensor for part in self._parts for tensor in chain(part.parameters(), part.buffers()))
        return next((tensor.device for tensor in tensors), torch.accelerator.current_accelerator(check_available=True))

    def _copies(self) -> list[tuple[list[int], list[torch.Tensor]]]:
        """For each tie of this rank: the ranks that hold it, and this rank's distinct tensors, first name first."""
        tensors: dict[str, torch.Tensor] = {}
        for part in self._parts if self._ties else ():
            canonical = canonical_names(part)
            named = [*part.named_parameters(remove_duplicate=False), *part.named_buffers(remove_duplicate=False)]
            tensors.update((canonical(name), tensor) for name, tensor in named)
        self._transposed_copies = {tensors[name] for name in self._transposed if name in tensors}
        mine = [[name for name, rank in tie.items() if rank == self._rank] for tie in self._ties]
        if missing := [name for names in mine for name in names if name not in tensors]:
            raise LayoutError(
                f"The layout puts the tied weight {missing[0]!r} on pipeline rank {self._rank}, but no part here "
                "holds it. Pass the parts that split_model returned for this rank, and the pipeline's process group."
            )
        return [
            (list(dict.fromkeys(tie.values())), list(dict.fromkeys(tensors[name] for name in names)))
            for tie, names in zip(self._ties, mine, strict=True)
        ]

    def _turned(self, copy: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """``value``, from the orientation of ``copy`` to that of the tie's first name, or back."""
        return value.T if copy in self._transposed_copies else value

    def _survey(self, ranks: list[int], copies: list[torch.Tensor]) -> tuple[bool, bool]:
        """Agree with the other holders on whether all copies are sharded alike, and whether any has a gradient."""
        facts = []
        for copy in copies:
            sharding = _sharding(copy) + (copy in self._transposed_copies)
            facts.append((sharding, _digest(copy.dtype), int(copy.requires_grad), int(copy.grad is not None)))
        low, high = ([pick(column) for column in zip(*facts, strict=True)] for pick in (min, max))
        if len(ranks) > 1:
            bounds = torch.tensor([[-value for value in low], high], device=copies[0].device)
            for other in self._gather(bounds, ranks):
                bounds = torch.maximum(bounds, other)
            negated, high = self._spread(bounds, ranks).tolist()
            low = [-value for value in negated]
        if low[1:3] != high[1:3]:
            raise LayoutError(
                f"The copies of a tied weight of shape {tuple(copies[0].shape)} differ in dtype or in requires_grad, "
                "so they would drift apart. Cast or freeze it on every stage that holds it, or before the split."
            )
        return low[0] == high[0], bool(high[3])

    def _gather(self, value: torch.Tensor, ranks: list[int]) -> list[torch.Tensor]:
        """Return the other holders' values on the first holder, and nothing on the others."""
        if self._rank != ranks[0]:
            dist.send(value.contiguous(), group=self._group, group_dst=ranks[0])
            return []
        received = [value.new_empty(value.shape) for _ in ranks[1:]]
        for rank, buffer in zip(ranks[1:], received, strict=True):
            dist.recv(buffer, group=self._group, group_src=rank)
        return received

    def _spread(self, value: torch.Tensor, ranks: list[int]) -> torch.Tensor:
        """Overwrite ``value`` with the first holder's."""
        wire = value.contiguous()
        if self._rank == ranks[0]:
            for rank in ranks[1:]:
                dist.send(wire, group=self._group, group_dst=rank)
            return value
        dist.recv(wire, group=self._group, group_src=ranks[0])
        return value.copy_(wire)


def _pipeline_rank(layout: Layout, group: dist.ProcessGroup | None, part_count: int) -> int:
    if not dist.is_initialized():
        raise LayoutError(
            f"This process holds {part_count} of {len(layout.stages)} stages, and no process group reaches the "
            "others. Call init_process_group first, or pass the parts of all stages."
        )
    if (size := dist.get_world_size(group)) != layout.pp_degree:
        raise LayoutError(
            f"The layout has {layout.pp_degree} pipeline ranks, but the process group has {size}. "
            "Pass the pipeline's own group, such as mesh['pp'].get_group()."
        )
    return dist.get_rank(group)


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """The gradient, laid out as its parameter is. Zeros if this copy took no part in the backward pass."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    elif isinstance(parameter, DTensor) and isinstance(parameter.grad, DTensor):
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return parameter.grad


def _plain(tensor: torch.Tensor, alike: bool) -> torch.Tensor:
    """What travels: this rank's shard when all copies are sharded alike, and otherwise the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = tensor.to_local() if alike else tensor.full_tensor()
    return local.wait() if hasattr(local, "wait") else local


def _fill(target: torch.Tensor, value: torch.Tensor, alike: bool) -> None:
    if isinstance(target, DTensor) and not alike:
        whole = DTensor.from_local(value.contiguous(), target.device_mesh, [Replicate()] * target.device_mesh.ndim)
        value = whole.redistribute(placements=target.placements).to_local()
    _plain(target, alike=True).copy_(value)


def _sharding(tensor: torch.Tensor) -> int:
    return _digest((tensor.device_mesh.shape, tensor.placements) if isinstance(tensor, DTensor) else None)


def _digest(fact: object) -> int:
    return zlib.crc32(repr(fact).encode())


def _sum_of_squares(gradients: list[torch.Tensor]) -> torch.Tensor | float:
    # DTensors can be stacked only with those of the same mesh, and each stack costs one reduction.
    stacks: dict[object, list[torch.Tensor]] = defaultdict(list)
    for gradient in gradients:
        stacks[(gradient.device_mesh, gradient.placements) if isinstance(gradient, DTensor) else None].append(gradient)
    return sum(_plain(nn.utils.get_total_norm(stack), alike=False).float() ** 2 for stack in stacks.values())
