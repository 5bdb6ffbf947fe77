import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from filelock import FileLock

from stagewise import ConfigError, StagewiseError
from torchtitan.stagewise.data import disk_cache
from torchtitan.stagewise.data.child_process import run_in_child
from torchtitan.stagewise.data.disk_cache import CacheEntry

fork = multiprocessing.get_context("fork")


def write_slowly(folder):
    with open("builds.log", "a") as log:
        log.write("build\n")
    (folder / "file").write_text("first half")
    time.sleep(0.1)
    (folder / "file").write_text("whole")


def die(folder):
    (folder / "file").write_text("first half")
    os.kill(os.getpid(), signal.SIGKILL)


def test_ranks_that_start_together_build_once_and_see_only_the_whole_entry():
    def rank():
        assert (CacheEntry(Path("cache/entry"), write_slowly).fill() / "file").read_text() == "whole"

    ranks = [fork.Process(target=rank) for _ in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 4
    assert Path("builds.log").read_text() == "build\n"


def test_a_build_that_was_killed_leaves_no_lock_and_is_cleared_away():
    with pytest.raises(StagewiseError, match="had to build was killed by SIGKILL"):
        run_in_child(CacheEntry(Path("cache/entry"), die).fill, "build")
    assert list(Path("cache").glob("*.partial"))
    assert (CacheEntry(Path("cache/entry"), write_slowly).fill() / "file").read_text() == "whole"
    assert not list(Path("cache").glob("*.partial"))


@pytest.mark.parametrize("number", [524, errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_still_gets_its_entry(number, monkeypatch):
    def no_locks(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert (CacheEntry(Path("cache/entry"), write_slowly).fill() / "file").read_text() == "whole"


def test_two_nodes_whose_locks_do_not_meet_leave_each_others_build_alone(monkeypatch):
    def write_while_another_node_builds(folder):
        monkeypatch.setattr(socket, "gethostname", lambda: "other.node")
        CacheEntry(Path("cache/entry"), write_slowly).fill()
        write_slowly(folder)

    monkeypatch.setattr(disk_cache, "FileLock", lambda path, **options: FileLock(f"{path}.{socket.gethostname()}"))
    assert (CacheEntry(Path("cache/entry"), write_while_another_node_builds).fill() / "file").read_text() == "whole"
    assert not list(Path("cache").glob("*.partial"))


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("w")])
def test_an_entry_that_lost_data_is_built_again(damage):
    entry = CacheEntry(Path("cache/entry"), write_slowly)
    damage(entry.fill() / "file")
    assert (entry.fill() / "file").read_text() == "whole"


def test_a_full_disk_is_named_with_the_flag_that_moves_the_cache():
    def fill_the_disk(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ConfigError, match=r"No space left on device.*--training.cache_folder"):
        CacheEntry(Path("cache/entry"), fill_the_disk).fill()
    assert not [path for path in Path("cache").iterdir() if path.is_dir()]


def test_a_bug_in_the_child_comes_back_with_its_traceback():
    with pytest.raises(StagewiseError, match=r"(?s)Could not divide.*test_disk_cache.py.*ZeroDivisionError"):
        run_in_child(lambda: 1 / 0, "divide")


def test_the_child_ends_when_its_launcher_is_killed():
    receiver, sender = fork.Pipe()
    launcher = fork.Process(target=run_in_child, args=(lambda: (sender.send(os.getpid()), time.sleep(20)), "wait"))
    launcher.start()
    child = receiver.recv()
    launcher.kill()
    sender.close()
    assert receiver.poll(10), f"process {child} still holds its end of the pipe"
    launcher.join()


def works_in_its_own_process():
    workers = []
    run_in_child(lambda: workers.append(os.getpid()), "work")
    return workers == [os.getpid()]


def test_a_rank_with_a_process_group_never_forks(ranks):
    assert not works_in_its_own_process()
    assert ranks(2).run(works_in_its_own_process) == [True, True]
