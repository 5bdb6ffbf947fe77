"""Snapshots on two nodes of two ranks. A node is a local folder; the job is two stages, each with two replicas."""

import itertools
import shutil
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from stagewise import Checkpointer, ConfigError, LostRankError, SaveSchedule, open_checkpoint
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.run.local_tier import tier
from stagewise.checkpoint.run.local_tier.folder import SnapshotFolder
from stagewise.checkpoint.run.local_tier.nodes import Nodes
from stagewise.checkpoint.run.locked_folder import LockedFolder
from stagewise.checkpoint.storage import LocalStore
from tests.cases import case
from tests.integration.faults.jobs import before, die
from tests.ranks import RankDied
from tests.unit.reliability.runs import Run, damage

STAGE_PER_NODE, REPLICA_PER_NODE = (0, 0, 1, 1), (0, 1, 0, 1)
"""Each rank's node. Ranks 0 and 1 hold the first stage."""


def train(folder, nodes, steps, background=True, die_after=None):
    """Returns what was resumed, the data files that were opened, and the final state."""
    rank = dist.get_rank()
    torch.manual_seed(rank // 2)
    model = nn.ModuleDict({f"stage{rank // 2}": nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 64))})
    optimizer, replicas = torch.optim.AdamW(model.parameters()), dist.new_subgroups(2)[0]
    torch.manual_seed(10 + rank)
    opened, real_open = set(), LocalStore.open
    options = {"local_folder": folder / f"node{nodes[rank]}", "background": background}
    with (
        SaveSchedule(every_steps=4, snapshot_every_steps=1) as schedule,
        Checkpointer(folder / "run", model=model, optimizer=optimizer, **options) as checkpointer,
    ):
        with mock.patch.object(LocalStore, "open", lambda s, n: (opened.add(s.path / n), real_open(s, n))[1]):
            report = checkpointer.resume()
        if report:
            torch.set_rng_state(report.per_rank["rng"])
        for step in range(report.step + 1 if report else 1, steps + 1):
            next(iter(model.values()))(torch.randn(4, 64)).square().mean().backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad, group=replicas)
            optimizer.step()
            optimizer.zero_grad()
            decision = schedule.decide(step)
            (checkpointer.save if decision.save else checkpointer.snapshot)(
                step, per_rank={"rng": torch.get_rng_state()}
            )
            if step == die_after:
                checkpointer.wait()
                dist.barrier()
                die()
    state = [tensor.tolist() for tensor in model.state_dict().values()]
    state += [slot.tolist() for parameter in model.parameters() for slot in optimizer.state[parameter].values()]
    folders = {path.relative_to(folder).parts[0] for path in opened if path.suffix == ".distcp"}
    return report and (report.step, report.tier), folders, state


@pytest.fixture(scope="module")
def uninterrupted(ranks, tmp_path_factory):
    return [state for _, _, state in ranks(4).run(train, tmp_path_factory.mktemp("whole"), STAGE_PER_NODE, 9)]


@pytest.mark.parametrize(
    "nodes",
    [case(STAGE_PER_NODE, in_ci=True, id="stage per node"), case(REPLICA_PER_NODE, in_ci=False, id="replica per node")],
)
def test_a_killed_job_resumes_its_last_snapshot_with_one_node_wiped(job, ranks, tmp_path, uninterrupted, nodes):
    killed = tmp_path / "job"
    assert all(isinstance(outcome, RankDied) for outcome in job(4).outcomes(train, killed, nodes, 9, True, 6))
    shutil.copytree(killed, tmp_path / "kept")
    for wiped in ([0], [1], [0, 1]):
        shutil.rmtree(killed)
        shutil.copytree(tmp_path / "kept", killed)
        for node in wiped:
            shutil.rmtree(killed / f"node{node}")
        resumed, read, states = zip(*ranks(4).run(train, killed, nodes, 9), strict=True)
        assert set(resumed) == {(4, "shared") if len(wiped) == 2 else (6, "local")}
        for rank, folders in enumerate(read):
            assert folders <= ({"run"} if len(wiped) == 2 else {f"node{nodes[rank]}"})
        assert any(read) and list(states) == uninterrupted


def test_ranks_that_land_on_other_nodes_get_their_shards_from_the_others(ranks, tmp_path, uninterrupted):
    ranks(4).run(train, tmp_path, (0, 1, 2, 3), 6, False)
    damage(next((tmp_path / "node2").glob("*/step-6.*")), "data", "flip")
    resumed, _, states = zip(*ranks(4).run(train, tmp_path, (3, 2, 1, 0), 9), strict=True)
    assert set(resumed) == {(6, "local")} and list(states) == uninterrupted


