"""How the launchers of a job find each other and stay in touch, through a store on the first node.

torchrun's own rendezvous does not outlive its nodes well: it ends the job when a new node joins, waits up to 45 s for
one that has died, compares the nodes' clocks, and closes for all nodes when one of them gives up.
"""

import contextlib
import json
import logging
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol

import psutil
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname, parse_rendezvous_endpoint

from stagewise.errors import ConfigError, StagewiseError
from torchtitan.stagewise.launch.rounds import ANSWER_SECONDS, Coordinator, Node, Phase, Plan, Round, Rules, State

logger = logging.getLogger("stagewise")

_ROUND, _NODES = "round", "nodes"
_CONNECT_SECONDS = 5
_POLLS_A_SECOND = 500
"""Of all nodes together, which bounds the load on the store."""


class Rendezvous(Protocol):
    """One node's side."""

    identity: str
    address: str
    """Where this node reaches the first node."""
    store: dist.Store

    def poll(self, node: Node) -> Round:
        """Report on this node, and learn the job's round. It does not wait for another node."""

    def leave(self, node: Node) -> None: ...


def join(settings: RendezvousParameters, node: Node, rules: Rules, plan: Callable[[Sequence[int]], Plan]) -> Rendezvous:
    """Host the rendezvous if its endpoint is this node, and otherwise wait for the node that does."""
    host, port = parse_rendezvous_endpoint(settings.endpoint, DEFAULT_PORT)
    is_host = settings.get("rank") == 0 if settings.backend == "static" else settings.get_as_bool("is_host")
    if is_host or (is_host is None and is_this_machine(host)):
        try:
            return _FirstNode(_new_server(port), settings.run_id, rules, plan)
        except dist.DistNetworkError as error:
            if is_host:  # Otherwise another launcher on this machine may have been first.
                raise StagewiseError(
                    f"cannot host the rendezvous on port {port} ({_first_line(error)}). End the job that uses that "
                    "port, or name another in PET_RDZV_ENDPOINT."
                ) from error
    _wait_for_port(host, port, rules.join_seconds)
    return _OtherNode(host, port, settings, node, rules.silent_seconds)


def check_backend(settings: RendezvousParameters) -> None:
    if settings.backend not in ("c10d", "static") or settings.get("store_type", "tcp") != "tcp":
        raise ConfigError(
            "the launcher finds its nodes over TCP. Set PET_RDZV_BACKEND=c10d and PET_RDZV_ENDPOINT=first-node:29500, "
            "with no store_type. For another backend, run `torchrun -m torchtitan.stagewise.train`."
        )


def is_this_machine(host: str) -> bool:
    """torchrun compares with the host's own name only, and so misses the name or address of a second interface."""
    own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    with contextlib.suppress(OSError):
        return any(found[4][0] in own for found in socket.getaddrinfo(host, None)) or _matches_machine_hostname(host)
    return host == socket.gethostname()


class _AwakeClock:
    """Time in which this process did not run, as when it was frozen itself, is held against no other node."""

    def __init__(self) -> None:
        self.seconds, self._before = 0.0, time.monotonic()

    def advance(self) -> float:
        before, self._before = self._before, time.monotonic()
        self.seconds += min(self._before - before, ANSWER_SECONDS / 3)
        return self.seconds


