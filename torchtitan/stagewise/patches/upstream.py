"""Every change that Stagewise makes to upstream's code. Each has a test that fails once upstream no longer needs it."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torchtitan.components.validate as upstream_validate
import torchtitan.tools.profiling as upstream_profiling
import torchtitan.train as upstream_train
from torch import nn
from torch._functorch import partitioners
from torch.distributed.elastic.agent.server import SimpleElasticAgent, WorkerGroup
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule
from torchtitan.distributed import ParallelDims
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.moe import kernels, moe
from torchtitan.models.moe import utils as moe_utils
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec
from torchtitan.tools.utils import has_cuda_capability

from torchtitan.stagewise.patches.device import CpuDevice
from torchtitan.stagewise.patches.restarts import fresh_store


def use_cpu() -> None:
    """With no accelerator, upstream still picks CUDA. Its modules each keep their own copy of that choice."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan.") and not name.startswith("torchtitan.stagewise"):
            for attribute, value in (("device_type", "cpu"), ("device_module", CpuDevice)):
                if attribute in vars(module):
                    setattr(module, attribute, value)
    moe.torch = _Overlay(torch, histc=_integer_histc)
    # Expert parallelism orders tokens with a Triton kernel. Upstream has a twin for the CPU, and never picks it.
    moe_utils.generate_permute_indices = partial(kernels.generate_permute_indices, use_cpu=True)
    upstream_profiling.torch = _Overlay(torch, profiler=_Overlay(torch.profiler, profile=_profile_cpu))


class _Overlay(ModuleType):
    """A module with some names replaced, for the one upstream module that is given it."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, __getattr__=partial(getattr, module))


def _integer_histc(values: torch.Tensor, **bins: Any) -> torch.Tensor:
    """Mixture-of-experts routing counts tokens with ``histc``, which takes integers only on CUDA."""
    return torch.histc(values.double(), **bins).to(values.dtype)


def _profile_cpu(activities: object, **options: Any) -> torch.profiler.profile:
    """Upstream lists the GPU's activity as ``None``, which the profiler refuses."""
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def group_experts_only_on_hopper(model_args: BaseModelArgs) -> None:
    """Grouped matrix products need SM90. Upstream falls back on a loop for its other models, but not for Qwen3."""
    if (experts := getattr(model_args, "moe_args", None)) and not has_cuda_capability(9, 0):
        experts.use_grouped_mm = False


@contextlib.contextmanager
def no_restart_after(stop_signals: Sequence[int]) -> Iterator[None]:
    """A rank that is still starting dies of a stop signal, which torchrun's agent would take for a crash."""
    restart = SimpleElasticAgent._restart_workers

    def unless_stopped(agent: SimpleElasticAgent, workers: WorkerGroup) -> None:
        if stop_signals:
            raise SignalException("told to stop", signal.Signals(stop_signals[0]))
        restart(agent, workers)

    with mock.patch.object(SimpleElasticAgent, "_restart_workers", unless_stopped):
        yield


@contextlib.contextmanager
def constructing_trainer(spec: TrainSpec, validation_loader: Callable[..., Any]) -> Iterator[None]:
    """``Trainer.__init__`` and its validator look these up by name, with no way to pass others in."""
    with (
        mock.patch.object(upstream_train, "train_spec_module", SimpleNamespace(get_train_spec=lambda name: spec)),
        mock.patch.object(upstream_train, "ParallelDims", ReplicatingDims),
        mock.patch.object(upstream_train, "CheckpointManager", lambda **arguments: None),
        mock.patch.object(upstream_validate, "build_text_validation_dataloader", validation_loader),
    ):
        yield


@contextlib.contextmanager
def surviving_restarts() -> Iterator[None]:
    """After a restart by torchrun, ranks would read their peers' addresses from before it, and fail to connect."""
    initialize = dist.init_process_group

    def with_fresh_store(*, backend: str, timeout: timedelta, **options: Any) -> None:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
        initialize(
            backend,
            timeout=timeout,
            store=fresh_store(store, rank, size, timeout),
            rank=rank,
            world_size=size,
            **options,
        )

    with mock.patch.object(dist, "init_process_group", with_fresh_store):
        yield


@contextlib.contextmanager
def training(clip_grad_norm: Callable[..., torch.Tensor]) -> Iterator[None]:
    """``train_step`` has no hook between backward and clipping, where the gradients of tied weights are summed.

    And ``train`` ends with a sleep of two seconds in place of a barrier.
    """
    no_sleep = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)
    with (
        mock.patch.object(upstream_train.dist_utils, "clip_grad_norm_", clip_grad_norm),
        mock.patch.object(upstream_train, "time", no_sleep),
    ):
        yield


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


def attend_to_sharded_heads_on_cpu(part: nn.Module) -> None:
    """Under TP, Qwen3 gives DTensors to attention, and the CPU's fused kernel has no rule for sharding them."""

    def on_own_heads(attend: Callable[..., torch.Tensor], *inputs: Any, **options: Any) -> torch.Tensor:
        if not isinstance(query := inputs[0], DTensor):
            return attend(*inputs, **options)
        output = attend(*(tensor.to_local() for tensor in inputs), **options)
        return DTensor.from_local(output, query.device_mesh, query.placements)

    for module in part.modules():
        if isinstance(module, ScaledDotProductAttentionWrapper):
            module.forward = partial(on_own_heads, module.forward)  # type: ignore[method-assign]


def cache_compiled_graphs_by_rank(dims: ParallelDims) -> None:
    """A compiled graph holds its rank's offsets and process groups, and torch's cache key has neither.

    So at the next launch, as for a resume, all ranks would run one rank's graph and compute a wrong loss.
    """
    degrees = dims.pp, dims.dp_replicate, dims.dp_shard, dims.cp, dims.tp, dims.ep, dims.etp
    torch.compiler.config.cache_key_tag += f" rank {dist.get_rank()} of {degrees}"


def finish_embedding_before_compiled_layers(part: nn.Module) -> None:
    """Under TP its output is a collective in flight, for which a compiled layer gives a gradient of the wrong type."""
    if isinstance(embedding := getattr(part, "tok_embeddings", None), nn.Module):
        embedding.register_forward_hook(lambda module, inputs, output: output.clone())


@contextlib.contextmanager
def compiling_with_meshes_last() -> Iterator[None]:
    """A compiled forward hands its backward tensors, then objects such as TP's mesh, then sizes.

    For recomputation, torch adds random states, which are tensors, behind the objects.
    """
    add_random_states = partitioners.functionalize_rng_ops

    def in_order(joint: GraphModule, forward: GraphModule, backward: GraphModule, sizes: int) -> Any:
        forward, backward = add_random_states(joint, forward, backward, sizes)
        output = forward.graph.output_node()
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        inputs = backward.graph.find_nodes(op="placeholder")
        if meshes := list(filter(partitioners.is_opaque_node, inputs)):
            first_gradient = next(node for node in inputs if "tangent" in node.name)
            for mesh in meshes:
                first_gradient.prepend(mesh)
            end = len(results) - sizes
            start = [n for n, node in enumerate(results) if partitioners.is_opaque_node(node)][-len(meshes)]
            results[start:end] = sorted(results[start:end], key=partitioners.is_opaque_node)
            output.args = (tuple(results),)
            forward.recompile()
            backward.recompile()
        return forward, backward

    with mock.patch.object(partitioners, "functionalize_rng_ops", in_order):
        yield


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
