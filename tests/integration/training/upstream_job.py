"""Upstream's own trainer and checkpointing, changed only so that they run on a CPU."""

from torchtitan.train import Trainer, main

import tests.integration.training.probe  # noqa: F401
from torchtitan.stagewise.patches import use_cpu

use_cpu()
main(Trainer)
