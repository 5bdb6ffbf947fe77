import pytest

from stagewise.checkpoint.storage import store
from tests.unit.reliability.runs import Job


@pytest.fixture(autouse=True)
def retries_without_pauses(monkeypatch):
    monkeypatch.setattr(store, "RETRY_DELAYS", (0, 0, 0))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
