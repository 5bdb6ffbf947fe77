"""Every state that a kill could leave: the folder is recorded before each change to it, then launched from."""

import contextlib
import errno
import itertools
import os
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

import stagewise
from stagewise.checkpoint.format.builder import build_checkpoint
from stagewise.checkpoint.storage import Store
from tests.unit.reliability.runs import Run, assert_tidy, damage, tree, visible

CHANGES = [(os, name) for name in ("open", "write", "replace", "rename", "unlink", "mkdir", "rmdir", "link")]

# "local://" goes through fsspec, as an object store does: no rename, and a lease for a claim.
both_stores = pytest.mark.parametrize("scheme", ["", "local://"], ids=["disk", "fsspec"])


@contextlib.contextmanager
def before_each(calls, action):
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in calls:
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *a, _call=original, **k: (action(), _call(*a, **k))[1])
        yield


def crash_states(folder, action):
    """Run ``action``, and return a copy of ``folder`` for each state that it went through."""
    states = []
    with before_each([*CHANGES, (Store, "attempt")], lambda: states.append(tree(folder))):
        action()
    copies = []
    for number, (state, _) in enumerate(itertools.groupby([*states, tree(folder)])):
        copies.append(folder.with_name(f"{folder.name}-{number}"))
        copies[-1].mkdir()
        for name, raw in state.items():
            (copies[-1] / name).mkdir() if raw is None else (copies[-1] / name).write_bytes(raw)
    return copies


def changes(outcomes):
    return [outcome for outcome, _ in itertools.groupby(outcomes)]


def relaunch(scheme, folder):
    resumed = Run([0]).resume(f"{scheme}{folder}")
    for step_folder in folder.glob("step-*"):
        if not (step_folder / ".set-aside").exists():
            assert_tidy(step_folder)
    return resumed


@both_stores
@pytest.mark.parametrize(
    ("earlier", "step", "expected"),
    [([], 1, [None, (1, 9)]), ([1], 1, [(1, 1), (1, 9)]), ([1], 2, [(1, 1), (2, 9)])],
    ids=["first save", "overwrite", "with retention"],
)
def test_a_kill_at_any_point_of_a_save_leaves_the_old_state_or_the_new(tmp_path, scheme, earlier, step, expected):
    folder, run = tmp_path / "run", Run([0])
    run.save_steps(f"{scheme}{folder}", *earlier)
    with run.checkpointer(f"{scheme}{folder}", keep=1) as checkpointer:
        states = crash_states(folder, lambda: run.save(checkpointer, step, state=9))
    assert changes(relaunch(scheme, state) for state in states) == expected
    assert visible(folder) == [f"step-{step}"]


def test_a_second_kill_while_clearing_up_loses_nothing(tmp_path):
    folder, run = tmp_path / "run", Run([0])
    run.save_steps(folder, 1)
    with run.checkpointer(folder) as checkpointer:
        states = crash_states(folder, lambda: run.save(checkpointer, 1, state=9))
    uncommitted = [state for state in states if Run([0]).resume(state, read_only=True) == (1, 1)]
    seconds = crash_states(uncommitted[-1], lambda: run.checkpointer(uncommitted[-1]).close())
    assert len(seconds) > 3
    assert {relaunch("", state) for state in seconds} == {(1, 1)}


def test_a_killed_save_over_a_stock_checkpoint_leaves_that_one(tmp_path):
    folder, run = tmp_path / "step", Run([0])
    dcp.save(run.go_to(1).model.state_dict(), checkpoint_id=folder, no_dist=True)
    weights = [run.go_to(step).model["0"].weight.tolist() for step in (1, 2)]

    def loaded(state):
        model = Run([0]).model
        stagewise.load(state, model=model)
        return model["0"].weight.tolist()

    assert changes(map(loaded, crash_states(folder, lambda: stagewise.save(folder, model=run.model)))) == weights


