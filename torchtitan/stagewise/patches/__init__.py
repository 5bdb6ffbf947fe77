"""Every change that Stagewise makes to upstream's code. Each has a test that fails once upstream no longer needs it."""

from torchtitan.stagewise.patches.compiling import cache_compiled_graphs_by_rank as cache_compiled_graphs_by_rank
from torchtitan.stagewise.patches.compiling import compiling_with_meshes_last as compiling_with_meshes_last
from torchtitan.stagewise.patches.compiling import (
    finish_embedding_before_compiled_layers as finish_embedding_before_compiled_layers,
)
from torchtitan.stagewise.patches.cpu_training import attend_to_sharded_heads_on_cpu as attend_to_sharded_heads_on_cpu
from torchtitan.stagewise.patches.cpu_training import group_experts_only_on_hopper as group_experts_only_on_hopper
from torchtitan.stagewise.patches.cpu_training import use_cpu as use_cpu
from torchtitan.stagewise.patches.parallelism import ReplicatingDims as ReplicatingDims
from torchtitan.stagewise.patches.restarts import surviving_restarts as surviving_restarts
from torchtitan.stagewise.patches.training_loop import without_final_sleep as without_final_sleep
