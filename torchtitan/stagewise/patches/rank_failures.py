"""Which rank torchrun's agent names as the cause of a failed job."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch.distributed.elastic.agent.server import RunResult, WorkerGroup
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SubprocessContext
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure


@contextlib.contextmanager
def reporting_killed_ranks() -> Iterator[None]:
    """The peers of a killed rank soon fail too. If the agent then finds them all dead, it may name a peer."""
    monitor = LocalElasticAgent._monitor_workers

    def killed_rank_first(agent: LocalElasticAgent, group: WorkerGroup) -> RunResult:
        statuses = _exit_statuses(agent._pcontext)  # Afterwards the agent has itself killed the ranks that were left.
        result = monitor(agent, group)
        for worker in group.workers:
            status = statuses[worker.local_rank] or 0
            if result.is_failed() and status < 0 and status != -signal.SIGABRT:  # A failed collective may abort.
                failure = ProcessFailure(worker.local_rank, worker.id, status, error_file="")
                return RunResult(result.state, failures={worker.global_rank: failure})
        return result

    with mock.patch.object(LocalElasticAgent, "_monitor_workers", killed_rank_first):
        yield


def _exit_statuses(context: Any) -> dict[int, int | None]:
    if isinstance(context, SubprocessContext):
        return {rank: handler.proc.poll() for rank, handler in context.subprocess_handlers.items()}
    return {rank: process.exitcode for rank, process in enumerate(context._pc.processes)}
