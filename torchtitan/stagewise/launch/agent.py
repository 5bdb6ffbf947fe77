"""What ``run_llama_train.sh`` runs: check the job, start its ranks with torchrun's agent, and pass signals on."""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import uuid
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import psutil
import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.launcher import LaunchConfig

from stagewise.checkpoint import LINEAGE_FILE, PREEMPTION_SIGNALS, open_store
from stagewise.errors import ConfigError, StagewiseError
from torchtitan.stagewise.config import JobConfig, load_config, ranks_needed, run_folder
from torchtitan.stagewise.launch import console
from torchtitan.stagewise.launch.node_agent import Membership, NodeAgent
from torchtitan.stagewise.launch.preflight import check_job
from torchtitan.stagewise.launch.rank_main import main as run_rank
from torchtitan.stagewise.launch.rendezvous import check_backend, join
from torchtitan.stagewise.launch.replanning import Planner
from torchtitan.stagewise.launch.rounds import Node, Phase, Round, Rules
from torchtitan.stagewise.patches.device import cpu_threads, gpu_count

_LAST_CALL_SECONDS = 30  # As in torchrun.
_SILENT_SHARE = 0.8  # Of comm.train_timeout_seconds, as for the ranks' Watchdog.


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
        arguments = torchrun.parse_args(["-m", "torchtitan.stagewise.train"])  # It also reads PET_* variables.
        arguments.training_script_args = list(argv)
        min_nodes, max_nodes = _range_of_nodes(arguments.nnodes)
        with console.quietly():
            job = load_config(argv)
        local_ranks = _local_ranks(job, max_nodes)
        planner = Planner(argv, job, min_nodes, max_nodes, local_ranks)
        check_job(job, local_ranks * planner.full_nodes, local_ranks, estimate_memory=True)
        return _run_node(arguments, job, local_ranks, planner)
    except StagewiseError as error:
        return console.report(error)
    except SignalException as interrupt:
        return 128 + interrupt.sigval
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _range_of_nodes(text: str) -> tuple[int, int]:
    with contextlib.suppress(ValueError, RuntimeError):
        least, most = torchrun.parse_min_max_nnodes(text)
        if 0 < least <= most:
            return least, most
    raise ConfigError(f"PET_NNODES is {text!r}. Give the number of nodes, such as 4, or a range, such as 3:4.")


def _local_ranks(config: JobConfig, nodes: int) -> int:
    if text := os.environ.get("NGPU", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ConfigError(f"NGPU is {text!r}. Give the number of ranks to start on this node, such as NGPU=2.")
        return int(text)
    needed = -(-ranks_needed(config) // nodes)
    return needed if config.checkpoint.create_seed_checkpoint else max(gpu_count(), needed)


def _run_node(arguments: Namespace, job: JobConfig, local_ranks: int, planner: Planner) -> int:
    launch, entry, entry_arguments = _launch_config(arguments, local_ranks)
    settings = RendezvousParameters(
        launch.rdzv_backend,
        launch.rdzv_endpoint,
        launch.run_id,
        launch.min_nodes,
        launch.max_nodes,
        **launch.rdzv_configs,
    )
    check_backend(settings)
    rules = _rules(job, settings, launch.max_restarts, planner.full_nodes)
    node = Node(socket.gethostname(), local_ranks, arguments.node_rank)
    stop_signals = _StopSignals()
    membership = Membership(join(settings, node, rules, planner.plan), node, launch.run_id, stop_signals.received)
    stop_signals.membership = membership
    try:
        NodeAgent(launch, membership, entry, entry_arguments).run()
    finally:
        membership.shutdown()
    return _report(membership.round)


def _rules(job: JobConfig, settings: RendezvousParameters, max_restarts: int, full_nodes: int) -> Rules:
    has_snapshots = job.checkpoint.enable and bool(job.checkpoint.local_folder)
    may_start_short = settings.min_nodes < full_nodes - 1 and settings.get("last_call_timeout") is None
    return Rules(
        min_nodes=settings.min_nodes,
        full_nodes=full_nodes,
        max_restarts=max_restarts,
        join_seconds=_seconds(settings, "join_timeout", job.comm.join_timeout_seconds),
        last_call_seconds=_seconds(settings, "last_call_timeout", _LAST_CALL_SECONDS),
        silent_seconds=_SILENT_SHARE * job.comm.train_timeout_seconds,
        can_grow=job.checkpoint.enable and not job.checkpoint.load_only,  # Otherwise a pause would lose all steps.
        has_snapshots=has_snapshots,
        inherits_snapshots=has_snapshots and may_start_short and bool(open_store(run_folder(job)).size(LINEAGE_FILE)),
    )


def _seconds(settings: RendezvousParameters, key: str, default: int) -> int:
    text = str(settings.get(key, default))
    if not text.isdecimal():
        raise ConfigError(f"{key} in PET_RDZV_CONF is {text!r}. Give a whole number of seconds, such as {default}.")
    return int(text)


def _launch_config(arguments: Namespace, local_ranks: int) -> tuple[LaunchConfig, Callable[..., None] | str, list[Any]]:
    """torchrun's options, and what each rank runs."""
    arguments.nproc_per_node = str(local_ranks)
    arguments.signals_to_handle = ",".join(number.name for number in _interrupts())
    arguments.master_port = arguments.master_port or 29500
    if _range_of_nodes(arguments.nnodes)[1] == 1 and not arguments.rdzv_endpoint:
        arguments.rdzv_backend, arguments.rdzv_endpoint, arguments.rdzv_id = "c10d", "localhost:0", uuid.uuid4().hex
    os.environ.setdefault("OMP_NUM_THREADS", "1" if gpu_count() else str(cpu_threads(local_ranks)))
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    launch, command, command_arguments = torchrun.config_from_args(arguments)
    if gpu_count():
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        return launch, command, command_arguments
    # Forked ranks share the imports, which take longer than a small job. CUDA would not survive a fork.
    launch.start_method = "fork"
    return launch, _forked_rank, [arguments.training_script_args]


def _interrupts() -> tuple[signal.Signals, ...]:
    """The signals that end the job at once. Under nohup, a hang-up is not one of them."""
    hang_up = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
    return signal.SIGINT, signal.SIGQUIT, *hang_up


def _forked_rank(argv: list[str]) -> None:
    for number in (*_interrupts(), *PREEMPTION_SIGNALS):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    status = 0
    try:
        run_rank(argv)
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = 1
    sys.stdout.flush()
    os._exit(status)  # A rank that returned would wait for torchrun's agent to collect its result.


class _StopSignals:
    """Passes them on to the ranks. torchrun would kill those 30 s later, however long their save takes."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.membership: Membership | None = None
        self._launcher = os.getpid()
        for number in PREEMPTION_SIGNALS:
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, frame: object) -> None:
        self.received.append(number)
        ranks = psutil.Process().children()
        # With the job under way, a node without ranks is a spare or has finished, and ends in order.
        is_under_way = self.membership is not None and self.membership.round.phase != Phase.GATHERING
        if os.getpid() != self._launcher or not (ranks or is_under_way):
            os._exit(128 + number)  # An Exception would be lost if the interrupted code catches all, as logging does.
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)


def _report(last: Round) -> int:
    if last.last_words:
        print(last.last_words, file=sys.stderr)
    return last.exit_status
