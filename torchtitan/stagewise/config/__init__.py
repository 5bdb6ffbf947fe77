"""Job configs: the schema, and reading them from TOML files and flags."""

from torchtitan.stagewise.config.loading import load_config as load_config
from torchtitan.stagewise.config.parallel_degrees import check_world_size as check_world_size
from torchtitan.stagewise.config.parallel_degrees import data_parallel_degrees as data_parallel_degrees
from torchtitan.stagewise.config.parallel_degrees import ranks_needed as ranks_needed
from torchtitan.stagewise.config.registered_names import check_registered_names as check_registered_names
from torchtitan.stagewise.config.schema import JobConfig as JobConfig
from torchtitan.stagewise.config.schema import run_folder as run_folder
