"""What upstream's training loop does that a job cannot turn off."""

import contextlib
import time
from types import SimpleNamespace
from unittest import mock

import torchtitan.train as upstream_train


def without_final_sleep() -> contextlib.AbstractContextManager[object]:
    """``Trainer.train`` ends with a sleep of two seconds in place of a barrier."""
    no_sleep = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)
    return mock.patch.object(upstream_train, "time", no_sleep)
