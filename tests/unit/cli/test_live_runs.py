"""Reading a run while its job goes on: retention deletes steps, and leaves folders that are no steps."""

import json
import shutil

import pytest
import torch

import stagewise
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.storage import LocalStore, open_store
from tests.unit.tools.samples import Toy, assert_same, stock_save, trained


@pytest.fixture
def before_read(monkeypatch):
    """``before_read(n, action)`` runs the action before the reader's n-th look at the storage, and tells if it did."""
    pending, happened = [], []

    def hook(method):
        def looked(store, *arguments):
            if pending and (action := pending.pop()):
                action()
                happened.append(True)
            return method(store, *arguments)

        return looked

    for name in ("names", "size", "read", "open"):
        monkeypatch.setattr(LocalStore, name, hook(getattr(LocalStore, name)))

    def arm(count, action):
        pending[:], happened[:] = [action, *[None] * count], []
        return happened

    return arm


@pytest.fixture
def at_every_point(before_read, tmp_path):
    """Yields a run with step 1 once for each point of the read at which a job can commit step 2 and delete step 1."""
    for step in (1, 2):
        stagewise.save(tmp_path / f"step-{step}", model=trained(1)[0])

    def runs():
        for count in range(1000):
            folder = tmp_path / f"run-{count}"
            old = open_store(shutil.copytree(tmp_path / "step-1", folder / "step-1"))

            def go_on(folder=folder, old=old):
                shutil.copytree(tmp_path / "step-2", folder / "step-2")
                commit.retire(old, commit.own_save_id(old))

            happened = before_read(count, go_on)
            yield folder
            if not happened:
                before_read(0, None)
                return

    return runs()


def test_verify_says_that_a_step_was_removed_and_goes_on(run, at_every_point):
    told = 0
    for folder in at_every_point:
        result = run("verify", folder)
        assert result.status == 0 and "OK" in result.out, result
        told += "Step 1 was removed while it was read" in result.out
    assert told > 5


def test_inspect_never_calls_a_removed_step_damaged(run, at_every_point):
    for folder in at_every_point:
        overview = json.loads(run("inspect", folder, "--json").out)
        assert [step["health"] for step in overview["steps"]] == ["ok"] * len(overview["steps"]) and overview["resume"]


@pytest.mark.parametrize("command", ["verify", "inspect", "diff", "export"])
def test_a_command_on_one_step_ends_well_or_says_that_it_was_removed(run, at_every_point, tmp_path, command):
    errors = set()
    for folder in at_every_point:
        second = {"diff": [tmp_path / "step-1"], "export": [folder / "out.pt"]}.get(command, [])
        result = run(command, folder / "step-1", *second, "--json")
        report = json.loads(result.out)
        assert not report.get("findings")
        errors.add((report.get("error"), result.status))
    assert errors == {(None, 0), ("CheckpointRemovedError", 1), ("CheckpointNotFoundError", 2)}


def test_load_tells_removal_from_damage(at_every_point):
    errors = set()
    for folder in at_every_point:
        try:
            stagewise.load(folder / "step-1", model=Toy(1))
        except stagewise.CheckpointNotFoundError as error:
            errors.add(type(error))
    assert stagewise.CheckpointRemovedError in errors


def test_a_read_only_checkpointer_takes_the_step_that_came_instead(at_every_point):
    steps = set()
    for folder in at_every_point:
        model = Toy(1)
        with stagewise.Checkpointer(folder, model=model, read_only=True) as checkpoints:
            steps.add(checkpoints.resume().step)
        assert_same(model.state_dict(), trained(1)[0].state_dict())
    assert steps == {1, 2}


def test_a_stock_step_that_its_job_deletes_is_not_damaged_either(run, tmp_path, monkeypatch):
    for step in (1, 2):
        stock_save({"weight": torch.ones(2)}, tmp_path / f"step-{step}")
    open_file = LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda *at: shutil.rmtree(tmp_path / "step-1", True) or open_file(*at))
    report = json.loads(run("verify", tmp_path, "--json").out)
    assert (report["ok"], report["removed"], len(report["steps"])) == (True, [1], 1)


@pytest.mark.parametrize(("left", "told"), [("model.safetensors", "Hugging Face"), ("eval.json", "eval.json")])
def test_what_retention_leaves_in_a_steps_folder_is_not_an_unfinished_save(run, tmp_path, left, told):
    with stagewise.Checkpointer(tmp_path, model=Toy(), keep=1) as checkpoints:
        checkpoints.save(1)
        (tmp_path / "step-1" / left).write_text("kept")
        checkpoints.save(2)
    overview = json.loads(run("inspect", tmp_path, "--json").out)
    assert [(step["step"], step["health"]) for step in overview["steps"]] == [(2, "ok")]
    assert told in overview["not_steps"]["step-1"] and told in run("inspect", tmp_path).out
    assert run("verify", tmp_path).status == 0
