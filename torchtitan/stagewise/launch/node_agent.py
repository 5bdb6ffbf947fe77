"""torchrun's agent, which starts a node's ranks, made to follow the job's rounds."""

import contextlib
import dataclasses
import logging
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, Worker, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SubprocessContext
from torch.distributed.elastic.rendezvous import (
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)
from torch.distributed.launcher import LaunchConfig

from stagewise.errors import StagewiseError
from torchtitan.stagewise.launch.assignment import Assignment
from torchtitan.stagewise.launch.rendezvous import Rendezvous
from torchtitan.stagewise.launch.rounds import Node, Phase, Round, State, was_killed
from torchtitan.stagewise.trainer import PAUSE_SIGNAL

logger = logging.getLogger("stagewise")

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 2.0
"""How long the ranks of a failed round get to report an error and exit. A frozen one would ignore all but SIGKILL."""


class Membership(RendezvousHandler):
    """This node's place in the job, as torchrun's agent asks for it. ``stop_signals`` grows as they arrive."""

    def __init__(self, rendezvous: Rendezvous, node: Node, run_id: str, stop_signals: Sequence[int]) -> None:
        self._rendezvous, self._run_id, self.stop_signals = rendezvous, run_id, stop_signals
        self.node, self.round = node, Round()
        self._last_news = 0

    @property
    def is_member(self) -> bool:
        return self._rendezvous.identity in self.round.members

    @property
    def position(self) -> int:
        return list(self.round.members).index(self._rendezvous.identity)

    def poll(self, **changes: Any) -> Round:
        self.node = self.node._replace(told_to_stop=bool(self.stop_signals), **changes)
        self.round = self._rendezvous.poll(self.node)
        for number, text in self.round.news:
            if number > self._last_news:
                self._last_news = number
                logger.info("%s", text)
        return self.round

    def next_rendezvous(self) -> RendezvousInfo:
        while not self._is_called(self.poll()):
            time.sleep(_POLL_SECONDS)
        self.node = self.node._replace(round=self.round.number, state=State.RUNNING, failed_rank=-1, exit_status=0)
        address = RendezvousStoreInfo(self._rendezvous.address, self.round.store_port)
        return RendezvousInfo(self._rendezvous.store, self.position, len(self.round.members), address)

    def _is_called(self, current: Round) -> bool:
        is_new = current.number > self.node.round
        if current.phase == Phase.ENDED or (self.stop_signals and is_new and not self.is_member):
            raise RendezvousGracefulExitError("the job has no more work for this node")
        if is_new and self.is_member and current.phase == Phase.GATHERING:  # It ended before this node began it.
            self.node = self.node._replace(round=current.number, failed_rank=-1, exit_status=0)
            return False
        return is_new and self.is_member

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "stagewise"

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return self.round.phase == Phase.ENDED

    def set_closed(self) -> None:
        raise NotImplementedError("only the first node ends the job")

    def num_nodes_waiting(self) -> int:
        raise NotImplementedError("only the first node knows of nodes that wait")

    def shutdown(self) -> bool:
        self._rendezvous.leave(self.node)
        return True


class NodeAgent(LocalElasticAgent):
    """``run`` returns once the job has no more work for this node. The membership's round says how it ended."""

    def __init__(
        self, launch: LaunchConfig, membership: Membership, entry: Callable[..., None] | str, arguments: Sequence[Any]
    ) -> None:
        options = vars(launch).keys() & {field.name for field in dataclasses.fields(WorkerSpec)}
        spec = WorkerSpec(
            local_world_size=launch.nproc_per_node,
            rdzv_handler=membership,
            entrypoint=entry,
            args=tuple(arguments),
            **{name: getattr(launch, name) for name in options},
        )
        assert launch.logs_specs is not None and launch.shutdown_timeout is not None  # LaunchConfig fills them in.
        super().__init__(
            spec,
            launch.logs_specs,
            launch.start_method,
            log_line_prefix_template=launch.log_line_prefix_template,
            shutdown_timeout=launch.shutdown_timeout,
        )
        self._membership = membership
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = launch.signals_to_handle

    def _invoke_run(self, role: str = "default") -> RunResult:
        while True:
            self._initialize_workers(self._worker_group)
            try:
                self._follow_round()
                self._let_ranks_exit()
            except StagewiseError:  # The first node is lost. torchrun would wait for the ranks to stop in order.
                self._shutdown(signal.SIGKILL)
                raise
            self._shutdown(signal.SIGKILL)
            self._membership.poll(state=State.IDLE)

    def _assign_worker_ranks(
        self, store: dist.Store, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        """The round has all that torchrun would ask the other nodes for, and then wait for if one had just died."""
        current = self._membership.round
        ranks = list(current.members.values())
        staying = sum(ranks[: current.plan.nodes]) if current.hands_over else None
        Assignment(current.plan.changes, current.plan.global_batch, staying).put_in_environment()
        self._remaining_restarts = spec.max_restarts - (current.number - 1)  # It numbers the folders of the logs.
        first, size = sum(ranks[:group_rank]), sum(ranks)
        return [Worker(local, first + local, first + local, size, size) for local in range(spec.local_world_size)]

    def _follow_round(self) -> None:
        membership, is_pausing = self._membership, False
        if membership.stop_signals:  # It came just before there were ranks to pass it on to.
            self._tell_first_rank(membership.stop_signals[0])
        while True:
            current = membership.poll(**self._state_of_ranks())
            if current.number != membership.node.round or current.phase not in (Phase.RUNNING, Phase.PAUSING):
                return
            if current.phase == Phase.PAUSING and membership.position == 0 and not is_pausing:
                is_pausing = True
                self._tell_first_rank(PAUSE_SIGNAL)
            time.sleep(_POLL_SECONDS)

    def _tell_first_rank(self, number: int) -> None:
        """It tells all other ranks."""
        if self._exit_statuses()[0] is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._worker_group.workers[0].id, number)

    def _let_ranks_exit(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while None in self._exit_statuses() and time.monotonic() < deadline:
            self._membership.poll()
            time.sleep(_POLL_SECONDS)
        self._membership.poll(**self._state_of_ranks())

    def _state_of_ranks(self) -> dict[str, Any]:
        statuses, failures = self._exit_statuses(), []
        for worker, status in zip(self._worker_group.workers, statuses, strict=True):
            if status:
                failures.append((not was_killed(status), -status, worker.global_rank))
        if failures:
            _, negated, rank = min(failures)
            return {"state": State.FAILED, "failed_rank": rank, "exit_status": -negated}
        return {"state": State.RUNNING if None in statuses else State.DONE}

    def _exit_statuses(self) -> list[int | None]:
        """torchrun's own way to ask ends the other ranks after a failure, and waits 30 s for a frozen one."""
        context: Any = self._pcontext
        if isinstance(context, SubprocessContext):
            return [handler.proc.poll() for handler in context.subprocess_handlers.values()]
        return [process.exitcode for process in context._pc.processes]
