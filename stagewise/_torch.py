"""Every private name of torch that the library uses, and every difference between torch's versions."""

from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo

__all__ = ["StorageInfo", "connect_to_job_store", "forget_cached_plans"]


def connect_to_job_store() -> Any:
    """A new connection to the default group's store. One that waits for a key blocks all its other users."""
    return dist.distributed_c10d._get_default_store().clone()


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
