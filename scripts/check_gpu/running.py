"""Which checks there are, and running them in this process or on several ranks."""

import faulthandler
import os
import shutil
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from scripts.check_gpu import all_ranks, one_process
from scripts.check_gpu.comparing import CheckError
from stagewise.checkpoint.collectives import Collectives

TIME_LIMIT_SECONDS = 450

Check = Callable[[torch.device, Path, float], str]

ON_ALL_RANKS: dict[str, Check] = {
    "pipeline": all_ranks.check_pipeline,
    "ties": all_ranks.check_ties,
    "fingerprints": all_ranks.check_fingerprints,
    "load_pretrained": all_ranks.check_pretrained,
}
IN_ONE_PROCESS: dict[str, Check] = {
    "dtypes and strides": one_process.check_dtypes_and_strides,
    "saves while kernels run": one_process.check_saves_while_kernels_run,
    "resume": one_process.check_resume,
    "stages": one_process.check_stages,
    "dropout": one_process.check_dropout,
    **ON_ALL_RANKS,
    "memory": one_process.check_memory,
    "stall": one_process.measure_stall,
}


def run_rank(rank: int, ranks: int, device_type: str, folder: Path, megabytes: float) -> int:
    """Join a process group of ``ranks`` and run its checks. Returns the number that failed."""
    faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS, exit=True)  # A hang is a finding: show where, and fail.
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    os.environ["LOCAL_RANK"] = str(rank)
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        # NCCL alone, as most jobs have it: the library must bring its own gloo groups.
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / f"rendezvous-of-{ranks}"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    failed = run_checks(IN_ONE_PROCESS if ranks == 1 else ON_ALL_RANKS, device, folder, megabytes)
    dist.destroy_process_group()
    faulthandler.cancel_dump_traceback_later()
    return failed


def exit_with_outcome(rank: int, ranks: int, device_type: str, folder: Path, megabytes: float) -> None:
    """What a spawned rank runs. Only the first reports a failure, so that it is not killed while it prints."""
    if run_rank(rank, ranks, device_type, folder, megabytes) and rank == 0:
        sys.exit(1)


def run_checks(checks: Mapping[str, Check], device: torch.device, folder: Path, megabytes: float) -> int:
    """Every rank calls it, and the first prints the outcomes. Returns the number of checks that failed."""
    collectives, counts = Collectives(), {"ok": 0, "FAILED": 0, "skipped": 0}
    for name, check in checks.items():
        own_folder = folder / "check"
        collectives.on_coordinator("making a folder", own_folder.mkdir)
        outcomes = collectives.all_gather(_outcome(check, device, own_folder, megabytes))
        verdict, text = next((outcome for outcome in outcomes if outcome[0] == "FAILED"), outcomes[0])
        counts[verdict] += 1
        if collectives.is_coordinator:
            print(f"{verdict:8}{name}: {text}")
            shutil.rmtree(own_folder)
    if collectives.is_coordinator:
        print(f"{counts['ok']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped")
    return counts["FAILED"]


def _outcome(check: Check, device: torch.device, folder: Path, megabytes: float) -> tuple[str, str]:
    if check is all_ranks.check_pretrained and not find_spec("transformers"):
        return "skipped", "transformers is not installed"
    torch.manual_seed(0)
    try:
        return "ok", check(device, folder, megabytes)
    except (Exception, dcp.CheckpointException) as error:
        if not isinstance(error, CheckError):
            traceback.print_exc()
        return "FAILED", str(error)
