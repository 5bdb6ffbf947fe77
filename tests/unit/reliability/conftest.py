import pytest

from stagewise.checkpoint.storage import store


@pytest.fixture(autouse=True)
def retries_without_pauses(monkeypatch):
    monkeypatch.setattr(store, "RETRY_DELAYS", (0, 0, 0))
