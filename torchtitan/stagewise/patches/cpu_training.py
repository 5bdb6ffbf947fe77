"""What upstream's trainer and models need in order to run without a recent GPU."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import psutil
import torch
import torchtitan.tools.profiling as upstream_profiling
from torch import nn
from torch.distributed.tensor import DTensor
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.moe import kernels, moe
from torchtitan.models.moe import utils as moe_utils
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.tools.utils import has_cuda_capability


class CpuDevice:
    """Answers for the CPU what upstream asks of ``torch.cuda``. There are no memory statistics to give."""

    @staticmethod
    def current_device() -> int:
        return 0

    @staticmethod
    def get_device_name(device: object = None) -> str:
        return "CPU"

    @staticmethod
    def get_device_properties(device: object = None) -> SimpleNamespace:
        return SimpleNamespace(total_memory=psutil.virtual_memory().total)

    @staticmethod
    def memory_stats(device: object = None) -> dict[str, int]:
        return {}

    @staticmethod
    def synchronize(device: object = None) -> None:
        """CPU work is done when its call returns."""

    set_device = reset_peak_memory_stats = empty_cache = synchronize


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
