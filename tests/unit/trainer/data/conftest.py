import datasets
import huggingface_hub.constants
import pytest
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS

from tests.unit.trainer.data.jobs import job
from torchtitan.stagewise.data import build_tokenizer


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def isolated(cache_home, tmp_path, monkeypatch):
    """No test sees the user's caches, the working directory or the network."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache_home / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache_home / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("_STAGEWISE_LAUNCH_RESULTS", "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tokenizer(isolated):
    return build_tokenizer(job())


@pytest.fixture
def register(monkeypatch):
    """Adds a loader to upstream's table, as a user's module would."""

    def add(name, loader, processor=lambda row: row["text"], path="somewhere"):
        monkeypatch.setitem(DATASETS, name, DatasetConfig(path, loader, processor))

    return add


@pytest.fixture
def point_hub_at(monkeypatch):
    def point(port):
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")

    return point
