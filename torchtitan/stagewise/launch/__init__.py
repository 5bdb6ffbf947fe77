"""Starting a job: the checks before it, torchrun's agent, and each rank's entry and log."""

from torchtitan.stagewise.launch.agent import main as main
from torchtitan.stagewise.launch.agent import run as run