def take_snapshot(folder, layers, nodes, width=8):
    """Returns the bytes that this rank sent to its peer."""
    run, sent, exchange = Run(layers[dist.get_rank()], width), [], Collectives.exchange

    def counting(collectives, sends, receives):
        sent.extend(tensor.nbytes for tensor in sends.values())
        exchange(collectives, sends, receives)

    with (
        mock.patch.object(Collectives, "exchange", counting),
        run.checkpointer(folder / "run", local_folder=folder / f"node{nodes[dist.get_rank()]}") as checkpointer,
    ):
        run.save(checkpointer, 1)
        sent.clear()
        run.go_to(2)
        checkpointer.snapshot(2, extra={"state": 2})
    return sum(sent)


def resume(folder, layers, nodes, width=8):
    rank = dist.get_rank()
    return Run(layers[rank], width).resume(folder / "run", local_folder=folder / f"node{nodes[rank]}")


def test_another_layout_takes_the_snapshot_if_it_can_get_every_shard_and_else_the_shared_step(ranks, tmp_path):
    for nodes_left, step in (((0, 2), 2), ((0, 1), 1)):  # Each node has a copy of the files of the one before it.
        folder = tmp_path / str(step)
        ranks(4).run(take_snapshot, folder, [[0], [1], [2], [3]], (0, 1, 2, 3))
        assert ranks(2).run(resume, folder, [[0, 3], [1, 2]], nodes_left) == [(step, step)] * 2


def test_what_replicas_on_other_nodes_hold_is_not_sent(ranks, tmp_path):
    layers, width = [[0], [0], [1], [1]], 1024
    state_bytes = 2 * 3 * 4 * width**2
    assert sum(ranks(4).run(take_snapshot, tmp_path / "a", layers, STAGE_PER_NODE, width)) > state_bytes
    assert sum(ranks(4).run(take_snapshot, tmp_path / "b", layers, REPLICA_PER_NODE, width)) < state_bytes / 100
    shutil.rmtree(tmp_path / "b" / "node0")
    assert ranks(4).run(resume, tmp_path / "b", layers, REPLICA_PER_NODE, width) == [(2, 2)] * 4


