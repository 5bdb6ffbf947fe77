"""The memory on each device of a pipeline rank: its state, and its peak during a training step."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec

from stagewise import Layout
from stagewise.names import split_at_layer
from stagewise.pipeline import tensors_by_stage
from stagewise.training import Action, Schedule
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.transformers_parallelize import reshards_after_forward
from torchtitan.stagewise.parallel.activations import StageActivations, trace_activations
from torchtitan.stagewise.parallel.stage_layout import degrees_of, microbatches_of, schedule_of

logger = logging.getLogger("stagewise")

ADAM_SLOTS = 2


@dataclass(frozen=True)
class RankMemory:
    """Bytes on each device of one pipeline rank."""

    rank: int
    devices: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    total_bytes: int
    """The three above."""
    microbatches_in_flight: int
    """The most forward passes, over the rank's stages, that wait for their backward pass."""
    activation_bytes: int | None
    """The most that these and the running pass take. ``None`` if the model cannot run on fake tensors."""
    peak_bytes: int | None
    """All tensors at the worst time of a step, communication buffers included. The allocator's slack is not."""


class JobMemory:
    """``model`` is the job's unsplit model on the meta device."""

    def __init__(self, model: nn.Module, layout: Layout, config: JobConfig, world_size: int) -> None:
        self._layout, self._config = layout, config
        self._devices = world_size // layout.pp_degree
        self.degrees = degrees = degrees_of(config, world_size)
        self._shards = degrees["dp_shard"] * degrees["cp"]
        self._fsdp = self._shards * degrees["dp_replicate"] > 1
        training = config.training
        one_pass = training.local_batch_size * degrees["dp_shard"] * degrees["dp_replicate"]
        self._accumulates = training.global_batch_size > one_pass
        self._microbatches = microbatches_of(config)
        self._compute_size = TORCH_DTYPE_MAP[training.mixed_precision_param].itemsize
        self._reduce_size = TORCH_DTYPE_MAP[training.mixed_precision_reduce].itemsize
        self._tensors = tensors_by_stage(model, layout)

    def ranks(self, spec: TrainSpec, model_args: BaseModelArgs) -> list[RankMemory]:
        stages = self._trace(spec, model_args)
        ranks = []
        schedule = Schedule(schedule_of(self._config), self._layout.pp_degree)
        for rank, actions in enumerate(schedule.order(len(self._layout.stages), self._microbatches)):
            weights, gradients = self._state_bytes(rank)
            in_flight, activations = _replay(actions, stages or [StageActivations() for _ in self._tensors])
            activations //= self.degrees["tp"]
            memory = RankMemory(
                rank=rank,
                devices=self._devices,
                weight_bytes=weights,
                gradient_bytes=gradients,
                optimizer_bytes=ADAM_SLOTS * gradients,
                total_bytes=weights + (1 + ADAM_SLOTS) * gradients,
                microbatches_in_flight=in_flight,
                activation_bytes=activations if stages else None,
                peak_bytes=self._peak(rank, activations + self._buffer_bytes(rank, stages, in_flight))
                if stages
                else None,
            )
            ranks.append(memory)
        return ranks

    def upper_bound(self) -> int:
        """A generous figure for any one device that takes no time: the unsplit model, and no recomputation."""
        training = self._config.training
        values_per_token = 0
        for tensors in self._tensors:
            for tensor in tensors.values():
                if isinstance(tensor, nn.Parameter):  # Its inputs and outputs, and its share of attention scores.
                    values_per_token += 4 * sum(tensor.shape) + 16 * training.seq_len
        state = 16 * sum(tensor.numel() for tensors in self._tensors for tensor in tensors.values())
        return 2 * state + 4 * values_per_token * training.local_batch_size * training.seq_len

    def _trace(self, spec: TrainSpec, model_args: BaseModelArgs) -> list[StageActivations] | None:
        gradient_share = 0.0
        if self._is_one_pass() and not self._config.optimizer.early_step_in_backward:
            stored_size = max(tensor.element_size() for tensor in self._tensors[0].values() if tensor.requires_grad)
            gradient_share = stored_size / self._compute_size / self._shards if self._fsdp else 1.0
        try:
            return trace_activations(
                spec, model_args, self._layout, self._config, fsdp=self._fsdp, gradient_share=gradient_share
            )
        except Exception as error:  # The model's own code: it may read a tensor's values, or need a GPU kernel.
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            logger.warning("The model does not run on fake tensors, so its peak memory is not known (%s).", cause)
            return None

    def _is_one_pass(self) -> bool:
        """Gradients then appear while activations are freed, and the trace counts them."""
        return self._layout.pp_degree == 1 and not self._accumulates

    def _peak(self, rank: int, transient: int) -> int:
        if self._fsdp and self._config.training.enable_cpu_offload:
            return transient
        weights, gradients = self._state_bytes(rank)
        # Without accumulation, a pipeline's sharded gradients only replace FSDP's unsharded ones.
        during_passes = self._accumulates or not (self._is_one_pass() or self._fsdp)
        in_passes = transient + (gradients if during_passes else 0)
        in_step = 0 if self._config.optimizer.early_step_in_backward else gradients
        if self._config.optimizer.implementation == "foreach":
            in_step *= 2
        return weights + ADAM_SLOTS * gradients + max(in_passes, in_step)

    def _state_bytes(self, rank: int) -> tuple[int, int]:
        """Of weights with buffers, and of gradients. FSDP and TP untie what they shard."""
        weights = gradients = 0
        for stage in self._layout.stages_on(rank):
            tensors = list(self._tensors[stage.index].values())
            for tensor in tensors if self._devices > 1 else dict.fromkeys(tensors):
                if isinstance(tensor, nn.Parameter):
                    shard = self._elements_under_tp(tensor) * tensor.element_size() // self._shards
                    weights += shard
                    gradients += shard if tensor.requires_grad else 0
                else:
                    weights += tensor.nbytes
        return weights, gradients

    def _buffer_bytes(self, rank: int, stages: Sequence[StageActivations], in_flight: int) -> int:
        """A stage keeps what it received for each microbatch in flight, and one more message is on its way."""
        boundaries = 0
        for stage in self._layout.stages_on(rank):
            boundaries += sum(each.received for each in stages[stage.index : stage.index + 2])
        return (in_flight + 1) * boundaries // self.degrees["tp"] + (self._fsdp_bytes(rank) if self._fsdp else 0)

    def _fsdp_bytes(self, rank: int) -> int:
        """Gathered weights, and gradients that are not yet reduced."""
        groups: Counter[object] = Counter()
        trained: Counter[object] = Counter()
        for stage in self._layout.stages_on(rank):
            for name, tensor in self._tensors[stage.index].items():
                if isinstance(tensor, nn.Parameter):
                    layer = split_at_layer(name)
                    experts = self.degrees["ep"] if ".experts." in name else 1
                    group, elements = layer[:2] if layer else name, self._elements_under_tp(tensor) // experts
                    groups[group] += elements
                    trained[group] += elements if tensor.requires_grad else 0
        if self._layout.pp_degree > 1:  # A stage reduces its gradients after its last microbatch.
            return groups.total() * self._compute_size + trained.total() * self._reduce_size
        gathered = 2 * max(groups.values(), default=0) if reshards_after_forward(self._config) else groups.total()
        return gathered * self._compute_size + max(trained.values(), default=0) * self._reduce_size

    def _elements_under_tp(self, parameter: torch.Tensor) -> int:
        return parameter.numel() // (self.degrees["tp"] if parameter.ndim > 1 else 1)


def _replay(actions: Sequence[Action], stages: Sequence[StageActivations]) -> tuple[int, int]:
    """The most microbatches in flight, and the most bytes of activations, as one rank follows its schedule."""
    in_flight = most_in_flight = kept = peak = 0
    for action in actions:
        stage = stages[action.stage]
        if action.kind == "F":
            in_flight, kept = in_flight + 1, kept + stage.kept
            most_in_flight = max(most_in_flight, in_flight)
        elif action.kind in "BI":
            peak = max(peak, kept - stage.kept + stage.peak)
        if action.kind in "BW":
            in_flight, kept = in_flight - 1, kept - stage.kept
        peak = max(peak, kept)
    return most_in_flight, peak
