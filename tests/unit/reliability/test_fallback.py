import errno
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

import stagewise
from stagewise import CheckpointNotFoundError, CorruptCheckpointError, IncompleteCheckpointError, StorageError
from stagewise.checkpoint.format import manifest
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from tests.unit.reliability.runs import DAMAGES, Run, damage, flipped, tree, visible
from tests.unit.test_released_formats import FORMAT_1, FORMAT_2


@pytest.fixture
def folder(tmp_path):
    Run().save_steps(tmp_path, 1, 2, 3)
    return tmp_path


def failing(monkeypatch, name, when):
    """Make ``os.<name>`` fail with an I/O error on the calls whose number ``when`` accepts."""
    original, calls = getattr(os, name), []

    def call(*arguments, **options):
        calls.append(arguments)
        if when(len(calls)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return original(*arguments, **options)

    monkeypatch.setattr(os, name, call)
    return calls


@pytest.mark.parametrize(("file", "harm"), DAMAGES)
def test_a_damaged_step_is_reported_and_set_aside_and_the_one_before_resumes(folder, caplog, file, harm):
    path = damage(folder / "step-3", file, harm)
    remains = tree(folder / "step-3")
    assert Run().resume(folder) == (2, 2)
    assert any(str(path) in record.message for record in caplog.records if record.levelname == "ERROR")
    assert visible(folder) == ["step-1", "step-2", "step_3.damaged"]
    assert tree(folder / "step_3.damaged") == remains


@pytest.mark.parametrize(("file", "harm"), DAMAGES)
def test_a_run_whose_only_step_is_damaged_stops_at_every_launch(tmp_path, file, harm):
    Run().save_steps(tmp_path, 1)
    damage(tmp_path / "step-1", file, harm)
    before = tree(tmp_path)
    with pytest.raises(CorruptCheckpointError, match=r"no checkpoint in .* can be loaded"):
        Run().resume(tmp_path)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_every_flipped_bit_of_a_manifest_counts_as_damage(fixture):
    raw = (fixture / "stagewise.json").read_bytes()
    for bit in [*range(8 * 100), *range(8 * 100, 8 * len(raw), 7)]:
        with pytest.raises(CorruptCheckpointError):
            manifest.decode(flipped(raw, bit), "stagewise.json")


@pytest.mark.parametrize("pattern", ["*.distcp", "__index.*"])
def test_a_flipped_bit_anywhere_in_a_data_file_or_the_index_is_noticed(folder, pattern):
    (path,) = (folder / "step-3").glob(pattern)
    raw, entries = path.read_bytes(), StoredCheckpoint(path.parent).contents.entries
    chunks = [(name, chunk) for name, entry in entries.items() for chunk in entry.chunks if chunk.file == path.name]
    with path.open("r+b", buffering=0) as file:
        for byte in range(0, len(raw), 29):
            os.pwrite(file.fileno(), bytes([raw[byte] ^ 1 << byte % 8]), byte)
            owner = next((name for name, c in chunks if 0 <= byte - c.offset < c.length), "0.weight")
            with pytest.raises(CorruptCheckpointError), StoredCheckpoint(path.parent) as stored:
                stored.read(owner)
            os.pwrite(file.fileno(), raw[byte : byte + 1], byte)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_resume_does_not_need_dcps_metadata(folder, harm):
    damage(folder / "step-3", ".metadata", harm)
    assert Run().resume(folder) == (3, 3)


def test_a_named_step_is_never_swapped_for_another(folder):
    damage(folder / "step-2", "data", "flip")
    before = tree(folder)
    with pytest.raises(CorruptCheckpointError, match="asked for by number"):
        Run().resume(folder, 2)
    with pytest.raises(CheckpointNotFoundError, match="It has steps 1, 2, 3"):
        Run().resume(folder, 4)
    assert tree(folder) == before


def test_steps_after_a_rollback_are_neither_resumed_nor_destroyed(folder):
    later = [tree(folder / f"step-{step}") for step in (2, 3)]
    for state in (20, 21):
        assert Run().resume(folder, 1) == (1, 1)
        assert Run().resume(folder) == (1, 1)
        run = Run()
        with run.checkpointer(folder, keep=2) as checkpointer:
            checkpointer.resume()
            run.save(checkpointer, 2, state)
        assert Run().resume(folder) == (2, state)
    assert visible(folder) == ["step-1", "step-2", "step_2.abandoned", "step_2.abandoned-2", "step_3.abandoned"]
    assert [tree(folder / f"step_{step}.abandoned") for step in (2, 3)] == later


def test_a_read_only_resume_changes_nothing(folder):
    damage(folder / "step-3", "data", "cut")
    before = tree(folder)
    assert Run().resume(folder, read_only=True) == (2, 2)
    assert Run().resume(folder, 1, read_only=True) == (1, 1)
    assert tree(folder) == before


def test_another_models_checkpoint_is_not_taken_for_damage(folder):
    with pytest.raises(IncompleteCheckpointError, match="does not fit"):
        Run(width=4).resume(folder)
    assert visible(folder) == ["step-1", "step-2", "step-3"]


@pytest.mark.parametrize("call", ["preadv", "open", "listdir", "stat"])
def test_a_passing_error_while_resuming_is_retried(folder, monkeypatch, call):
    run = Run()
    with run.checkpointer(folder) as checkpointer:
        calls = failing(monkeypatch, call, lambda number: number in (1, 2, 5))
        assert checkpointer.resume().step == 3
    assert len(calls) > 2
    run.assert_at(3)


@pytest.mark.parametrize("call", ["write", "fsync", "replace", "open"])
def test_a_passing_error_while_saving_is_retried(tmp_path, monkeypatch, call):
    run = Run()
    with run.checkpointer(tmp_path) as checkpointer, monkeypatch.context() as patch:
        calls = failing(patch, call, lambda number: number in (2, 5, 8))
        run.save(checkpointer, 1)
    assert len(calls) > 2
    assert Run().resume(tmp_path) == (1, 1)


def test_one_bad_read_does_not_cost_a_sound_step(folder, monkeypatch):
    preadv, answers = os.preadv, [0]
    monkeypatch.setattr(os, "preadv", lambda *arguments: answers.pop() if answers else preadv(*arguments))
    assert Run().resume(folder) == (3, 3)


def test_a_lasting_read_error_stops_the_job_and_moves_nothing(folder, monkeypatch):
    failing(monkeypatch, "preadv", lambda _: True)
    with pytest.raises(StorageError, match=r"cannot read .*step-3/__index.*Input/output error"):
        Run().resume(folder)
    assert visible(folder) == ["step-1", "step-2", "step-3"]


def test_a_read_error_in_a_stock_checkpoint_is_not_taken_for_damage(tmp_path, monkeypatch):
    model = torch.nn.Linear(128, 128, bias=False)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with monkeypatch.context() as patch:
        calls = failing(patch, "preadv", lambda _: False)
        stagewise.load(tmp_path, model=model)
    for first in range(1, len(calls) + 1):
        with monkeypatch.context() as patch, pytest.raises(StorageError):
            failing(patch, "preadv", lambda number, first=first: number >= first)
            stagewise.load(tmp_path, model=model)


def test_an_unreadable_old_step_does_not_bar_a_resume(folder, monkeypatch):
    listdir = os.listdir

    def forbid_first_step(path):
        if str(path).endswith("step-1"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return listdir(path)

    monkeypatch.setattr(os, "listdir", forbid_first_step)
    assert Run().resume(folder) == (3, 3)
