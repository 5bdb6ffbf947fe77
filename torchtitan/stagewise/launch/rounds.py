"""Which nodes run the job, and when it starts again or ends. The first node decides this, from plain data.

A round is one start of all ranks. It ends when they finish, when one fails, when a node goes silent, or when a pause
lets a new node in. The next round is gathered from the nodes that then answer.
"""

import signal
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from stagewise.errors import StagewiseError
from stagewise.names import natural_key, printable, summarize_names

ANSWER_SECONDS = 3.0
"""How long a new round waits for a silent node. One that was only slow joins later."""
_KEPT_NEWS = 8


class Phase(StrEnum):
    GATHERING = "gathering"
    RUNNING = "running"
    PAUSING = "pausing"
    ENDED = "ended"


class State(StrEnum):
    IDLE = "idle"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    GONE = "gone"


class Node(NamedTuple):
    """What a launcher reports. ``state`` and the failure are those of its ranks in round ``round``."""

    host: str
    ranks: int
    node_rank: int = 0
    round: int = 0
    state: State = State.IDLE
    failed_rank: int = -1
    exit_status: int = 0
    """The failed rank's, or minus the signal that ended it."""
    told_to_stop: bool = False


class Plan(NamedTuple):
    """How the job runs on the first ``nodes`` of the nodes that were offered."""

    nodes: int
    description: str = ""
    changes: Mapping[str, Any] = {}
    """Keys of the config, with the values that replace the user's."""
    global_batch: int | None = None
    """Given for a job whose number of nodes may change."""


class Round(NamedTuple):
    """What the first node tells all nodes."""

    number: int = 0
    phase: Phase = Phase.GATHERING
    members: Mapping[str, int] = {}
    """The number of ranks of each node, in the order of their ranks."""
    plan: Plan = Plan(0)
    hands_over: bool = False
    """The round does not train. The members beyond the plan's nodes give their snapshots to the others."""
    store_port: int = 0
    news: Sequence[tuple[int, str]] = ()
    """The latest messages for every node's log, numbered."""
    exit_status: int = 0
    last_words: str = ""


class Rules(NamedTuple):
    min_nodes: int
    full_nodes: int
    """With so many, the job starts without waiting for more."""
    max_restarts: int
    join_seconds: float
    last_call_seconds: float
    silent_seconds: float
    can_grow: bool = True
    has_snapshots: bool = False
    inherits_snapshots: bool = False
    """An earlier launch has left snapshots on its nodes. They end once a step is committed without them."""


