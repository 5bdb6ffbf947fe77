"""The harness: a process from the fork server must be what a fresh interpreter would be, only sooner."""

import signal
import subprocess

import psutil
import pytest

from tests import fork_server

IS_FORKED = "import sys; print('torchtitan.train' in sys.modules, 'stagewise' in sys.modules)"


def test_a_process_is_forked_unless_it_has_a_setting_that_is_read_at_import(tmp_path):
    assert fork_server.run("-c", IS_FORKED).stdout == "True False\n"
    assert fork_server.run("-c", IS_FORKED, env={"HF_HOME": str(tmp_path)}).stdout == "False False\n"


@pytest.mark.parametrize(
    "program",
    [
        "import os, sys; print(sys.argv, os.getcwd(), os.environ['WORD'], input())",
        "import sys; sys.exit(3)",
        "import sys; sys.exit('a message')",
        "1 / 0",
        "import os; os.kill(os.getpid(), 15)",
        "import atexit, threading; atexit.register(print, 'last'); threading.Timer(0.1, print, ['first']).start()",
    ],
)
def test_output_and_status_are_those_of_a_fresh_interpreter(tmp_path, program):
    def outcome(**variables):
        done = fork_server.run("-c", program, "a b", cwd=tmp_path, input="typed", env={"WORD": "é", **variables})
        return done.returncode, done.stdout, done.stderr.splitlines()[-1:]

    assert outcome() == outcome(HF_HOME=str(tmp_path))


def test_processes_do_not_share_their_random_state():
    program = "import numpy, random, torch; print(torch.rand(()).item(), numpy.random.rand(), random.random())"
    first, second = (fork_server.run("-c", program, check=True).stdout.split() for _ in range(2))
    assert not set(first) & set(second)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_stand_in_ends_the_forked_process(number):
    command = [fork_server.python(), "-u", "-c", "import os, time; print(os.getpid()); time.sleep(60)"]
    with subprocess.Popen(command, env=fork_server.environment(), stdout=subprocess.PIPE) as client:
        forked = psutil.Process(int(client.stdout.readline()))
        assert forked.pid != client.pid
        client.send_signal(number)
        assert client.wait(30) == -number
        forked.wait(30)
