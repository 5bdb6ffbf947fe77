"""Imported by a job under test. Its ranks hang at their first start, and not after a restart."""

import os
import time

from torchtitan.train import Trainer

_init_distributed = Trainer.init_distributed


def _slowly(trainer):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        print("starting up", flush=True)
        time.sleep(120)
    return _init_distributed(trainer)


Trainer.init_distributed = _slowly
