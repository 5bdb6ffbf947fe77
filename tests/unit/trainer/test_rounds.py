"""The first node's decisions, with launchers that only report and a clock that the test moves."""

import signal

import pytest

from stagewise import StagewiseError
from torchtitan.stagewise.launch.rounds import Coordinator, Node, Phase, Plan, Rules, State


class Cluster:
    def __init__(self, names, sizes, **rules):
        defaults = {"max_restarts": 0, "join_seconds": 600, "last_call_seconds": 30, "silent_seconds": 80}
        self.sizes, self.now = sizes, 0
        rules = Rules(**{"min_nodes": min(sizes), "full_nodes": max(sizes)} | defaults | rules)
        self.coordinator = Coordinator(names[0], rules, self.plan)
        self.nodes, self.silent_since = {}, {}
        for name in names:
            self.add(name)
        self.wait(1)

    def plan(self, ranks):
        if fitting := [size for size in self.sizes if size <= len(ranks)]:
            return Plan(max(fitting))
        raise StagewiseError("nothing fits")

    def add(self, name):
        self.nodes[name] = Node(name, ranks=1)

    def report(self, names, **changes):
        for name in names:
            self.nodes[name] = self.nodes[name]._replace(**changes)

    def lose(self, names):
        self.silent_since |= dict.fromkeys(names, self.now)

    def wait(self, seconds):
        for _ in range(4 * seconds):
            self.now += 0.25
            silence = {name: self.now - self.silent_since.get(name, self.now) for name in self.nodes}
            self.round = current = self.coordinator.update(self.nodes, silence, self.now)
            for name in current.members.keys() - self.silent_since.keys():
                if current.phase == Phase.GATHERING:
                    self.report([name], round=current.number, state=State.IDLE)
                elif self.nodes[name].round < current.number:
                    self.report([name], round=current.number, state=State.RUNNING, exit_status=0)
        return "".join(current.members) if current.phase == Phase.RUNNING else current.phase

    def fail(self, names, status=1):
        self.report(names, state=State.FAILED, failed_rank=1, exit_status=status)


def test_a_range_waits_a_little_for_all_nodes_and_the_first_node_has_rank_0():
    cluster = Cluster("cab", (3, 4))
    assert (cluster.wait(25), cluster.wait(10)) == (Phase.GATHERING, "cab")


def test_a_relaunch_waits_for_the_nodes_that_may_have_the_only_copies_of_a_snapshot():
    cluster = Cluster("ab", (2, 3, 4), inherits_snapshots=True)
    assert cluster.wait(300) == Phase.GATHERING
    cluster.add("c")
    assert cluster.wait(1) == "abc"


def test_a_lost_node_is_named_and_costs_no_restart_while_enough_are_left():
    cluster = Cluster("abcd", (3, 4))
    cluster.lose("c")
    assert (cluster.wait(79), cluster.wait(2)) == ("abcd", "abd")
    assert "Lost c:" in cluster.round.news[-1][1]


def test_a_failure_uses_one_restart_of_the_whole_job_and_the_killed_rank_is_its_cause():
    cluster = Cluster("ab", (2,), max_restarts=1)
    cluster.fail("ab")
    assert cluster.wait(2) == "ab" and cluster.round.number == 2
    cluster.fail("a")
    cluster.fail("b", -signal.SIGKILL)
    assert cluster.wait(2) == Phase.ENDED and cluster.round.exit_status == 128 + signal.SIGKILL
    assert cluster.round.last_words.startswith("Rank 1 was ended by SIGKILL on b.")


@pytest.mark.parametrize("comes", [True, False])
def test_a_job_of_fixed_size_waits_for_a_replacement(comes):
    cluster = Cluster("ab", (2,), max_restarts=1)
    cluster.lose("b")
    cluster.fail("a")
    assert cluster.wait(500) == Phase.GATHERING
    if comes:
        cluster.add("c")
    assert cluster.wait(200) == ("ac" if comes else Phase.ENDED)


def test_a_node_that_dies_as_a_round_begins_does_not_hold_it_up():
    cluster = Cluster("abc", (2, 3), max_restarts=1)
    cluster.fail("a")
    cluster.report("c", state=State.IDLE)
    cluster.lose("c")
    assert cluster.wait(6) == "ab"


@pytest.mark.parametrize(
    ("sizes", "can_grow", "grows"), [((2, 3), True, True), ((2, 4), True, False), ((2, 3), False, False)]
)
def test_a_job_pauses_for_a_new_node_only_if_it_can_use_it_and_keep_its_steps(sizes, can_grow, grows):
    cluster = Cluster("ab", sizes, last_call_seconds=0, can_grow=can_grow)
    cluster.add("c")
    assert cluster.wait(2) == (Phase.PAUSING if grows else "ab")
    cluster.report("ab", state=State.DONE)
    assert cluster.wait(2) == ("abc" if grows else Phase.ENDED)


def test_ranks_that_a_pause_ends_cost_no_restart_and_a_node_that_is_lost_in_it_is_named():
    cluster = Cluster("ab", (2, 3), last_call_seconds=0)
    cluster.add("c")
    assert cluster.wait(1) == Phase.PAUSING
    cluster.fail("a", -signal.SIGUSR2)
    cluster.lose("b")
    assert cluster.wait(5) == "ac" and "Lost b:" in cluster.round.news[-1][1]


@pytest.mark.parametrize(("stopped", "outcome"), [("c", "ab"), ("a", Phase.ENDED), ("bc", Phase.ENDED)])
def test_a_stop_signal_ends_the_job_unless_it_can_do_without_those_nodes(stopped, outcome):
    cluster = Cluster("abc", (2, 3))
    cluster.report(stopped, told_to_stop=True)
    cluster.report("abc", state=State.DONE)
    assert cluster.wait(2) == outcome and cluster.round.exit_status == 0


def test_a_node_that_becomes_a_spare_first_hands_its_snapshots_over():
    cluster = Cluster("abcd", (2, 4), has_snapshots=True)
    cluster.lose("b")
    assert cluster.wait(82) == "acd" and cluster.round.hands_over and cluster.round.plan.nodes == 2
    cluster.report("acd", state=State.DONE)
    assert cluster.wait(2) == "ac" and not cluster.round.hands_over


def test_two_silent_nodes_get_the_whole_timeout_since_they_may_have_both_copies_of_a_snapshot():
    cluster = Cluster("abcd", (2, 4), has_snapshots=True)
    cluster.lose("cd")
    cluster.fail("a")
    assert (cluster.wait(70), cluster.wait(12)) == (Phase.GATHERING, "ab")


def test_a_job_that_fits_on_none_of_its_nodes_ends_with_the_reason():
    cluster = Cluster("abcd", (4,), min_nodes=3)
    cluster.lose("d")
    assert cluster.wait(82) == Phase.ENDED and cluster.round.exit_status == 1
    assert "nothing fits" in cluster.round.last_words
