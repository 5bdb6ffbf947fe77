"""Job configs: the schema, and reading them from TOML files and flags."""

from torchtitan.stagewise.config.loading import load_config
from torchtitan.stagewise.config.parallel_degrees import check_world_size, ranks_needed
from torchtitan.stagewise.config.registered_names import check_registered_names
from torchtitan.stagewise.config.schema import JobConfig

__all__ = ["JobConfig", "check_registered_names", "check_world_size", "load_config", "ranks_needed"]
