"""The installed command, run as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

from tests import fork_server

COMMAND = Path(sys.executable).with_name("stagewise")
ONE_AFTER_ANOTHER = """
import gc, json, runpy, sys
gc.disable()
for command in json.loads(sys.argv[1]):
    sys.argv[1:] = command
    try:
        runpy.run_module("stagewise", run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0, command
"""


def stagewise(*arguments, status=0):
    done = fork_server.run(COMMAND, *arguments)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr


def packages_imported(*commands):
    """The top-level packages that `python -m stagewise` imports on its way to success in each of the commands."""
    as_json = json.dumps([list(map(str, command)) for command in commands])
    program = [sys.executable, "-X", "importtime", "-c", ONE_AFTER_ANOTHER, as_json]
    done = subprocess.run(program, capture_output=True, text=True, timeout=300, check=True)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
