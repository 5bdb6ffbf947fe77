"""What the library takes from torch's private modules, and every difference between torch's versions."""

from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import _foreach_mul_ as multiply_each_
from torch import nn
from torch._C import PyTorchFileWriter
from torch._utils import _rebuild_tensor_v3 as rebuild_tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.optim import Adagrad, Optimizer
from torch.overrides import _get_current_function_mode as current_function_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_leaves, tree_map, tree_map_only

SCHEDULES_SEND_INTEGERS = torch.__version__ >= "2.12"
"""Earlier schedules ask for a gradient of all that a stage receives."""
SCHEDULES_SPLIT_ANY_BACKWARD = torch.__version__ >= "2.13"

_Subclass = TypeVar("_Subclass", bound=torch.Tensor)


def connect_to_job_store() -> Any:
    """A new connection to the default group's store. One that waits for a key blocks all its other users."""
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone()


def forget_cached_plans(planner: DefaultSavePlanner) -> None:
    """Empty what ``enable_plan_caching`` has kept for the planner's class."""
    for cache in (
        planner._cached_save_plan,
        planner._cached_final_save_plan,
        planner._cached_all_plans,
        planner._cached_global_plan,
        planner._cached_metadata,
    ):
        cache.pop(planner._cached_plans_key, None)


def customizes_loading(module: nn.Module) -> bool:
    """Whether ``load_state_dict`` does more for this module than copy its tensors."""
    overrides = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def has_tensor_parallel_ddp_hooks(module: nn.Module) -> bool:
    """Whether DDP swaps this module's DTensor parameters for other tensors around each forward."""
    return any(getattr(hook, "__name__", "") == "_reconstruct_dtensor" for hook in module._forward_pre_hooks.values())


def is_shard_for_ddp(parameter: torch.Tensor) -> bool:
    """Whether it is the plain tensor that those hooks have made of a DTensor."""
    return hasattr(parameter, "_st_info")


def with_module_versions(state: dict[str, Any], module: nn.Module) -> OrderedDict[str, Any]:
    """``state`` with the record of its modules' versions that ``state_dict()`` attaches."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(module.state_dict(keep_vars=True), "_metadata", None)
    return versioned


def has_state_dict_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook may add to the optimizer's ``state_dict()``."""
    return bool(vars(optimizer).get("_optimizer_state_dict_post_hooks"))


def state_before_first_step(optimizer: Optimizer, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
    """It is empty, but for Adagrad: in torch 2.11 only its constructor builds state."""
    if not isinstance(optimizer, Adagrad):
        return {}
    start = optimizer.defaults["initial_accumulator_value"]
    return Adagrad([parameter], initial_accumulator_value=start, fused=group["fused"]).state[parameter]


def is_pending_collective(tensor: object) -> bool:
    """Whether it is the result of a functional collective, which any operator waits for and unwraps."""
    return isinstance(tensor, AsyncCollectiveTensor)


def tensor_without_data(
    kind: type[_Subclass], device: torch.device, shape: tuple[int, ...] = (), dtype: torch.dtype | None = None
) -> _Subclass:
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def has_saved_tensor_hooks() -> bool:
    """Whether what autograd saves now goes through a hook, as under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def backward_keeps_graph() -> bool:
    """Whether the backward that is running may be repeated."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def linear_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor, chunk_size: int
) -> torch.Tensor | None:
    """The mean, by torch's chunked operator. ``None`` before torch 2.13, which has none."""
    if not hasattr(nn, "LinearCrossEntropyOptions"):
        return None
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_size)
    return nn.functional.linear_cross_entropy(hidden, weight, targets, linear_bias=bias, options=options)


def version_of(tensor: torch.Tensor) -> int:
    """How often it was changed in place, other than through ``.data``. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def is_in_autograd_function() -> bool:
    """Forward-mode gradients are off in the forward of an ``autograd.Function``, and not under ``no_grad``."""
    return not torch._C._is_fwd_grad_enabled()


def is_to_empty(conversion: Callable[..., Any]) -> bool:
    """Whether ``Module._apply`` was given this function by ``to_empty``."""
    return ".to_empty." in getattr(conversion, "__qualname__", "")


def default_arguments(operator: Any) -> dict[str, Any]:
    """Every argument of an ATen operator, in order."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def root_of_view(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def timeout_of_job() -> timedelta:
    """That of the default process group, as it is now."""
    world: Any = dist.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout


def parse_action(text: str) -> Any:
    """One cell of a schedule's CSV file; ``None`` for an empty one."""
    from torch.distributed.pipelining.schedules import _Action

    return _Action.from_str(text)


def recomputes_saved_tensors(node: Any) -> bool:
    """Whether a node of autograd gets what it saved through a hook, as under activation checkpointing."""
    kind: type = type(node)
    for name in _saved_tensor_names(kind):
        saved = getattr(node, name)
        if any(getattr(each, "unpack_hook", None) for each in (saved if isinstance(saved, tuple) else [saved])):
            return True
    return False


@lru_cache(maxsize=1024)
def _saved_tensor_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def forget_failed_step(root: Any) -> bool:
    """Have FSDP drop the step that it was in the midst of, and shard its weights. False on torch 2.11, which cannot."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    return hasattr(root, "reset_iter_state")
