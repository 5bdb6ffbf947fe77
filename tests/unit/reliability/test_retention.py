import os
import shutil

import pytest
import torch.distributed.checkpoint as dcp

from stagewise import ConfigError, StorageError
from stagewise.checkpoint.format import commit, manifest
from stagewise.checkpoint.storage import LocalStore, open_store
from tests.unit.reliability.runs import Run, damage, tree, visible


def test_the_newest_steps_are_kept_in_numeric_order(tmp_path):
    Run().save_steps(tmp_path, 8, 9, 10, 100, keep=2)
    assert visible(tmp_path) == ["step-10", "step-100"]
    assert Run().resume(tmp_path, 10) == (10, 10)


def test_unfinished_and_damaged_steps_take_no_slot(tmp_path):
    run = Run()
    with run.checkpointer(tmp_path, keep=2) as checkpointer:
        run.save(checkpointer, 1)
        run.save(checkpointer, 2)
        damage(tmp_path / "step-2", "stagewise.json", "flip")
        commit.begin(open_store(tmp_path / "step-3"))
        run.save(checkpointer, 4)
    assert visible(tmp_path) == ["step-1", "step-2", "step-4"]


def test_what_others_wrote_is_never_touched(tmp_path):
    Run().save_steps(tmp_path, 3)
    dcp.save(Run().model.state_dict(), checkpoint_id=tmp_path / "step-1", no_dist=True)
    for name in ("step-3.bak", "step-03", "best"):
        shutil.copytree(tmp_path / "step-3", tmp_path / name)
    (tmp_path / "step-2").mkdir()
    for name in ("step-0", "step-2/notes.txt", "step-3/eval.json"):
        (tmp_path / name).write_text("mine")
    theirs = {name: raw for name, raw in tree(tmp_path).items() if not name.startswith("step-3/") or raw == b"mine"}
    Run().save_steps(tmp_path, 4, 5, keep=1)
    assert {name: raw for name, raw in tree(tmp_path).items() if not name.startswith("step-5")} == theirs


def test_a_step_that_links_to_another_runs_checkpoint_is_not_deleted(tmp_path):
    Run().save_steps(tmp_path / "base", 1)
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/step-1").symlink_to(tmp_path / "base/step-1")
    assert Run().resume(tmp_path / "tuned") == (1, 1)
    Run().save_steps(tmp_path / "tuned", 2, 3, keep=1)
    assert Run().resume(tmp_path / "base") == (1, 1)


def test_a_failed_deletion_does_not_stop_training_and_is_finished_later(tmp_path, monkeypatch, caplog):
    run, delete = Run(), LocalStore.delete

    def keep_data(store, name):
        if name.endswith(".distcp"):
            raise StorageError("the file is busy")
        delete(store, name)

    with run.checkpointer(tmp_path, keep=1) as checkpointer:
        run.save(checkpointer, 1)
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "delete", keep_data)
            run.save(checkpointer, 2)
        assert "the file is busy" in caplog.text
        assert checkpointer.steps() == [2]
        run.save(checkpointer, 3)
    assert visible(tmp_path) == ["step-3"]


def test_an_old_step_with_an_oversized_manifest_does_not_stop_training(tmp_path):
    Run().save_steps(tmp_path, 1, 2)
    os.truncate(tmp_path / "step-1/stagewise.json", manifest.MAX_BYTES + 1)
    Run().save_steps(tmp_path, 3, keep=1)
    assert visible(tmp_path) == ["step-1", "step-3"]


def test_an_old_step_with_a_cut_metadata_file_is_deleted_whole(tmp_path):
    Run().save_steps(tmp_path, 1)
    os.truncate(tmp_path / "step-1/.metadata", 0)
    Run().save_steps(tmp_path, 2, keep=1)
    assert visible(tmp_path) == ["step-2"]


@pytest.mark.parametrize("link_frozen", [True, False])
def test_frozen_weights_outlive_the_step_that_wrote_them(tmp_path, link_frozen):
    run = Run()
    run.model.register_module("frozen", Run([7]).model.requires_grad_(False))
    with run.checkpointer(tmp_path, keep=2, link_frozen=link_frozen) as checkpointer:
        for step in (1, 2, 3):
            run.save(checkpointer, step, state=5)
        assert next(tmp_path.glob("step-3/__0_1.*")).stat().st_nlink == 1 + link_frozen
        run.model["frozen"]["7"].weight.zero_()
        checkpointer.resume()
    run.assert_at(5)


@pytest.mark.parametrize("keep", [-1, 1.5, "2", True])
def test_a_senseless_keep_is_refused(tmp_path, keep):
    with pytest.raises(ConfigError, match="number of steps to keep"):
        Run().checkpointer(tmp_path, keep=keep)
