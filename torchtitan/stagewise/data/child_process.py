"""Runs work in a forked child, so that the caller is still safe to fork afterwards.

Arrow, the tokenizers and the hub's client start threads and open connections that they never give up. A rank forked
from a process that has them inherits their locks without the threads that would release them.

A process that has process groups or a CUDA context is in just that state, so it does the work itself.
"""

import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from stagewise.errors import ConfigError, StagewiseError

_REFUSED = 2
_RESULTS = "_STAGEWISE_LAUNCH_RESULTS"


def run_in_child(work: Callable[[], object], purpose: str) -> Any:
    """Call ``work`` for its effect on the disk, or for a result of JSON data. Its ``ConfigError`` is raised here."""
    if dist.is_initialized() or torch.cuda.is_initialized():
        return work()
    _flush()
    reading_end, writing_end = os.pipe()
    lifeline, parents_end = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(parents_end)
        threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()
        _work_and_exit(work, writing_end)
    os.close(writing_end)
    os.close(lifeline)
    try:
        with open(reading_end, "rb") as pipe:
            message = pipe.read().decode(errors="replace")
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.close(parents_end)
    if status == _REFUSED:
        raise ConfigError(message)
    if status < 0:
        raise StagewiseError(f"The process that had to {purpose} was killed by {signal.Signals(-status).name}.")
    if status:
        raise StagewiseError(f"Could not {purpose}:\n{message}")
    return json.loads(message)


def once_per_launch(key: str, work: Callable[[], object], purpose: str) -> Any:
    """As ``run_in_child``. Ranks inherit the result, forked or not, and so do not ask a remote source again."""
    results = json.loads(os.environ.get(_RESULTS) or "{}")
    if key not in results:
        results[key] = run_in_child(work, purpose)
        os.environ[_RESULTS] = json.dumps(results)
    return results[key]


def _exit_with_parent(lifeline: int) -> NoReturn:
    """A job that is killed must not leave a process that tokenizes for hours."""
    os.read(lifeline, 1)
    os._exit(1)


def _work_and_exit(work: Callable[[], object], pipe: int) -> NoReturn:
    status, message = 1, ""
    try:
        message = json.dumps(work(), default=str)
        status = 0
    except ConfigError as error:
        status, message = _REFUSED, str(error)
    except BaseException:
        message = traceback.format_exc()
    finally:
        try:
            with open(pipe, "wb") as stream:
                stream.write(message.encode(errors="backslashreplace"))
            _flush()
        finally:
            os._exit(status)  # The exit handlers are the parent's.


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
