import atexit
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.ranks import RankPool

# Before torch is imported. Inductor would spend longer on its trial builds for vector instructions, and on starting
# a pool of compilers, than on the tests' few kernels.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # More threads than cores run, so idle ones must not spin.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave millions of objects that never die. Every full garbage collection would walk them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or triton would report its frozen objects as leaks.
        gc.enable()


@pytest.fixture(scope="session")
def rank_pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="module")
def ranks(rank_pools):
    """`ranks(2).run(function, *args)` calls `function` on two live gloo ranks."""
    yield lambda world_size: rank_pools.setdefault(world_size, RankPool(world_size))
    for pool in rank_pools.values():
        if pool.threads() > 30:  # Each process group that a test left has a thread that polls, and slows later tests.
            pool.close()
