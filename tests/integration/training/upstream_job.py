"""Upstream's own trainer and checkpointing, changed only so that they run on a CPU."""

import sys

from torchtitan.config import ConfigManager
from torchtitan.train import Trainer, main

import tests.integration.training.probe  # noqa: F401
from torchtitan.stagewise.patches import use_cpu

ConfigManager.parse_args.__defaults__ = (sys.argv[1:],)  # It took those of the fork server, at its import.
use_cpu()
main(Trainer)
