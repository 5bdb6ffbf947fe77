"""The device that a job runs on: CUDA with NCCL if there is a GPU, else the CPU with gloo."""

import os
from pathlib import Path

import torch

from stagewise.errors import ConfigError

_DEVICE_FILES = Path("/dev")
_NO_GPUS = ("", "-1", "NoDevFiles")  # Slurm has used the last for a job that asked for none.


def gpu_count() -> int:
    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def check_enough_gpus(local_ranks: int) -> None:
    """Raise `ConfigError` unless each rank gets a GPU, or the job is meant to run on the CPU."""
    if not gpu_count() and (sign := _sign_of_gpus()):
        raise ConfigError(
            f"{sign}, but torch {torch.__version__} can use no GPU ({_why_cuda_is_unavailable()}). Install a build of "
            "torch that fits this node's driver, or set CUDA_VISIBLE_DEVICES='' to run on the CPU."
        )
    if 0 < gpu_count() < local_ranks:
        raise ConfigError(
            f"{local_ranks} ranks on this node need a GPU each, and it has {gpu_count()}. "
            "Lower the parallel degrees, or set CUDA_VISIBLE_DEVICES='' to run on the CPU."
        )


def _sign_of_gpus() -> str | None:
    """To torch, a driver that is too old looks like a node without GPUs. The job would crawl along on its CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return None if visible.strip() in _NO_GPUS else f"CUDA_VISIBLE_DEVICES is {visible!r}"
    device = min(_DEVICE_FILES.glob("nvidia[0-9]*"), default=None)
    return f"this node has {device}" if device else None


def _why_cuda_is_unavailable() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return str(error).partition("\n")[0]
    return "CUDA finds no device"


def cpu_threads(local_ranks: int) -> int:
    """Each rank's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks)
