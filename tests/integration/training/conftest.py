import os
import shutil
from types import SimpleNamespace

import pytest
from filelock import FileLock

from tests.integration.training import jobs
from tests.s3 import s3, s3_server  # noqa: F401

EIGHT_STEPS = "--training.steps 8 --checkpoint.interval 4"


def _shared_run(tmp_path_factory, name, flags, cold=False):
    """One run serves all workers. Tests only read it."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder, log = shared / name, shared / f"{name}.log"
    with FileLock(shared / f"{name}.lock"):
        if not log.exists():
            shutil.rmtree(folder, ignore_errors=True)
            log.write_text(jobs.train(folder, flags, cold=cold))
    return SimpleNamespace(folder=folder, output=log.read_text())


@pytest.fixture(scope="session")
def eight_steps(tmp_path_factory):
    """The default job, for 8 uninterrupted steps.

    It starts cold, so the tests that compare with it also hold the fork server to a real launch.
    """
    return _shared_run(tmp_path_factory, "a run é", EIGHT_STEPS, cold=True)


@pytest.fixture
def finished_run(eight_steps, tmp_path):
    """A copy of that run, with steps 4 and 8."""
    shutil.copytree(eight_steps.folder / "outputs", tmp_path / "outputs")
    return tmp_path


@pytest.fixture(scope="session")
def narrow_steps(tmp_path_factory):
    """The same 8 steps with `jobs.NARROW`."""
    return _shared_run(tmp_path_factory, "a narrow run é", f"{jobs.NARROW} {EIGHT_STEPS}")


@pytest.fixture
def narrow_run(narrow_steps, tmp_path):
    """A copy of the narrow run, with steps 4 and 8."""
    shutil.copytree(narrow_steps.folder / "outputs", tmp_path / "outputs")
    return tmp_path