class Coordinator:
    """``first`` is this node. It always has rank 0, so the folder's lock is never left with a node that was lost.

    ``plan`` takes the ranks of each node on offer, and raises a ``StagewiseError`` if the job cannot run on them.
    """

    def __init__(self, first: str, rules: Rules, plan: Callable[[Sequence[int]], Plan]) -> None:
        self._first, self._rules, self._plan = first, rules, plan
        self._round = Round()
        self._nodes: Mapping[str, Node] = {}
        self._silence: Mapping[str, float] = {}
        self._restarts = 0
        self._failed_in: Phase | None = None
        self._may_hold_snapshots: set[str] = set()
        self._too_few_since: float | None = None
        self._enough_since: float | None = None

    def update(self, nodes: Mapping[str, Node], silence: Mapping[str, float], now: float) -> Round:
        """``silence`` has the seconds since each node's last sign of life."""
        self._nodes, self._silence = nodes, silence
        if self._round.phase in (Phase.RUNNING, Phase.PAUSING):
            self._follow()
        elif self._round.phase == Phase.GATHERING and self._members_have_answered() and self._may_go_on():
            self._gather(now)
        return self._round

    def _follow(self) -> None:
        members, phase = self._round.members, self._round.phase
        states = [self._state_of(node) for node in members]
        if State.FAILED in states or any(map(self._is_lost, members)):
            self._failed_in = phase
            self._round = self._round._replace(phase=Phase.GATHERING)
        elif all(state == State.DONE for state in states):
            is_stopped = any(self._nodes[node].told_to_stop for node in members)
            if phase == Phase.PAUSING or self._round.hands_over or is_stopped:
                self._round = self._round._replace(phase=Phase.GATHERING)
            else:
                self._end(0)
        elif phase == Phase.RUNNING and all(state == State.RUNNING for state in states) and self._would_grow():
            joining = [node for node in self._on_offer() if node not in members]
            self._say(f"Pausing after this step, to take in {self._names(joining)}.")
            self._round = self._round._replace(phase=Phase.PAUSING)

    def _state_of(self, node: str) -> State | None:
        report = self._nodes[node]
        return report.state if report.round == self._round.number else None

    def _is_lost(self, node: str) -> bool:
        state = self._state_of(node)
        patience = ANSWER_SECONDS if state is None else self._rules.silent_seconds
        return state != State.DONE and (self._nodes[node].state == State.GONE or self._silence[node] > patience)

    def _answers(self, node: str) -> bool:
        patience = min(ANSWER_SECONDS, self._rules.silent_seconds)
        return self._nodes[node].state != State.GONE and self._silence[node] <= patience

    def _would_grow(self) -> bool:
        members, offered = self._round.members, self._on_offer()
        if self._round.hands_over or not self._rules.can_grow or len(offered) <= len(members):
            return False
        try:
            return self._plan([self._nodes[node].ranks for node in offered]).nodes > len(members)
        except StagewiseError:
            return False

    def _on_offer(self) -> list[str]:
        """The nodes that could run the next round, with those first that have the job's state."""
        offered = [node for node in self._nodes if self._answers(node) and not self._nodes[node].told_to_stop]
        members = [node for node in self._round.members if node in offered]
        return members + sorted(set(offered).difference(members), key=self._key)

    def _key(self, node: str) -> tuple[Any, ...]:
        return node != self._first, self._nodes[node].node_rank, natural_key(self._nodes[node].host), node

    def _members_have_answered(self) -> bool:
        silent = []
        for node in self._round.members:
            if self._answers(node):
                if self._state_of(node) != State.IDLE:
                    return False
            elif self._nodes[node].state != State.GONE:
                silent.append(node)
        # Two nodes may have the only copies of a snapshot, so they are not given up as quickly as one.
        is_costly = self._rules.has_snapshots and len(silent) > 1
        return not is_costly or all(self._silence[node] > self._rules.silent_seconds for node in silent)

    def _may_go_on(self) -> bool:
        """Settle the round that has ended, if that is not done yet."""
        members, rules = self._round.members, self._rules
        failed_in, self._failed_in = self._failed_in, None
        lost = [node for node in members if not self._answers(node)]
        # A pause itself ends ranks that are still starting, which have nothing to lose.
        has_failed = failed_in == Phase.RUNNING or (failed_in == Phase.PAUSING and bool(lost))
        cause, status = self._cause(lost) if has_failed else ("", 0)
        has_enough = len(self._on_offer()) >= rules.min_nodes
        stopped = [node for node in members if self._nodes[node].told_to_stop]
        is_reported = len(members) == 1 and status < 128  # The ranks have printed their error to the only log.
        last_words = f"{cause} Launch again to resume." if cause and not is_reported else ""
        if self._first in stopped or (stopped and not has_enough):
            self._end(status, last_words)
        elif has_failed and (lost or stopped) and has_enough:
            self._say(f"{cause} The job goes on with the other nodes.")
        elif has_failed and self._restarts < rules.max_restarts:
            self._restarts += 1
            self._say(f"{cause} Restart {self._restarts} of {rules.max_restarts}.")
        elif has_failed:
            self._end(status, last_words)
        return self._round.phase != Phase.ENDED

    def _cause(self, lost: Sequence[str]) -> tuple[str, int]:
        """What ended the round, and the exit status for it. The peers of a rank that is killed or lost fail too."""
        if lost:
            return f"Lost {self._names(lost)}: dead, frozen or cut off.", 1
        failed = [node for node in self._round.members if self._nodes[node].exit_status]
        for node in failed:
            report = self._nodes[node]
            if was_killed(report.exit_status):
                name, host = signal.Signals(-report.exit_status).name, self._names([node])
                return f"Rank {report.failed_rank} was ended by {name} on {host}.", 128 - report.exit_status
        if not failed:
            return "A node did not answer for a while.", 1
        status = max(self._nodes[node].exit_status for node in failed)
        if status < 0:
            return f"A rank aborted on {self._names(failed)}.", 128 - status
        return f"Ranks failed on {self._names(failed)}, with the error that is in the log there.", status

    def _gather(self, now: float) -> None:
        offered, rules = self._on_offer(), self._rules
        if len(offered) < rules.min_nodes:
            self._enough_since = None
            self._wait_for_more(len(offered), now)
            return
        if self._enough_since is None:
            self._enough_since = now
        is_first = self._round.number == 0
        if is_first and self._awaits_late_nodes(len(offered), now - self._enough_since):
            return
        try:
            plan = self._plan([self._nodes[node].ranks for node in offered])
        except StagewiseError as error:
            self._end(1, f"{type(error).__name__}: {error}")
            return
        if is_first:  # An earlier launch may have left snapshots on any of them.
            self._may_hold_snapshots.update(offered)
        self._start(plan, offered)

    def _awaits_late_nodes(self, present: int, waited: float) -> bool:
        rules = self._rules
        if present >= rules.full_nodes:
            return False
        if not rules.inherits_snapshots or present == rules.full_nodes - 1:
            return waited < rules.last_call_seconds
        if waited == 0:
            self._say(
                f"Waiting up to {rules.join_seconds:.0f} s for {rules.full_nodes - 1} nodes, since fewer may lack the "
                "run's last snapshot. To start without them, set PET_RDZV_CONF=last_call_timeout=0."
            )
        return waited < rules.join_seconds

    def _wait_for_more(self, present: int, now: float) -> None:
        needed, seconds = self._rules.min_nodes, self._rules.join_seconds
        if self._too_few_since is None:
            self._too_few_since = now
            self._say(f"Waiting up to {seconds:.0f} s for {needed} nodes, of which {present} answered so far.")
        elif now - self._too_few_since > seconds:
            self._end(
                1,
                f"StagewiseError: not all {needed} nodes joined the job within {seconds:.0f} s. Check the other "
                "nodes' logs and PET_RDZV_ENDPOINT, or raise comm.join_timeout_seconds.",
            )

    def _start(self, plan: Plan, offered: Sequence[str]) -> None:
        chosen, spare = sorted(offered[: plan.nodes], key=self._key), offered[plan.nodes :]
        # Each spare node gets one try, so one that cannot hand over does not hold the job up.
        donors = [node for node in spare if node in self._may_hold_snapshots and self._rules.has_snapshots]
        self._may_hold_snapshots.difference_update(donors)
        self._may_hold_snapshots.update(chosen)
        if donors:
            self._say(f"Taking over the snapshots of {self._names(donors)}, which the job cannot use now.")
        elif plan.description:
            self._say(plan.description + (f" Spare: {self._names(spare)}." if spare else ""))
        members = {node: self._nodes[node].ranks for node in (*chosen, *donors)}
        self._round = Round(self._round.number + 1, Phase.RUNNING, members, plan, bool(donors), news=self._round.news)
        self._too_few_since = self._enough_since = None

    def _end(self, status: int, last_words: str = "") -> None:
        self._round = self._round._replace(phase=Phase.ENDED, exit_status=status, last_words=last_words)

    def _say(self, text: str) -> None:
        news = self._round.news
        self._round = self._round._replace(news=[*news[-_KEPT_NEWS:], (news[-1][0] + 1 if news else 1, text)])

    def _names(self, nodes: Sequence[str]) -> str:
        return printable(summarize_names({self._nodes[node].host for node in nodes}))


def was_killed(exit_status: int) -> bool:
    """A rank may abort because a collective has failed, so SIGABRT is no cause."""
    return exit_status < 0 and exit_status != -signal.SIGABRT
