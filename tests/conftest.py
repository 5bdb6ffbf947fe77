import pytest
from hypothesis import HealthCheck, settings

from tests.ranks import RankPool

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function, *args)` calls `function` on two live gloo ranks."""
    pools = {}
    yield lambda world_size: pools.setdefault(world_size, RankPool(world_size))
    for pool in pools.values():
        pool.close()
