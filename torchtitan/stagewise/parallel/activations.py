"""The memory that one microbatch takes on each stage, from a forward and backward pass on fake tensors."""

import copy
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.models.llama3.infra.parallelize import _op_sac_save_list
from torchtitan.models.moe.moe import GroupedExperts
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec

from stagewise import Layout
from stagewise.pipeline import is_transformers_model
from stagewise.training import HeadCall, find_head, head_name, mean_cross_entropy
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.registry import build_on_meta
from torchtitan.stagewise.models.transformers_model import decoder_layers
from torchtitan.stagewise.models.transformers_parallelize import checkpoint_activations
from torchtitan.stagewise.parallel.job_pipeline import autocast_dtype
from torchtitan.stagewise.parallel.loss import is_chunked


@dataclass
class StageActivations:
    """Bytes for one microbatch, beside weights, accumulated gradients and optimizer state."""

    received: int = 0
    """What the stage before sends."""
    kept: int = 0
    """From the end of the forward pass until the backward pass."""
    peak: int = 0
    """The most at any time of either pass."""


def trace_activations(
    spec: TrainSpec, model_args: BaseModelArgs, layout: Layout, config: JobConfig, *, fsdp: bool, gradient_share: float
) -> list[StageActivations]:
    """Run the unsplit model as the job would, and attribute what is allocated to the stages.

    Args:
        fsdp: Whether FSDP casts the weights to ``mixed_precision_param``. Otherwise autocast does.
        gradient_share: How much of each weight's gradient stays allocated: 0 if it is added to an earlier one.
    """
    config = copy.deepcopy(config)
    config.compile.enable = False
    settings, training = config.parallelism, config.training
    pipelined = layout.pp_degree > 1
    batch = settings.pipeline_parallel_microbatch_size if pipelined else training.local_batch_size
    model = _build(spec, model_args, config)
    dtype = None if fsdp else autocast_dtype(config)
    sharded_logits = settings.tensor_parallel_degree > 1
    loss_fn = spec.build_loss_fn(config, parallel_dims=None)
    head = find_head(model, head_name(model, layout.stages[-1].modules[-1]))
    if head is not None and is_chunked(spec, config):
        loss_fn = _chunk_loss(head)
    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)  # It prints each error that it raises.
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model, TORCH_DTYPE_MAP[training.mixed_precision_param] if fsdp else None)
        tokens = torch.zeros(batch, training.seq_len // settings.context_parallel_degree, dtype=torch.long)
        tracker = _StageTracker(model, layout, gradient_share)
        with tracker:
            with torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False):
                logits = model(tokens, use_cache=False).logits if is_transformers_model(model) else model(tokens)
                loss = loss_fn(logits, tokens)
            if sharded_logits:  # Their loss makes one more float32 copy than the plain one.
                tracker.held_by_last_stage.append(torch.empty(logits.shape))
            del logits
            tracker.end_forward()
            loss.backward()
    return tracker.stages


def _chunk_loss(head: nn.Module) -> Callable[..., torch.Tensor]:
    """As in a ``Pipeline``, with a label at every position. The head then returns no logits."""
    losses = []

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        call, positions = HeadCall(head, hidden), torch.arange(hidden.shape[:-1].numel())
        vocabulary = call(hidden[:0]).shape[-1]
        # torch's own operator would hide its buffers from the trace, and any operation on the logits rules it out.
        losses.append(mean_cross_entropy(call, [torch.Tensor.float], positions, positions, 0.0, vocabulary))
        return hidden.new_empty(*hidden.shape[:-1], 0)

    head.forward = forward
    return lambda logits, labels: losses.pop()


def _build(spec: TrainSpec, model_args: BaseModelArgs, config: JobConfig) -> nn.Module:
    model_args = copy.deepcopy(model_args)
    if hasattr(model_args, "max_seq_len"):
        model_args.max_seq_len = config.training.seq_len
    if hasattr(model_args, "attn_type"):  # Flex and varlen attention need a GPU, and keep as little as this one.
        model_args.attn_type = "sdpa"
    model = build_on_meta(spec, model_args, TORCH_DTYPE_MAP[config.training.dtype])
    if config.activation_checkpoint.mode == "memory_budget":  # The compiler decides; this is the most it may keep.
        config.activation_checkpoint.mode = "none"
    if is_transformers_model(model):
        checkpoint_activations(list(decoder_layers(model).values()), config)
    elif config.activation_checkpoint.mode != "none":
        apply_ac(model, config.activation_checkpoint, op_sac_save_list=_op_sac_save_list)  # type: ignore[arg-type]
    for module in model.modules():
        if isinstance(module, GroupedExperts):
            module.use_grouped_mm = False
            module.register_forward_pre_hook(_route_evenly)
    return model


def _route_evenly(experts: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, Any]:
    """Fake tensors cannot tell how many tokens each expert gets."""
    counts = [len(inputs[0]) // experts.num_experts] * experts.num_experts
    return inputs[0], SimpleNamespace(tolist=counts.copy)


def _make_fake(model: nn.Module, parameter_dtype: torch.dtype | None) -> None:
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            data = torch.empty(parameter.shape, dtype=parameter_dtype or parameter.dtype)
            setattr(module, name, nn.Parameter(data, parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


class _StageTracker(TorchDispatchMode):
    """Counts the bytes of live storages, and follows which stage is running in both passes."""

    def __init__(self, model: nn.Module, layout: Layout, gradient_share: float) -> None:
        super().__init__()
        self.stages = [StageActivations() for _ in layout.stages]
        self.held_by_last_stage: list[torch.Tensor] = []
        self._gradient_share = gradient_share
        self._live = 0
        self._live_at_entry = [0] * len(layout.stages)
        self._stage = 0
        self._in_backward = False
        self._known = {id(tensor.untyped_storage()) for tensor in (*model.parameters(), *model.buffers())}
        for name, module in model.named_modules():
            if (stage := layout.owner(name)) and stage.index:
                module.register_forward_pre_hook(partial(self._enter, stage.index), with_kwargs=True)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._accumulate)

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.histc.default:  # Routers count tokens with it, and on the CPU it takes no integers.
            args = (args[0].double(), *args[1:])
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._known:
                self._known.add(id(storage))
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        stage = self.stages[self._stage]
        stage.peak = max(stage.peak, self._live - self._live_at_entry[self._stage])
        return result

    def end_forward(self) -> None:
        self.stages[self._stage].kept = self._live - self._live_at_entry[self._stage]
        self._in_backward = True

    def _free(self, storage: int, size: int) -> None:
        self._known.discard(storage)
        self._live -= size

    def _enter(self, index: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._in_backward or index <= self._stage:
            return
        previous = self._stage
        self.stages[previous].kept = self._live - self._live_at_entry[previous]
        self._stage, self._live_at_entry[index] = index, self._live
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                self.stages[index].received += tensor.nbytes
                tensor.register_hook(partial(self._return_to, previous))

    def _return_to(self, index: int, gradient: torch.Tensor) -> None:
        self._stage = min(self._stage, index)
        self.held_by_last_stage.clear()

    def _accumulate(self, parameter: torch.Tensor) -> None:
        self._live += int(parameter.nbytes * self._gradient_share)
        parameter.grad = None
