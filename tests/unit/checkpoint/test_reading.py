"""``open_checkpoint`` and ``follow``: a run read from outside, with no model."""

import runpy
import shutil
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from stagewise import (
    Checkpointer,
    CheckpointNotFoundError,
    CheckpointRemovedError,
    ConfigError,
    CorruptCheckpointError,
    follow,
    load,
    open_checkpoint,
    plan_stages,
    save,
)
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.storage import open_store
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, trained
from tests.unit.reliability.runs import Run, damage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_runs_folder_opens_as_its_newest_step(tmp_path, scheme):
    (model, optimizer), layout = trained(tied=True), plan_stages(Net(tied=True), 2)
    with Checkpointer(f"{scheme}{tmp_path}/checkpoint", model=model, optimizer=optimizer, layout=layout) as run:
        run.save(9)
        run.save(10, extra={"data": {"epoch": 2}}, metrics={"loss": 1.5})
    for path in ("", "/checkpoint", "/checkpoint/step-10"):
        with open_checkpoint(f"{scheme}{tmp_path}{path}") as checkpoint:
            assert (checkpoint.step, checkpoint.metrics, checkpoint.layout) == (10, {"loss": 1.5}, layout)
            assert_same({key: checkpoint[key] for key in checkpoint.model_keys}, tensors_of(model))
            assert torch.equal(
                checkpoint["optimizer.state.head.weight.exp_avg"], optimizer.state[model.head.weight]["exp_avg"]
            )
            assert checkpoint.extra == {"data": {"epoch": 2}} and checkpoint["data.epoch"] == 2
            assert len(checkpoint) == len(dict(checkpoint)) and checkpoint.get("absent") is None


def test_a_folder_of_stock_dcp_opens_too(tmp_path):
    dcp.save({"model": Net().state_dict(), "step": 7}, checkpoint_id=tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.step, checkpoint.metrics, checkpoint.layout) == (7, {}, None)
    assert_same({key.removeprefix("model."): checkpoint[key] for key in checkpoint.model_keys}, tensors_of(Net()))


def test_only_the_tensor_that_is_looked_up_is_read_and_it_is_verified(tmp_path):
    model = torch.nn.ParameterDict({"first": torch.zeros(9999), "second": torch.ones(9999)})
    save(tmp_path, model=model)
    damage(tmp_path, "data", "flip")
    with open_checkpoint(tmp_path) as checkpoint:
        assert list(checkpoint) == ["first", "second"] and "first" in checkpoint
        assert torch.equal(checkpoint["second"], torch.ones(9999))
        with pytest.raises(CorruptCheckpointError, match="first"):
            checkpoint["first"]
        with pytest.raises(TypeError):
            checkpoint["second"] = torch.zeros(1)


def test_a_run_with_no_committed_step_is_not_found(tmp_path):
    commit.begin(open_store(tmp_path / "step-1"))
    with pytest.raises(CheckpointNotFoundError, match="follow"):
        open_checkpoint(tmp_path)


def test_a_step_records_when_and_by_what_it_was_written_and_where_it_started(tmp_path):
    run, began = Run(), datetime.now(UTC).replace(microsecond=0)
    run.save_steps(tmp_path / "base", 5)
    load(tmp_path / "base/step-5", model=run.model)
    run.save_steps(tmp_path / "tuned", 1)
    with run.checkpointer(tmp_path / "tuned") as checkpointer:
        checkpointer.resume()
        checkpointer.save(2)
    base, first, second = (open_checkpoint(tmp_path / path).provenance for path in ("base", "tuned/step-1", "tuned"))
    assert base["loaded_from"] is None
    assert first["loaded_from"] == {"path": str(tmp_path / "base/step-5"), "step": 5}
    assert second["loaded_from"]["step"] == 1
    assert began <= datetime.fromisoformat(second["written_at"]) <= datetime.now(UTC)
    assert second["torch"] == torch.__version__ and second["stagewise"][0].isdigit()


def test_a_follower_beside_a_live_run_sees_whole_steps_in_order_and_ends(tmp_path):
    job = threading.Thread(target=lambda: Run().save_steps(tmp_path / "run", *range(1, 26), keep=2, background=True))
    job.start()
    seen = []
    for checkpoint in follow(tmp_path / "run", timeout=3, poll_seconds=0.002):
        try:
            weights = {key: checkpoint[key] for key in checkpoint.model_keys}
        except CheckpointRemovedError:
            continue
        assert_same(weights, tensors_of(Run().go_to(checkpoint.step).model))
        seen.append(checkpoint.step)
    job.join()
    assert seen == sorted(set(seen)) and seen[-2:] == [24, 25]


def test_a_follower_passes_over_what_is_not_whole_and_takes_a_step_once_it_is(tmp_path, caplog):
    Run().save_steps(tmp_path, 1, 2, 3, 4, 5)
    damage(tmp_path / "step-3", "stagewise.json", "flip")
    commit.begin(open_store(tmp_path / "step-6"))
    steps = follow(tmp_path, timeout=0.05, after=1)
    second = next(steps)
    shutil.rmtree(tmp_path / "step-2")
    shutil.rmtree(tmp_path / "step-4")
    with pytest.raises(CheckpointRemovedError, match="Step 2 was removed"):
        second["0.weight"]
    assert next(steps).step == 5 and "Step 3 is passed over" in caplog.text
    time.sleep(0.1)  # The time that the loop's body takes is no idle time.
    Run().save_steps(tmp_path, 6)
    assert [checkpoint.step for checkpoint in steps] == [6]


def test_a_follower_waits_for_a_save_of_stock_dcp_to_end(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "step-1")
    (tmp_path / "step-1/.metadata").rename(tmp_path / "later")
    threading.Timer(0.1, (tmp_path / "later").rename, [tmp_path / "step-1/.metadata"]).start()
    assert next(follow(tmp_path, timeout=30, poll_seconds=0.01))["w"] == 1


def test_wrong_use_of_follow_is_refused_at_the_call(tmp_path):
    Run().save_steps(tmp_path, 1)
    with pytest.raises(ConfigError, match="one checkpoint"):
        follow(tmp_path / "step-1")
    with pytest.raises(ConfigError, match="number of seconds"):
        follow(tmp_path, timeout=-1)


def test_the_example_evaluates_a_run_as_transformers_does(tmp_path, monkeypatch, capsys):
    from transformers import AutoTokenizer

    from tests.tiny_causal_lms import save_tiny

    model = save_tiny(tmp_path / "model", "llama")
    with Checkpointer(tmp_path / "run", model=model, keep=2) as checkpoints:
        checkpoints.save(1)
        model.lm_head.weight.data.mul_(3)
        checkpoints.save(2)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "run"), str(tmp_path / "model"), "0"])
    names = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "evaluate_live_run.py"))
    tokens = AutoTokenizer.from_pretrained(tmp_path / "model")(names["TEXT"], return_tensors="pt").input_ids
    first, second = capsys.readouterr().out.splitlines()
    assert second == f"step 2: loss {model(tokens, labels=tokens).loss:.4f}" and first[7:] != second[7:]