class _FirstNode:
    def __init__(self, server: dist.TCPStore, job: str, rules: Rules, plan: Callable[[Sequence[int]], Plan]) -> None:
        self.identity, self.address = uuid.uuid4().hex, "localhost"
        self.store: dist.Store = dist.PrefixStore(f"stagewise/{job}", server)
        self._coordinator = Coordinator(self.identity, rules, plan)
        self._clock = _AwakeClock()
        self._reports: dict[str, bytes] = {}
        self._nodes: dict[str, Node] = {}
        self._heard: dict[str, float] = {}
        self._round, self._ranks_store = Round(), server
        self.store.set(_NODES, "")
        self.store.set(_ROUND, json.dumps(self._round))

    def poll(self, node: Node) -> Round:
        now = self._listen()
        self._nodes[self.identity], self._heard[self.identity] = node, now
        silence = {identity: now - heard for identity, heard in self._heard.items()}
        current = self._coordinator.update(self._nodes, silence, time.monotonic())
        if current.number != self._round.number:
            # A store of their own, so that nothing of an earlier round reaches the ranks, even from a node that thaws.
            self._ranks_store = _new_server(0)
        current = current._replace(store_port=self._ranks_store.port)
        if current != self._round:
            self._round = current
            self.store.set(_ROUND, json.dumps(current))
        return current

    def leave(self, node: Node) -> None:
        """The store ends with this process, so the other nodes first get time to read how the job ended."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while self._round.phase == Phase.ENDED and time.monotonic() < deadline:
            now = self._listen()
            present = [other for other in self._reports if self._nodes[other].state != State.GONE]
            if all(now - self._heard[other] > ANSWER_SECONDS for other in present):
                return
            time.sleep(0.05)

    def _listen(self) -> float:
        now, others = self._clock.advance(), self.store.get(_NODES).decode().split()
        for other, report in zip(others, self.store.multi_get(others) if others else (), strict=True):
            if report != self._reports.get(other):
                self._reports[other], self._heard[other] = report, now
                self._nodes[other] = Node(*json.loads(report)[1])
        return now


class _OtherNode:
    """A call to a frozen or unreachable store blocks, so a thread makes them."""

    def __init__(self, host: str, port: int, settings: RendezvousParameters, node: Node, silent_seconds: float) -> None:
        self.identity, self.address = uuid.uuid4().hex, host
        self._endpoint, self._silent_seconds = f"{host}:{port}", silent_seconds
        self._interval = min(max(0.1, settings.max_nodes / _POLLS_A_SECOND), ANSWER_SECONDS / 3)
        self._node, self._round = node, Round()
        self._clock, self._answered, self._error = _AwakeClock(), 0.0, ""
        try:
            client = dist.TCPStore(host, port, timeout=timedelta(seconds=2 * silent_seconds))
            self.store: dist.Store = dist.PrefixStore(f"stagewise/{settings.run_id}", client)
            self.store.wait([_ROUND], timedelta(seconds=ANSWER_SECONDS))
        except dist.DistError as error:
            raise StagewiseError(
                f"no launcher of the job {settings.run_id!r} answers at {self._endpoint} ({_first_line(error)}). Start "
                "all nodes with the same command and PET_RDZV_ID, and give each job a port of its own."
            ) from error
        self._thread = threading.Thread(target=self._keep_in_touch, name="stagewise-rendezvous", daemon=True)
        self._thread.start()

    def poll(self, node: Node) -> Round:
        self._node = node
        if self._clock.advance() - self._answered > self._silent_seconds:
            self._error = f"no answer for {self._silent_seconds:.0f} s"
        if self._error and self._round.phase != Phase.ENDED:
            raise StagewiseError(
                f"lost the first node, which hosts the rendezvous at {self._endpoint} ({self._error}). Either it is "
                "dead or frozen, or this node is cut off. Launch again to resume."
            )
        return self._round

    def leave(self, node: Node) -> None:
        self._node = node._replace(state=State.GONE)
        self._thread.join(0 if self._error else ANSWER_SECONDS)

    def _keep_in_touch(self) -> None:
        beat = 0
        try:
            while True:
                node = self._node
                self.store.set(self.identity, json.dumps([beat, node]))
                if beat == 0:
                    self.store.append(_NODES, f"{self.identity} ")  # type: ignore[attr-defined]
                if node.state == State.GONE:
                    return
                current = Round(*json.loads(self.store.get(_ROUND)))
                self._round, self._answered = current._replace(plan=Plan(*current.plan)), self._clock.seconds
                beat += 1
                time.sleep(self._interval)
        except dist.DistError as error:
            self._error = _first_line(error)


def _new_server(port: int) -> dist.TCPStore:
    return dist.TCPStore("localhost", port, is_master=True, wait_for_workers=False)


def _wait_for_port(host: str, port: int, seconds: float) -> None:
    """The first node may be tokenizing or downloading for a long time."""
    deadline = time.monotonic() + seconds
    announced = False
    while True:
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise StagewiseError(
                    f"the first node did not answer at {host}:{port} within {seconds:.0f} s ({error}). Check its log "
                    "and PET_RDZV_ENDPOINT, or raise comm.join_timeout_seconds. If that name is not the first node's "
                    "own, give that node PET_RDZV_CONF=is_host=1."
                ) from error
        if not announced:
            logger.info("Waiting up to %d s for the first node at %s:%d", seconds, host, port)
            announced = True
        time.sleep(0.5)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
