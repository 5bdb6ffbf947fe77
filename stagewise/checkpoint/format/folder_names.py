"""The names in a run's folder: ``step-N`` for a step, and other names for what must not pass for one."""

import itertools
import re

from stagewise.checkpoint.storage import Store

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")


def step_name(step: int) -> str:
    return f"step-{step}"


def step_number(name: str) -> int | None:
    found = _STEP.fullmatch(name)
    return int(found[1]) if found else None


def name_aside(store: Store, reason: str) -> str:
    """An unused name beside ``store``. Upstream takes any name with ``step-<digits>`` in it for a step, so not that."""
    stem = re.sub(r"step-(?=[0-9])", "step_", store.name)
    names = (f"{stem}.{reason}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not store.sibling(name).names())
