"""The device that a job runs on: CUDA with NCCL if there is a GPU, else the CPU with gloo."""

import os

import torch

from stagewise.errors import ConfigError


def gpu_count() -> int:
    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def check_enough_gpus(local_ranks: int) -> None:
    if 0 < gpu_count() < local_ranks:
        raise ConfigError(
            f"{local_ranks} ranks on this node need a GPU each, and it has {gpu_count()}. "
            "Lower the parallel degrees, or set CUDA_VISIBLE_DEVICES='' to run on the CPU."
        )


def cpu_threads(local_ranks: int) -> int:
    """Each rank's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks)
