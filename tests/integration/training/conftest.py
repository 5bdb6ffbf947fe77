import os
import shutil
from types import SimpleNamespace

import pytest
from filelock import FileLock

from tests.integration.training import jobs
from tests.s3 import s3, s3_server  # noqa: F401

EIGHT_STEPS = "--training.steps 8 --checkpoint.interval 4"


@pytest.fixture(scope="session")
def eight_steps(tmp_path_factory):
    """The default job, for 8 uninterrupted steps. Tests only read it.

    It starts cold, so the many tests that compare with it also hold the fork server to a real launch.
    """
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own  # One run serves all workers.
    folder, log = shared / "a run é", shared / "a run é.log"
    with FileLock(shared / "a run é.lock"):
        if not log.exists():
            shutil.rmtree(folder, ignore_errors=True)
            log.write_text(jobs.train(folder, EIGHT_STEPS, cold=True))
    return SimpleNamespace(folder=folder, output=log.read_text())


@pytest.fixture
def finished_run(eight_steps, tmp_path):
    """A copy of that run, with steps 4 and 8."""
    shutil.copytree(eight_steps.folder / "outputs", tmp_path / "outputs")
    return tmp_path
