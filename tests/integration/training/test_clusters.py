"""Nodes that are late, absent or restarted. Each node is a launcher of its own, on this machine's loopback."""

import signal
import socket

import pytest

from tests.integration.training import jobs

SMALL = "--training.steps 3 --training.seq_len 16 --checkpoint.interval 1"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def start_node(folder, port, flags, first):
    return jobs.start(
        folder,
        f"{SMALL} {flags}",
        PET_NNODES=2,
        PET_RDZV_BACKEND="c10d",
        PET_RDZV_ID="job",
        PET_RDZV_ENDPOINT=f"127.0.0.1:{port}",
        PET_RDZV_CONF=f"is_host={first}",
        PET_LOCAL_ADDR="127.0.0.1",
        PET_MAX_RESTARTS=1,
        OMP_NUM_THREADS=1,
    )


def test_a_job_waits_for_its_first_node_and_restarts_after_a_failed_collective(tmp_path, port):
    watchdog = "--experimental.custom_import tests.integration.training.nccl_watchdog --model.flavor narrow"
    early = start_node(tmp_path, port, watchdog, first=False)
    jobs.read_until(early, f"Waiting up to 1800 s for the first node at 127.0.0.1:{port}")
    late = start_node(tmp_path, port, watchdog, first=True)
    output = jobs.finish(early) + jobs.finish(late)
    assert output.count("Resumed step 1 ") == output.count("Training completed at step 3") == 2


@pytest.mark.parametrize(
    ("first", "message"), [(False, "the first node did not answer at 127.0.0.1:"), (True, "not all 2 nodes joined")]
)
def test_a_node_that_stays_alone_gives_up_with_one_message(tmp_path, port, first, message):
    output = jobs.finish(start_node(tmp_path, port, "--comm.join_timeout_seconds 1", first), status=1, timeout=50)
    assert message in output and "raise comm.join_timeout_seconds" in output and "Traceback" not in output


def test_a_waiting_node_can_be_cancelled(tmp_path, port):
    node = start_node(tmp_path, port, "", first=False)
    jobs.read_until(node, "Waiting up to")
    node.terminate()
    assert "Traceback" not in jobs.finish(node, status=128 + signal.SIGTERM, timeout=50)


def test_a_stop_signal_is_not_lost_in_code_that_catches_every_exception(tmp_path, port):
    stop = "--experimental.custom_import tests.integration.training.stopped_while_logging"
    node = start_node(tmp_path, port, f"{stop} --comm.join_timeout_seconds 20", first=False)
    assert "Traceback" not in jobs.finish(node, status=128 + signal.SIGTERM)
