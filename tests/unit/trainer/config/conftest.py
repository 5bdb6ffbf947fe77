import logging
import shlex

import pytest

from stagewise import ConfigError
from torchtitan.stagewise.config import load_config


@pytest.fixture(autouse=True)
def outside_a_rank(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """`load(flags, toml=...)` reads job.toml, given as text or bytes; without `toml`, the default job."""
    monkeypatch.chdir(tmp_path)

    def load(flags="", toml=None):
        if toml is None:
            return load_config(shlex.split(flags))
        (tmp_path / "job.toml").write_bytes(toml.encode() if isinstance(toml, str) else toml)
        return load_config(["--job.config_file", "job.toml", *shlex.split(flags)])

    return load


@pytest.fixture
def refusal(load):
    """The message with which `load` refuses a job."""

    def refusal(flags="", toml=None):
        with pytest.raises(ConfigError) as caught:
            load(flags, toml)
        return str(caught.value)

    return refusal


@pytest.fixture
def logged(caplog, monkeypatch):
    """`logged(level)` is what the config's logger has said at that level."""
    logger = logging.getLogger("stagewise.config")
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, logger.name)
    return lambda level: [record.getMessage() for record in caplog.records if record.levelname == level]
