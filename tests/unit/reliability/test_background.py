import errno
import multiprocessing
import os
import signal
import threading

import pytest
import torch

from stagewise import Checkpointer, ConfigError, FolderInUseError, StorageError
from stagewise.checkpoint.format import commit
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, trained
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
        writing = hold(monkeypatch, commit, "begin")
        checkpointer.save(1, extra=extra)
        extra["losses"].append(0.4)
        extra["count"] += 1
        for _ in range(3):
            train(run)
        assert not (tmp_path / "step-1").exists()
        writing.set()
        assert checkpointer.resume().extra == {"state": 1, "losses": [0.5], "count": 1}
    run.assert_at(1)


def head_state(model, optimizer):
    return optimizer.state[model.head.weight]["exp_avg"]


WRITES = {
    "a teacher's moving average": lambda model, _: model.embed.weight.data.lerp_(model.head.weight.data, 0.1),
    "a clamp on a trained weight": lambda model, _: model.head.weight.data.clamp_(-0.01, 0.01),
    "a weight through NumPy": lambda model, _: model.head.weight.detach().numpy().fill(3),
    "new storage": lambda model, _: setattr(model.head.weight, "data", torch.ones_like(model.head.weight)),
    "a reset of optimizer state": lambda model, optimizer: head_state(model, optimizer).data.zero_(),
    "an in-place operation": lambda model, _: model.head.weight.detach().add_(1),
    "another optimizer's fused step": lambda model, _: torch.optim.AdamW(model.parameters(), fused=True).step(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_step_holds_the_state_at_its_save_call_whatever_is_written_next(tmp_path, monkeypatch, write):
    model, optimizer = trained(lambda weights, lr: torch.optim.AdamW(list(weights)[1:], lr))
    expected = tensors_of(model, [optimizer])
    with Checkpointer(tmp_path, model=model, optimizer=optimizer, background=True) as checkpointer:
        thread_starts = hold(monkeypatch, threading.Thread, "run")
        checkpointer.save(1)
        WRITES[write](model, optimizer)
        thread_starts.set()
    fresh = Net(seed=1)
    fresh_optimizer = torch.optim.AdamW(list(fresh.parameters())[1:])
    Checkpointer(tmp_path, model=fresh, optimizer=fresh_optimizer, read_only=True).resume()
    assert_same(tensors_of(fresh, [fresh_optimizer]), expected)


def test_every_dtype_and_shape_survives_staging(tmp_path):
    model = torch.nn.Linear(1, 1)
    extra = {
        "odd bytes": torch.tensor([True, False, True]),
        "conjugate": torch.randn(3, dtype=torch.complex128).conj(),
        "transposed": torch.randn(3, 5).bfloat16().T,
        "empty": torch.zeros(0, 4),
        "loss": model(torch.ones(1)).sum(),
    }
    with Checkpointer(tmp_path, model=model, background=True) as checkpointer:
        with torch.inference_mode():
            checkpointer.save(1, extra=extra)
        checkpointer.save(2, extra=extra)
        torch.testing.assert_close(checkpointer.resume(2).extra, extra, rtol=0, atol=0)


@pytest.mark.parametrize("background", [False, True])
def test_on_saved_may_list_the_steps_and_wait(tmp_path, background):
    run, seen = Run(), []

    def on_saved(*_):
        checkpointer.wait()
        checkpointer.raise_if_failed()
        seen.append(checkpointer.steps())

    with run.checkpointer(tmp_path, background=background, on_saved=on_saved) as checkpointer:
        run.save(checkpointer, 1)
        run.save(checkpointer, 2)
    assert seen == [[1], [1, 2]]


@pytest.mark.parametrize("call", ["save", "resume", "audit", "close"])
def test_on_saved_is_refused_a_call_that_would_wait_for_itself(tmp_path, call):
    run = Run()

    def on_saved(*_):
        getattr(checkpointer, call)(*[2] * (call == "save"))

    with run.checkpointer(tmp_path, background=True, on_saved=on_saved) as checkpointer:
        run.save(checkpointer, 1)
        with pytest.raises(ConfigError, match=f"on_saved called {call}"):
            checkpointer.wait()
    assert Run().resume(tmp_path) == (1, 1)


def step_in_child(run, checkpointer):
    torch.set_num_threads(1)
    run.optimizer.step()


def leave_in_child(run, checkpointer):
    checkpointer.wait()
    assert checkpointer.steps() == []
    with pytest.raises(ConfigError, match="forked child"):
        checkpointer.save(2)
    checkpointer.close()


@pytest.mark.parametrize("work", [step_in_child, leave_in_child])
def test_a_child_forked_during_a_save_runs_and_leaves_the_save_alone(tmp_path, monkeypatch, work):
    run = Run()
    with run.checkpointer(tmp_path, background=True) as checkpointer:
        thread_starts = hold(monkeypatch, threading.Thread, "run")
        run.save(checkpointer, 1)
        child = multiprocessing.get_context("fork").Process(target=work, args=(run, checkpointer))
        child.start()
        child.join(30)
        child.kill()
        thread_starts.set()
        assert child.exitcode == 0
        with pytest.raises(FolderInUseError):
            Run().checkpointer(tmp_path)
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
