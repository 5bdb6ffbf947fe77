import errno
import os
import signal
import threading

import pytest
import torch

from stagewise import ConfigError, FolderInUseError, StagewiseError, StorageError
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.save.staging import Snapshot
from tests.unit.reliability.runs import Run


def hold(monkeypatch, owner, name):
    """Make a function wait until the returned event is set."""
    gate, original = threading.Event(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (gate.wait(60), original(*arguments))[1])
    return gate


def train(run):
    sum(layer(torch.ones(8)).sum() for layer in run.model.values()).backward()
    run.optimizer.step()


def fill_disk(monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


def test_training_goes_on_during_the_write_and_the_checkpoint_is_of_one_step(tmp_path, monkeypatch):
    run, extra = Run().go_to(1), {"state": 1, "losses": [0.5], "count": torch.tensor(1)}
    with run.checkpointer(tmp_path, background=True) as checkpointer:
        writing, copying = hold(monkeypatch, commit, "begin"), hold(monkeypatch, Snapshot, "take")
        checkpointer.save(1, extra=extra)
        extra["losses"].append(0.4)
        extra["count"] += 1
        threading.Timer(0.1, copying.set).start()
        for _ in range(3):
            train(run)
        assert not (tmp_path / "step-1").exists()
        writing.set()
        assert checkpointer.resume().extra == {"state": 1, "losses": [0.5], "count": 1}
    run.assert_at(1)


def test_weights_changed_behind_the_snapshot_are_not_committed(tmp_path, monkeypatch):
    run, copying = Run(), hold(monkeypatch, Snapshot, "take")
    with run.checkpointer(tmp_path, background=True) as checkpointer:
        run.save(checkpointer, 1)
        run.go_to(2)
        copying.set()
        with pytest.raises(StagewiseError, match="wait_for_snapshot"):
            checkpointer.wait()
        assert checkpointer.steps() == []


def test_an_optimizer_that_is_not_saved_waits_for_the_snapshot_too(tmp_path, monkeypatch):
    run, copying = Run().go_to(1), hold(monkeypatch, Snapshot, "take")
    unsaved = torch.optim.AdamW(run.model.parameters(), fused=True)  # A fused step leaves no trace in versions.
    with run.checkpointer(tmp_path, background=True) as checkpointer:
        checkpointer.save(1, extra={"state": 1})
        run.model["0"](torch.ones(8)).sum().backward()
        threading.Timer(0.1, copying.set).start()
        unsaved.step()
    assert Run().resume(tmp_path) == (1, 1)


@pytest.mark.parametrize("call", ["wait", "save", "close", "raise_if_failed"])
def test_a_failure_surfaces_once_at_the_next_call(tmp_path, monkeypatch, call):
    run = Run()
    with run.checkpointer(tmp_path, background=True) as checkpointer:
        fill_disk(monkeypatch)
        run.save(checkpointer, 1)
        for thread in [thread for thread in threading.enumerate() if thread.name == "stagewise-save"]:
            thread.join()
        with pytest.raises(StorageError, match="No space left"):
            getattr(checkpointer, call)(*[2] * (call == "save"))


def test_the_training_loops_own_error_wins_over_a_failed_save(tmp_path, monkeypatch, caplog):
    run = Run()
    with pytest.raises(ZeroDivisionError), run.checkpointer(tmp_path, background=True) as checkpointer:
        fill_disk(monkeypatch)
        run.save(checkpointer, 1)
        raise ZeroDivisionError
    assert "No space left" in caplog.text


def test_an_interrupted_wait_does_not_forget_the_running_save(tmp_path, monkeypatch):
    run, committing = Run(), hold(monkeypatch, commit, "commit")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    checkpointer = run.checkpointer(tmp_path, background=True)
    run.save(checkpointer, 1)
    try:
        for call in (checkpointer.wait, checkpointer.close):
            ctrl_c = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                ctrl_c.start()
                call()
        with pytest.raises(FolderInUseError):
            Run().checkpointer(tmp_path)
    finally:
        ctrl_c.cancel()
        signal.signal(signal.SIGINT, previous)
        committing.set()
    checkpointer.close()
    assert Run().resume(tmp_path) == (1, 1)


@pytest.mark.parametrize("step", [-1, 1.0, "1", True, [1]])
def test_a_senseless_step_is_refused(tmp_path, step):
    with Run().checkpointer(tmp_path) as checkpointer, pytest.raises(ConfigError, match="whole number"):
        checkpointer.save(step)


def test_a_closed_checkpointer_refuses_to_work(tmp_path):
    checkpointer = Run().checkpointer(tmp_path)
    checkpointer.close()
    with pytest.raises(ConfigError, match="closed"):
        checkpointer.save(1)
