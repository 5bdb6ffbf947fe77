import pytest

from tests.ranks import RankPool
from tests.s3 import s3, s3_server  # noqa: F401


@pytest.fixture
def job():
    """`job(3)` gives ranks of their own, for a test that kills, patches or limits them."""
    pools = []
    yield lambda world_size: pools.append(RankPool(world_size)) or pools[-1]
    for pool in pools:
        pool.close()