def die_before_the_shared_save(folder, nodes):
    """Two stages with two replicas each, and a weight that both stages hold."""
    run = Run([dist.get_rank() // 2, 9])
    before(commit, "begin", die, lambda store: not isinstance(store, SnapshotFolder))
    with run.checkpointer(folder / "run", local_folder=folder / f"node{nodes[dist.get_rank()]}") as checkpointer:
        run.go_to(2)
        with mock.patch.object(LockedFolder, "before_write", lambda _: time.sleep(0.5)):  # The peers get their copies.
            checkpointer.save(2, extra={"state": 2}, per_rank={"rank": dist.get_rank()})


def resume_weights(folder, read_only):
    local = folder / f"node{dist.get_rank()}"
    model = Run([dist.get_rank(), 9]).model
    with Checkpointer(folder / "run", model=model, local_folder=local, read_only=read_only) as checkpointer:
        return checkpointer.resume().tier


@pytest.mark.parametrize("nodes", [STAGE_PER_NODE, REPLICA_PER_NODE], ids=["stage per node", "replica per node"])
def test_other_ranks_with_no_optimizer_complete_a_save_from_the_one_node_that_is_left(job, ranks, tmp_path, nodes):
    job(4).outcomes(die_before_the_shared_save, tmp_path, nodes)
    shutil.rmtree(tmp_path / "node0")
    assert ranks(2).run(resume_weights, tmp_path, True) == ["local"] * 2 and not (tmp_path / "run/step-2").exists()
    assert ranks(2).run(resume_weights, tmp_path, False) == ["local"] * 2
    assert Run([0, 1, 9]).resume(tmp_path / "run") == (2, 2)
    with open_checkpoint(tmp_path / "run") as checkpoint:
        assert [checkpoint[f"per_rank.{rank}.rank"] for rank in range(4)] == [0, 1, 2, 3]


def test_a_launch_that_lacks_some_disks_and_commits_nothing_leaves_the_others_as_they_are(ranks, tmp_path):
    job = tmp_path, [[0], [1], [2], [3]], (0, 1, 2, 3)
    ranks(4).run(take_snapshot, *job)
    (tmp_path / "broken").write_text("not a folder")
    assert ranks(4).run(fail_to_take_a_snapshot, tmp_path) == [1] * 4
    assert ranks(4).run(resume, *job) == [(2, 2)] * 4


def fail_to_take_a_snapshot(folder):
    rank = dist.get_rank()
    local = folder / ("broken" if rank in (1, 2) else f"node{rank}")
    with Run([rank]).checkpointer(folder / "run", local_folder=local) as checkpointer:
        step = checkpointer.resume().step
        checkpointer.snapshot(step + 1)
    return step


def snapshot_with_a_frozen_base(folder, nodes, steps):
    """Returns what was resumed, and the bytes that this rank sent for its last snapshot."""
    rank, sent, exchange = dist.get_rank(), [], Collectives.exchange
    run, base = Run([rank // 2]).go_to(0), Run([f"base{rank // 2}"], 512).go_to(0)
    expected = [weight.clone() for weight in base.model.parameters()]
    base.go_to(0 if steps[:1] == [1] else -1)
    parts = [run.model, base.model.requires_grad_(False)]
    with (
        mock.patch.object(
            Collectives, "exchange", lambda c, s, r: (sent.extend(map(len, s.values())), exchange(c, s, r))
        ),
        Checkpointer(folder / "run", model=parts, local_folder=folder / f"node{nodes[rank]}") as checkpointer,
    ):
        report = checkpointer.resume()
        assert all(map(torch.equal, base.model.parameters(), expected))
        for step in steps:
            checkpointer.wait()
            sent.clear()
            checkpointer.snapshot(step)
    return report and report.step, sum(sent)


@pytest.mark.parametrize("nodes", [STAGE_PER_NODE, REPLICA_PER_NODE], ids=["stage per node", "replica per node"])
def test_a_frozen_base_is_on_two_nodes_once_each_and_is_not_sent_again(ranks, tmp_path, nodes):
    base_bytes = 2 * 4 * 512**2
    for resumed, steps in ((None, [1, 2, 3]), (3, [4])):
        found, sent = zip(*ranks(4).run(snapshot_with_a_frozen_base, tmp_path, nodes, steps), strict=True)
        stored = {file.stat().st_ino: file.stat().st_size for file in tmp_path.glob("node*/*/*/*.distcp")}
        assert set(found) == {resumed} and sum(sent) < base_bytes / 20
        assert 2 * base_bytes < sum(stored.values()) < 2.05 * base_bytes
    shutil.rmtree(tmp_path / "node0")
    assert {found for found, _ in ranks(4).run(snapshot_with_a_frozen_base, tmp_path, nodes, [])} == {4}


def test_a_resume_gives_a_replaced_node_its_copies_back(ranks, tmp_path):
    job = tmp_path, [[0], [1]], (0, 1)
    ranks(2).run(take_snapshot, *job)
    for replaced in ("node0", "node1", "node0"):
        shutil.rmtree(tmp_path / replaced)
        assert ranks(2).run(resume, *job) == [(2, 2)] * 2


def test_one_nodes_missing_disk_does_not_stop_the_run(ranks, tmp_path, uninterrupted):
    (tmp_path / "node1").write_text("not a folder")
    ranks(4).run(train, tmp_path, STAGE_PER_NODE, 6)
    resumed, _, states = zip(*ranks(4).run(train, tmp_path, STAGE_PER_NODE, 9), strict=True)
    assert set(resumed) == {(4, "shared")} and list(states) == uninterrupted


def die_in(folder, function):
    if dist.get_rank() == 1:
        before(tier, function, die)
    return train(folder, STAGE_PER_NODE, 9)


@pytest.mark.parametrize("function", ["copy_to_peers", "PeerStore"])
def test_a_rank_that_dies_while_snapshots_travel_leaves_none_waiting(job, ranks, tmp_path, uninterrupted, function):
    ranks(4).run(train, tmp_path, STAGE_PER_NODE, 5)
    outcomes = job(4).outcomes(die_in, tmp_path, function, timeout=60)
    assert all(isinstance(outcome, RankDied | LostRankError | RuntimeError) for outcome in outcomes)
    resumed, _, states = zip(*ranks(4).run(train, tmp_path, STAGE_PER_NODE, 9), strict=True)
    assert set(resumed) <= {(5, "local"), (6, "local")} and list(states) == uninterrupted


def give_one_rank_a_folder(folder):
    Run().checkpointer(folder / "run", local_folder=folder if dist.get_rank() else None)


def test_a_local_folder_on_some_ranks_only_is_refused_on_all(ranks, tmp_path):
    for outcome in ranks(2).outcomes(give_one_rank_a_folder, tmp_path, timeout=30):
        assert isinstance(outcome, ConfigError) and "every rank" in str(outcome)


def test_a_peer_is_on_another_host_whenever_there_is_one():
    for hosts, per_host, per_folder in itertools.product((2, 3), (1, 2, 4), (1, 2)):
        ranks = range(hosts * per_host * per_folder)
        host_of = [f"host{rank // (per_host * per_folder)}" for rank in ranks]
        nodes = Nodes([rank - rank % per_folder for rank in ranks], host_of)
        assert all(host_of[nodes.peer(rank)] != host_of[rank] for rank in ranks)
        assert set(Counter(map(nodes.peer, ranks)).values()) == {1}
