"""Nodes that come and go, as launchers on this machine's loopback. `scripts/nightly/lost_nodes` has separate hosts."""

import os
import re
import signal
import socket

import psutil
import pytest

from tests.integration.training import jobs
from tests.integration.training.scenarios import TENSOR_TOLERANCE

SMALL = f"{jobs.NARROW} --training.seq_len 16 --checkpoint.interval 0 --metrics.no-enable_tensorboard"
ENDLESS = f"{SMALL} --training.steps 100000"


def ranks_of(node):
    return psutil.Process(node.pid).children()


def test_a_job_takes_a_new_node_in_and_goes_on_without_it_when_it_is_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        endpoint = f"127.0.0.1:{unused.getsockname()[1]}"
    variables = {"PET_NNODES": "1:2", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": endpoint, "OMP_NUM_THREADS": 1}

    def start_node(number):
        flags = f"{ENDLESS} --checkpoint.local_folder node-{number} --checkpoint.local_interval 1000"
        return jobs.start(tmp_path, flags, PET_RDZV_CONF=f"last_call_timeout=0,is_host={number == 0}", **variables)

    first = start_node(0)
    assert "Running on 1 of 2 nodes as PP=1, in place of PP=2" in jobs.read_until(first, "loss:")
    second = start_node(1)
    paused = int(re.search(r"Paused after step (\d+)", jobs.read_until(first, "Running on 2 nodes as configured"))[1])
    assert f"Step {paused} comes from the nodes' snapshots" in jobs.read_until(first, "loss:")
    os.killpg(second.pid, signal.SIGKILL)
    second.communicate()
    assert "The job goes on with the other nodes" in jobs.read_until(first, f"Step {paused} comes from the nodes'")
    jobs.read_until(first, "loss:")
    first.terminate()
    last = int(re.search(r"Stopped after step (\d+)", jobs.finish(first))[1])
    jobs.train(tmp_path / "unbroken", f"{SMALL} --training.steps {last}")
    states = [jobs.read_checkpoint(jobs.step_folder(run, last)) for run in (tmp_path, tmp_path / "unbroken")]
    assert jobs.largest_difference(*states) < TENSOR_TOLERANCE


@pytest.mark.nightly
def test_ranks_that_are_started_as_for_gpus_restart_after_one_freezes(tmp_path):
    """With GPUs, ranks are new processes and not forks of the launcher."""
    (tmp_path / "as_for_gpus.py").write_text(
        "from torchtitan.stagewise.launch import agent\nagent.gpu_count = lambda: 2\n"
    )
    flags = "--training.seq_len 16 --training.steps 100000 --checkpoint.interval 1 --comm.train_timeout_seconds 5"
    job = jobs.start(
        tmp_path,
        f"{flags} --experimental.custom_import as_for_gpus",
        PET_MAX_RESTARTS=1,
        PYTHONPATH=tmp_path,
        cold=True,
    )
    jobs.read_until(job, "Saved ")
    [frozen] = [rank for rank in ranks_of(job) if rank.environ().get("RANK") == "1"]
    frozen.suspend()
    assert "no sign of life from rank 1" in jobs.read_until(job, "Restart 1 of 1")
    assert "Resumed step" in jobs.read_until(job, "loss:") and not frozen.is_running()
    job.terminate()
    assert "Stopped after step" in jobs.finish(job)
