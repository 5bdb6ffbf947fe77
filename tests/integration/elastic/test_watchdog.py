import contextlib
import os
import signal
import socket
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from stagewise import ConfigError, Watchdog
from tests.ranks import RankPool

TIMEOUT = timedelta(seconds=2)
HOST = socket.gethostname()


def stop_one_rank(log, culprit, how):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    with Watchdog(TIMEOUT) as watchdog, watchdog.step():
        if dist.get_rank() == culprit:
            how()
        dist.barrier()


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def wait_for_data():
    time.sleep(60)


@pytest.mark.parametrize(
    ("culprit", "how", "message"),
    [
        (0, freeze, f"no sign of life from rank 0 on {HOST}"),
        (1, freeze, f"no sign of life from rank 1 on {HOST}"),
        (1, wait_for_data, f"Rank 1 is in {__name__}.wait_for_data:"),
    ],
)
def test_a_rank_that_stops_is_named_and_its_peer_exits(tmp_path, culprit, how, message):
    with contextlib.closing(RankPool(2)) as pool:
        pool.run(dist.barrier)
        for pipe in pool._pipes:
            pipe.send((stop_one_rank, (tmp_path / "log", culprit, how)))
        peer = pool.processes[1 - culprit]
        peer.join(30)
        assert peer.exitcode == 1 and message in (tmp_path / "log").read_text()


def be_slow_outside_a_step_then_leave_early():
    with Watchdog(TIMEOUT):
        if dist.get_rank() == 1:
            time.sleep(1.2 * TIMEOUT.total_seconds())
        elif dist.get_rank() == 0:
            dist.recv_object_list([None], src=1)
        if dist.get_rank() == 1:
            dist.send_object_list(["saved"], dst=0)
    return "alive"


def test_neither_a_slow_rank_nor_one_that_has_left_is_taken_for_frozen(ranks):
    assert ranks(3).run(be_slow_outside_a_step_then_leave_early) == ["alive"] * 3


def test_a_watchdog_that_could_watch_nothing_is_refused(monkeypatch):
    with pytest.raises(ConfigError, match="Give a timedelta"):
        Watchdog(100)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="after the Pipeline"):
        Watchdog()
