"""Only a folder with no trace of a step starts afresh."""

import pytest

from stagewise import StagewiseError, StorageError
from tests.unit.reliability.runs import Run, visible


def link_to_unmounted_disk(entry):
    entry.symlink_to(entry.parent.parent / "disk" / entry.name)


def link_to_empty_mount_point(entry):
    (entry.parent.parent / "disk").mkdir()
    entry.symlink_to(entry.parent.parent / "disk")


def folder_of_other_files(entry):
    entry.mkdir()
    (entry / "model.pt").write_bytes(b"weights")


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("step-5", link_to_unmounted_disk),
        ("step-5", link_to_empty_mount_point),
        ("step-5", folder_of_other_files),
        ("step-5", lambda entry: entry.write_bytes(b"an archive")),
        ("step-0005", lambda entry: (Run().save_steps(entry.parent, 5), entry.with_name("step-5").rename(entry))),
    ],
)
def test_a_run_whose_only_step_cannot_be_read_does_not_start_afresh(tmp_path, name, make, read_only):
    (tmp_path / "run").mkdir()
    make(tmp_path / "run" / name)
    with pytest.raises(StagewiseError, match=name):
        Run().resume(tmp_path / "run", read_only=read_only)
    assert visible(tmp_path / "run") == [name]


@pytest.mark.parametrize("make", [link_to_unmounted_disk, link_to_empty_mount_point])
def test_an_older_step_is_not_resumed_in_place_of_one_that_is_out_of_reach(tmp_path, make):
    Run().save_steps(tmp_path / "run", 1)
    make(tmp_path / "run" / "step-5")
    with pytest.raises(StagewiseError, match="step-5"):
        Run().resume(tmp_path / "run")


def test_an_old_step_that_is_out_of_reach_stops_nothing(tmp_path):
    Run().save_steps(tmp_path / "run", 2)
    link_to_unmounted_disk(tmp_path / "run" / "step-1")
    Run().save_steps(tmp_path / "run", 3, keep=1)
    assert Run().resume(tmp_path / "run") == (3, 3)
    assert visible(tmp_path / "run") == ["step-1", "step-3"]


@pytest.mark.parametrize("below", ["", "checkpoint"])
def test_a_run_behind_a_dangling_link_is_not_taken_for_empty(tmp_path, below):
    (tmp_path / "run").symlink_to(tmp_path / "disk" / "run")
    with pytest.raises(StorageError, match=r"run is a symbolic link.*Mount the disk"):
        Run().resume(tmp_path / "run" / below, read_only=True)
