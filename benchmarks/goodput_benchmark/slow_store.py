"""Makes the shared folder slow for any saver, and gives each rank a local folder of its own, as on two nodes."""

import os
import time
from typing import Any

import torch.distributed as dist

from stagewise import Checkpointer
from torchtitan.stagewise.state import checkpoints

BYTES_PER_SECOND = 4e6
"""For each rank. Reads are not slowed."""

_fsync = os.fsync


def _slow_fsync(descriptor: int) -> None:
    if "/checkpoint/" in os.readlink(f"/proc/self/fd/{descriptor}"):
        time.sleep(os.fstat(descriptor).st_size / BYTES_PER_SECOND)
    _fsync(descriptor)


def _on_own_node(folder: str, local_folder: str | None, **options: Any) -> Checkpointer:
    return Checkpointer(folder, local_folder=local_folder and f"{local_folder}/{dist.get_rank()}", **options)


os.fsync = _slow_fsync
checkpoints.Checkpointer = _on_own_node
