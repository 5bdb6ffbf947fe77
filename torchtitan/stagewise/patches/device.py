"""The device that a job runs on: CUDA with NCCL if there is a GPU, else the CPU with gloo."""

import os
from types import SimpleNamespace

import psutil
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


class CpuDevice:
    """Answers for the CPU what upstream asks of ``torch.cuda``. There are no memory statistics to give."""

    @staticmethod
    def current_device() -> int:
        return 0

    @staticmethod
    def get_device_name(device: object = None) -> str:
        return "CPU"

    @staticmethod
    def get_device_properties(device: object = None) -> SimpleNamespace:
        return SimpleNamespace(total_memory=psutil.virtual_memory().total)

    @staticmethod
    def memory_stats(device: object = None) -> dict[str, int]:
        return {}

    @staticmethod
    def synchronize(device: object = None) -> None:
        """CPU work is done when its call returns."""

    set_device = reset_peak_memory_stats = empty_cache = synchronize
