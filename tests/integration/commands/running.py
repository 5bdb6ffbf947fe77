"""The installed command, run as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

from tests import fork_server

COMMAND = Path(sys.executable).with_name("stagewise")


def stagewise(*arguments, status=0):
    done = fork_server.run(COMMAND, *arguments)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr


def packages_imported(*arguments):
    """The top-level packages that `python -m stagewise` imports on its way to success."""
    command = [sys.executable, "-X", "importtime", "-m", "stagewise", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
