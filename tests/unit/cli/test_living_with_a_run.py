"""``stagewise average``, and what ``inspect`` shows of a run's metrics and retention."""

import json
import math
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from stagewise import KeepBest, load, open_checkpoint, save
from tests.unit.checkpoint.models import Net, assert_same, tensors_of
from tests.unit.reliability.runs import Run, damage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def model_at(step, dtype=torch.float32):
    model = Net(step, tied=True)
    model.statistics = nn.BatchNorm1d(3)
    model.statistics.num_batches_tracked += step
    model.statistics.running_mean += step
    model.register_buffer("mask", torch.full((2, 2), -math.inf).triu(1))
    model.register_buffer("same", torch.full((3,), 0.1))
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_equals_that_of_stock_dcp_and_plain_torch(run, tmp_path, dtype):
    save(tmp_path / "step-100", model=model_at(100, dtype), details={"name": "last"})
    save(tmp_path / "step-20", model=model_at(20, dtype))
    dcp.save({"model": model_at(30, dtype).state_dict(), "seed": torch.ones(1)}, checkpoint_id=tmp_path / "step-30")
    assert run("average", *sorted(tmp_path.iterdir()), "--output", tmp_path / "mean").status == 0

    states = [model_at(step, dtype).state_dict() for step in (20, 30, 100)]
    expected = {
        key: torch.stack([state[key].double() for state in states]).mean(0).to(dtype)
        if last.is_floating_point()
        else last
        for key, last in states[-1].items()
    }
    found = model_at(0, dtype).state_dict()
    dcp.load(found, checkpoint_id=tmp_path / "mean")
    assert_same(found, expected)
    assert torch.equal(found["same"], states[0]["same"])

    model = model_at(0, dtype)
    assert load(tmp_path / "mean", model=model).details == {"name": "last"}
    assert_same(tensors_of(model), expected)
    assert [source["step"] for source in open_checkpoint(tmp_path / "mean").provenance["average_of"]] == [20, 30, 100]
    assert run("verify", tmp_path / "mean").status == run("export", tmp_path / "mean", tmp_path / "mean.pt").status == 0
    assert_same(torch.load(tmp_path / "mean.pt"), expected)


def quantized():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = Net()
    quantize_(model, Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (Net, lambda: Net(layers=5), "layers.4"),
        (Net, lambda: Net(hidden=3), "up.weight"),
        (quantized, quantized, "subclass"),
    ],
)
def test_what_has_no_mean_is_refused_and_nothing_is_written(run, tmp_path, first, second, words):
    save(tmp_path / "a", model=first())
    save(tmp_path / "b", model=second())
    result = run("average", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "mean")
    assert result.status and words in result.err and not (tmp_path / "mean").exists()


def test_a_damaged_input_or_a_used_output_is_refused(run, tmp_path):
    Run().save_steps(tmp_path, 1, 2, 3)
    steps = tmp_path / "step-1", tmp_path / "step-2"
    assert run("average", *steps, "--output", tmp_path / "step-3").status == 2
    damage(tmp_path / "step-1", "data", "delete")
    assert run("average", *steps, "--output", tmp_path / "mean").status == 1
    assert not (tmp_path / "mean").exists() and Run().resume(tmp_path) == (3, 3)


def test_inspect_shows_each_steps_metrics_and_why_it_is_kept(run, tmp_path):
    with Run().checkpointer(tmp_path, keep=1, keep_every=3, keep_best=KeepBest("val_loss")) as checkpointer:
        for step, loss in enumerate([2.5, 1.25, 2.0, 3.0, math.nan], 1):
            checkpointer.save(step, metrics={"val_loss": loss})
    rows = json.loads(run("inspect", tmp_path, "--json").out)["steps"]
    assert {row["step"]: row["kept_for"] for row in rows} == {2: ["best val_loss"], 3: ["every 3"], 5: ["latest"]}
    assert re.search(r"2 +ok .* val_loss 1.25 +best val_loss", run("inspect", tmp_path).out)
    assert f"on torch {torch.__version__}" in run("inspect", tmp_path / "step-2").out
