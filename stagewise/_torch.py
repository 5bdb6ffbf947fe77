"""Every private name of torch that the library uses, and every difference between torch's versions."""

from collections import OrderedDict
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

__all__ = ["StorageInfo", "connect_to_job_store", "forget_cached_plans", "tree_map_only"]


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


def with_module_versions(state: dict[str, Any], module: nn.Module) -> OrderedDict[str, Any]:
    """``state`` with the record of its modules' versions that ``state_dict()`` attaches."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(module.state_dict(keep_vars=True), "_metadata", None)
    return versioned


def has_state_dict_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook may add to the optimizer's ``state_dict()``."""
    return bool(vars(optimizer).get("_optimizer_state_dict_post_hooks"))


def is_pending_collective(tensor: object) -> bool:
    """Whether it is the result of a functional collective, which any operator waits for and unwraps."""
    return isinstance(tensor, AsyncCollectiveTensor)