@both_stores
def test_a_kill_while_a_damaged_step_is_set_aside_loses_none_of_its_files(tmp_path, scheme):
    folder = tmp_path / "run"
    Run([0]).save_steps(f"{scheme}{folder}", 1, 2)
    damage(folder / "step-2", "data", "flip")
    files = set(tree(folder / "step-2").values())
    for state in crash_states(folder, lambda: Run([0]).resume(f"{scheme}{folder}")):
        assert relaunch(scheme, state) == (1, 1)
        assert files <= set(tree(state).values())
        assert not (state / "step-2").exists() or (state / "step-2" / ".set-aside").exists()


def test_nor_does_one_while_a_marked_step_makes_room_for_a_save(tmp_path):
    folder = tmp_path / "run"
    Run([0]).save_steps(f"local://{folder}", 1, 2)
    files = set(tree(folder / "step-2").values())
    Run([0]).resume(f"local://{folder}", 1)
    for state in crash_states(folder, lambda: Run([0]).save_steps(f"local://{folder}", 2)):
        Run([0]).save_steps(f"local://{state}", 2)
        assert set(tree(state / "step_2.abandoned").values()) == files
        assert relaunch("local://", state) == (2, 2)


@pytest.mark.parametrize("step", [1, 2], ids=["overwrite", "new step"])
def test_a_disk_that_fills_at_any_write_gets_its_space_back(tmp_path, step):
    folder, run = tmp_path / "run", Run([0])
    run.save_steps(folder, 1)
    before = tree(folder)
    with run.checkpointer(folder, keep=1) as checkpointer:
        for allowed in itertools.count():
            writes = itertools.count()

            def fail_once_full(writes=writes, allowed=allowed):
                # The disk stays full until the failed save has deleted its data file.
                if next(writes) >= allowed and (len(list(folder.glob("*/*.distcp"))) > 1 or not allowed):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

            try:
                with before_each([(os, "write")], fail_once_full):
                    run.save(checkpointer, step, state=9)
            except stagewise.StorageError as error:
                assert "Free some space" in str(error)
                assert tree(folder) == before
            else:
                break
    assert allowed > 5
    assert Run([0]).resume(folder) == (step, 9)


def test_all_that_a_manifest_vouches_for_is_on_disk_before_it_and_the_old_step_goes_after(tmp_path, monkeypatch):
    run, events, paths = Run([0]), [], {}

    def record(name, describe):
        original = getattr(os, name)

        def recorded(*arguments, **options):
            result = original(*arguments, **options)
            if name == "open":
                paths[result] = arguments[0]
            events.append((name, Path(describe(*arguments)).name.removeprefix(".stagewise-tmp-")))
            return result

        monkeypatch.setattr(os, name, recorded)

    with run.checkpointer(tmp_path / "run", keep=1) as checkpointer:
        run.save(checkpointer, 1)
        old_data = next(tmp_path.glob("run/step-1/*.distcp")).name
        for name in ("open", "mkdir", "unlink"):
            record(name, lambda path, *_: path)
        record("fsync", paths.get)
        record("replace", lambda _, target: target)
        run.save(checkpointer, 2)
    data = next(tmp_path.glob("run/step-2/*.distcp")).name
    index = next(tmp_path.glob("run/step-2/__index.*")).name
    expected = [
        *[("mkdir", "step-2"), ("fsync", "run")],
        *[("fsync", ".saving"), ("replace", ".saving"), ("fsync", "step-2")],
        *[("open", data), ("fsync", data), ("open", index), ("fsync", index)],
        *[("fsync", ".metadata"), ("replace", ".metadata"), ("fsync", "step-2")],
        *[("fsync", "stagewise.json"), ("replace", "stagewise.json"), ("fsync", "step-2")],
        *[("unlink", "stagewise.json"), ("fsync", "step-1"), ("unlink", old_data)],
    ]
    remaining = iter(events)
    assert [event for event in expected if event in remaining] == expected


def test_a_save_that_another_one_has_undone_is_not_committed(tmp_path):
    first, second = Run([0]).go_to(1), Run([0]).go_to(2)

    with pytest.raises(stagewise.StorageError, match="another process"), build_checkpoint(tmp_path) as builder:
        builder.add("0.weight", first.model["0"].weight)
        stagewise.save(tmp_path, model=second.model, optimizer=second.optimizer)
    stagewise.load(tmp_path, model=first.model, optimizer=first.optimizer)
    first.assert_at(2)
