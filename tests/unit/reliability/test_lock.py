import contextlib
import errno
import fcntl
import gc
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from stagewise import FolderInUseError, StorageError
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.run import lock
from stagewise.checkpoint.storage import open_store
from tests.unit.reliability.runs import Run, tree


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)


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


def test_a_reader_needs_no_lock(folder):
    run = Run()
    with run.checkpointer(folder) as checkpointer:
        run.save(checkpointer, 1)
        assert Run().resume(folder, read_only=True) == (1, 1)


def test_a_checkpointer_that_was_dropped_unclosed_frees_the_folder(folder, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.1)
    Run().checkpointer(folder)
    gc.collect()
    Run().save_steps(folder, 1)


def test_a_job_whose_folder_was_deleted_and_taken_saves_no_more(tmp_path):
    run = Run()
    with run.checkpointer(tmp_path / "run") as first:
        shutil.rmtree(tmp_path / "run")
        with Run().checkpointer(tmp_path / "run"), pytest.raises(FolderInUseError):
            run.save(first, 1)


def test_a_job_whose_lock_file_was_deleted_locks_the_folder_again(tmp_path):
    run = Run()
    with run.checkpointer(tmp_path) as checkpointer:
        (tmp_path / lock.LOCK_FILE).unlink()
        run.save(checkpointer, 1)
        with pytest.raises(FolderInUseError):
            Run().checkpointer(tmp_path)


@pytest.mark.parametrize("content", [json.dumps({"host": "elsewhere", "pid": 1, "token": "theirs"}), "", "[1"])
def test_the_lock_of_a_job_that_died_on_another_host_runs_out(folder, monkeypatch, content):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.05)
    folder.mkdir()
    (folder / lock.LOCK_FILE).write_text(content)
    Run().save_steps(folder, 1)


def test_a_stalled_job_that_lost_its_lease_saves_no_more_even_after_the_other_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 1000)
    run = Run()
    with run.checkpointer(f"local://{tmp_path}") as stalled:
        monkeypatch.setattr(lock, "LEASE_SECONDS", 0)
        with Run().checkpointer(f"local://{tmp_path}"), pytest.raises(FolderInUseError):
            run.save(stalled, 1)
        with pytest.raises(FolderInUseError):
            run.save(stalled, 1)


def copy_with_hard_links(source, target):
    shutil.copytree(source, target, copy_function=os.link)


def test_a_hard_linked_copy_of_a_running_job_is_a_run_of_its_own(tmp_path):
    run = Run()
    with run.checkpointer(tmp_path / "run") as original:
        run.save(original, 1)
        copy_with_hard_links(tmp_path / "run", tmp_path / "copy")
        with pytest.raises(FolderInUseError):
            Run().checkpointer(tmp_path / "run")
        with run.checkpointer(tmp_path / "copy") as copy:
            copy.resume()
            run.save(copy, 2, state=7)
            run.save(original, 2)
            for folder in ("run", "copy"):
                with pytest.raises(FolderInUseError):
                    Run().checkpointer(tmp_path / folder)
    assert (Run().resume(tmp_path / "run"), Run().resume(tmp_path / "copy")) == ((2, 2), (2, 7))


@pytest.mark.parametrize("order", [("run", "copy"), ("copy", "run")])
def test_a_finished_run_and_its_hard_linked_copy_start_in_any_order(tmp_path, order):
    Run().save_steps(tmp_path / "run", 1)
    copy_with_hard_links(tmp_path / "run", tmp_path / "copy")
    with Run().checkpointer(tmp_path / order[0]) as first, Run().checkpointer(tmp_path / order[1]) as second:
        assert first.resume().step == second.resume().step == 1


@pytest.fixture
def shared_folder():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)
        os.chmod(folder, 0o777)


@contextlib.contextmanager
def as_second_user(folder):
    """One who can read the first user's lock file and not write it. Root can write anything, so it steps down."""
    (folder / ".stagewise-claim").chmod(0o444)
    is_root = os.geteuid() == 0
    if is_root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)


def test_a_second_user_is_kept_out_while_the_job_runs_and_takes_over_after_it(shared_folder):
    run = Run()
    with run.checkpointer(shared_folder) as first:
        run.save(first, 1)
        with as_second_user(shared_folder), pytest.raises(FolderInUseError, match="another running job"):
            run.checkpointer(shared_folder)
    with as_second_user(shared_folder):
        run.save_steps(shared_folder, 2)
    assert Run().resume(shared_folder) == (2, 2)


def test_a_user_who_may_not_write_the_folder_is_told_how_to_resume_from_it(shared_folder):
    run = Run()
    run.save_steps(shared_folder, 1)
    shared_folder.chmod(0o555)
    with as_second_user(shared_folder), pytest.raises(StorageError, match=r"another user's.*read_only=True"):
        run.checkpointer(shared_folder)


def test_where_locks_are_local_to_a_node_the_earlier_job_stops_at_its_next_save(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    run = Run()
    with run.checkpointer(tmp_path) as earlier, run.checkpointer(tmp_path) as later:
        with pytest.raises(FolderInUseError):
            run.save(earlier, 1)
        run.save(later, 1)
