import errno
import fcntl
import gc
import json
import os
import shutil

import pytest

from stagewise import FolderInUseError
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.run import lock as claim
from stagewise.checkpoint.storage import open_store
from tests.unit.reliability.runs import Run, tree


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.02)


@pytest.fixture(params=["lock", "lease"])
def folder(request, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if request.param == "lease":
        monkeypatch.setattr(fcntl, "flock", no_locks)
    return tmp_path / "run"


def test_a_second_job_is_refused_and_leaves_a_running_save_alone(folder):
    with Run().checkpointer(folder):
        commit.begin(open_store(folder / "step-1"))
        before = tree(folder / "step-1")
        with pytest.raises(FolderInUseError, match=f"process {os.getpid()} .* folder of its own"):
            Run().checkpointer(folder)
        assert tree(folder / "step-1") == before
    Run().save_steps(folder, 1)


def test_a_reader_needs_no_claim(folder):
    run = Run()
    with run.checkpointer(folder) as checkpointer:
        run.save(checkpointer, 1)
        assert Run().resume(folder, read_only=True) == (1, 1)


def test_a_checkpointer_that_was_dropped_unclosed_frees_the_folder(folder, monkeypatch):
    monkeypatch.setattr(claim, "LEASE_SECONDS", 0.1)
    Run().checkpointer(folder)
    gc.collect()
    Run().save_steps(folder, 1)


def test_a_job_whose_folder_was_deleted_and_taken_saves_no_more(tmp_path):
    run = Run()
    with run.checkpointer(tmp_path / "run") as first:
        shutil.rmtree(tmp_path / "run")
        with Run().checkpointer(tmp_path / "run"), pytest.raises(FolderInUseError):
            run.save(first, 1)


def test_a_job_whose_claim_file_was_deleted_claims_the_folder_again(tmp_path):
    run = Run()
    with run.checkpointer(tmp_path) as checkpointer:
        (tmp_path / claim.CLAIM_FILE).unlink()
        run.save(checkpointer, 1)
        with pytest.raises(FolderInUseError):
            Run().checkpointer(tmp_path)


@pytest.mark.parametrize("content", [json.dumps({"host": "elsewhere", "pid": 1, "token": "theirs"}), "", "[1"])
def test_the_claim_of_a_job_that_died_on_another_host_runs_out(folder, monkeypatch, content):
    monkeypatch.setattr(claim, "LEASE_SECONDS", 0.05)
    folder.mkdir()
    (folder / claim.CLAIM_FILE).write_text(content)
    Run().save_steps(folder, 1)


def test_a_stalled_job_that_lost_its_lease_saves_no_more_even_after_the_other_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 1000)
    run = Run()
    with run.checkpointer(f"local://{tmp_path}") as stalled:
        monkeypatch.setattr(claim, "LEASE_SECONDS", 0)
        with Run().checkpointer(f"local://{tmp_path}"), pytest.raises(FolderInUseError):
            run.save(stalled, 1)
        with pytest.raises(FolderInUseError):
            run.save(stalled, 1)
