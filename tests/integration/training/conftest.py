import shutil
from types import SimpleNamespace

import pytest

from tests.integration.training import jobs
from tests.s3 import s3, s3_server  # noqa: F401

EIGHT_STEPS = "--training.steps 8 --checkpoint.interval 4"


@pytest.fixture(scope="session")
def eight_steps(tmp_path_factory):
    """The default job, for 8 uninterrupted steps. Tests only read it.

    It starts cold, so the many tests that compare with it also hold the fork server to a real launch.
    """
    folder = tmp_path_factory.mktemp("a run é")
    return SimpleNamespace(folder=folder, output=jobs.train(folder, EIGHT_STEPS, cold=True))


@pytest.fixture
def finished_run(eight_steps, tmp_path):
    """A copy of that run, with steps 4 and 8."""
    shutil.copytree(eight_steps.folder / "outputs", tmp_path / "outputs")
    return tmp_path
