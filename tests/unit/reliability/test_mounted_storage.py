"""File systems that lack a call: mounted buckets, and network file systems."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from stagewise import StorageError, save
from tests.unit.reliability.runs import Run, tree, visible


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EPERM])
def test_one_with_no_rename_is_refused_before_any_data_is_written(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "replace", failing(number))
    with pytest.raises(StorageError, match=r"mounted bucket, give .* URL"):
        Run().checkpointer(tmp_path)
    with pytest.raises(StorageError, match=r"mounted bucket, give .* URL"):
        save(tmp_path / "one", model=Run().model)
    assert visible(tmp_path) == []


def test_one_with_no_locks_links_or_renaming_of_folders_works(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "link", failing(errno.ENOSYS))
    monkeypatch.setattr(Path, "rename", failing(errno.EMFILE))  # As gcsfuse answers.
    run = Run()
    run.model["0"].requires_grad_(False)
    run.save_steps(tmp_path, 1, 2, 3, keep=2)
    abandoned = tree(tmp_path / "step-3")
    assert Run().resume(tmp_path, 2) == Run().resume(tmp_path) == (2, 2)
    with run.checkpointer(tmp_path) as checkpointer:
        checkpointer.resume()
        run.save(checkpointer, 3, state=30)
    assert tree(tmp_path / "step_3.abandoned") == abandoned
    assert Run().resume(tmp_path) == (3, 30)
