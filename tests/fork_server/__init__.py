"""Starts Python processes from a server that has imported torch and torchtitan already, which saves seconds each time.

    fork_server.run("-m", "stagewise", "verify", path, check=True)

What starts is a real process with the caller's arguments, folder, environment and streams. It imports Stagewise itself.
A test of what a fresh interpreter imports, or of the order in which it does, uses `sys.executable`.
"""

import atexit
import functools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
_ENVIRONMENT_AT_START = dict(os.environ)  # The server outlives the test that happens to start it.


def python():
    """An executable that stands in for `sys.executable`."""
    return str(_server_folder() / "bin" / "python")


def environment():
    """The current environment, in which `python`, `stagewise`, `torchrun` and torchrun's ranks come from the server."""
    path = os.pathsep.join([str(_server_folder() / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    return os.environ | {"PATH": path, "PYTHON": python(), "PYTHON_EXEC": python(), "CUDA_VISIBLE_DEVICES": ""}


def run(*arguments, env=None, timeout=300, **options):
    """`subprocess.run([sys.executable, *arguments])`, with its output captured as text. `env` adds variables."""
    command, env = [python(), *map(str, arguments)], environment() | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)


class Process:
    """`subprocess.Popen` for a command that execs `python()`. `pid` and signals are the forked process's own.

    That process leads a session of its own.
    """

    def __init__(self, command, env, **options):
        self._pids_folder = tempfile.mkdtemp(dir=_server_folder())
        env = env | {"FORK_SERVER_PIDS": self._pids_folder}
        self._client = subprocess.Popen(command, env=env, start_new_session=True, **options)

    def __getattr__(self, name):
        return getattr(self._client, name)

    @functools.cached_property
    def pid(self):
        record = Path(self._pids_folder, str(self._client.pid))
        while not record.is_symlink():
            if self._client.poll() is not None:
                return self._client.pid
            time.sleep(0.01)
        return int(os.readlink(record))

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server_folder():
    folder = Path(tempfile.mkdtemp(prefix="fork-server-"))
    client = shlex.join([sys.executable, "-IS", str(HERE / "client.py"), str(folder)])
    commands = {
        "python": "",
        "python3": "",
        "stagewise": shlex.quote(str(Path(sys.executable).with_name("stagewise"))),
        "torchrun": shlex.quote(str(Path(sys.executable).with_name("torchrun"))),
    }
    (folder / "bin").mkdir()
    for name, script in commands.items():
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {client} {script} "$@"\n')
        (folder / "bin" / name).chmod(0o755)

    server = subprocess.Popen(
        [sys.executable, "-uP", HERE / "server.py", folder],
        env=_ENVIRONMENT_AT_START | {"CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(server.wait)
    atexit.register(server.terminate)
    output = b""
    for line in server.stdout:
        if line == b"ready\n":
            return folder
        output += line
    raise RuntimeError(f"the fork server did not start:\n{output.decode()}")
