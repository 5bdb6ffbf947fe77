"""Every change that Stagewise makes to upstream's code. Each has a test that fails once upstream no longer needs it."""

from torchtitan.stagewise.patches.compiling import (
    cache_compiled_graphs_by_rank,
    compiling_with_meshes_last,
    finish_embedding_before_compiled_layers,
)
from torchtitan.stagewise.patches.cpu_training import (
    attend_to_sharded_heads_on_cpu,
    group_experts_only_on_hopper,
    use_cpu,
)
from torchtitan.stagewise.patches.parallelism import ReplicatingDims
from torchtitan.stagewise.patches.rank_failures import reporting_killed_ranks
from torchtitan.stagewise.patches.restarts import no_restart_after, surviving_restarts
from torchtitan.stagewise.patches.training_loop import without_final_sleep

__all__ = [
    "ReplicatingDims",
    "attend_to_sharded_heads_on_cpu",
    "cache_compiled_graphs_by_rank",
    "compiling_with_meshes_last",
    "finish_embedding_before_compiled_layers",
    "group_experts_only_on_hopper",
    "no_restart_after",
    "reporting_killed_ranks",
    "surviving_restarts",
    "use_cpu",
    "without_final_sleep",
]
