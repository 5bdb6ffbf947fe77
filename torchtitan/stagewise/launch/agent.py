"""What ``run_llama_train.sh`` runs: check the job, start its ranks with torchrun's agent, and pass signals on."""

import contextlib
import gc
import logging
import os
import signal
import sys
import uuid
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import psutil
import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import elastic_launch

from stagewise.checkpoint import PREEMPTION_SIGNALS
from stagewise.errors import ConfigError, StagewiseError
from torchtitan.stagewise import patches
from torchtitan.stagewise.config import JobConfig, load_config, ranks_needed
from torchtitan.stagewise.launch import console
from torchtitan.stagewise.launch.preflight import check_job
from torchtitan.stagewise.launch.rank_main import main as run_rank
from torchtitan.stagewise.launch.rendezvous import joining_nodes
from torchtitan.stagewise.patches.device import cpu_threads, gpu_count


def run() -> NoReturn:
    """The script's entry. It imports this module with the garbage collector off, which nearly halves the wait."""
    gc.freeze()
    gc.enable()
    status = main(sys.argv[1:])
    sys.stdout.flush()
    os._exit(status)  # The ranks are gone, and unloading torch would take another second.


def main(argv: Sequence[str]) -> int:
    """Run a job on this node and return its exit status."""
    torch.set_num_threads(1)  # A forked rank would wait forever for OpenMP threads that this process had started.
    try:
        console.set_up_logging(min(console.logged_ranks()), on_cpu=not gpu_count())
        agent = torchrun.parse_args(["-m", "torchtitan.stagewise.train"])  # It also reads PET_* variables.
        agent.training_script_args = list(argv)
        nodes = torchrun.parse_min_max_nnodes(agent.nnodes)[0]
        job = _load_quietly(argv)
        local_ranks = _local_ranks(job, nodes)
        check_job(job, local_ranks * nodes, local_ranks, estimate_memory=True)
        _start_ranks(agent, job, local_ranks, nodes)
    except StagewiseError as error:
        return console.report(error)
    except ChildFailedError as failure:
        return _status_of(failure)
    except SignalException as interrupt:
        return 128 + interrupt.sigval
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _load_quietly(argv: Sequence[str]) -> JobConfig:
    logging.disable(logging.WARNING)  # The ranks will say all this again.
    try:
        return load_config(argv)
    finally:
        logging.disable(logging.NOTSET)


def _local_ranks(config: JobConfig, nodes: int) -> int:
    if text := os.environ.get("NGPU", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ConfigError(f"NGPU is {text!r}. Give the number of ranks to start on this node, such as NGPU=2.")
        return int(text)
    needed = -(-ranks_needed(config) // nodes)
    return needed if config.checkpoint.create_seed_checkpoint else max(gpu_count(), needed)


def _start_ranks(agent: Namespace, job: JobConfig, local_ranks: int, nodes: int) -> None:
    agent.nproc_per_node = str(local_ranks)
    agent.signals_to_handle = ",".join(number.name for number in _interrupts())
    agent.master_port = agent.master_port or 29500
    if nodes == 1 and not agent.rdzv_endpoint:
        agent.rdzv_backend, agent.rdzv_endpoint, agent.rdzv_id = "c10d", "localhost:0", uuid.uuid4().hex
    os.environ.setdefault("OMP_NUM_THREADS", "1" if gpu_count() else str(cpu_threads(local_ranks)))
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    stop_signals: list[int] = []
    for number in PREEMPTION_SIGNALS:
        # torchrun would kill the ranks 30 s after passing a signal on, however long their save takes.
        signal.signal(number, partial(_pass_on, stop_signals))
    config, command, arguments = torchrun.config_from_args(agent)
    with (
        joining_nodes(config, job.comm.join_timeout_seconds),
        patches.no_restart_after(stop_signals),
        patches.reporting_killed_ranks(),
    ):
        if gpu_count():
            os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
            elastic_launch(config, command)(*arguments)
        else:
            # Forked ranks share the imports, which take longer than a small job. CUDA would not survive a fork.
            config.start_method = "fork"
            elastic_launch(config, _forked_rank)(agent.training_script_args)


def _interrupts() -> tuple[signal.Signals, ...]:
    """The signals that end the job at once. Under nohup, a hang-up is not one of them."""
    hang_up = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
    return signal.SIGINT, signal.SIGQUIT, *hang_up


def _forked_rank(argv: list[str]) -> None:
    for number in (*_interrupts(), *PREEMPTION_SIGNALS):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    try:
        run_rank(argv)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.stdout.flush()
        os._exit(1)


def _pass_on(received: list[int], number: int, frame: object) -> None:
    received.append(number)
    ranks = psutil.Process().children()
    if not ranks:
        # Nothing needs cleaning up. An Exception would be lost if the interrupted code catches all, as logging does,
        # and any other kind would have torchrun close the rendezvous for good.
        os._exit(128 + number)
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def _status_of(failure: ChildFailedError) -> int:
    rank, first = failure.get_first_failure()
    if first.exitcode >= 0:
        return first.exitcode or 1
    print(f"Rank {rank} was ended by {first.signal_name()}. Launch again to resume.", file=sys.stderr)
    return 128 - first.exitcode
