"""``keep``, ``keep_every`` and ``keep_best`` together, and a rollback that happens once."""

import json
import math
import os
import random

import numpy as np
import pytest
import torch

from stagewise import ConfigError, KeepBest, open_checkpoint
from stagewise.checkpoint.run.retention import Retention, StepRecord, plan_retention
from tests.unit.reliability.runs import Run, damage, visible

VALUES = [None, math.nan, math.inf, -math.inf, 0.0, 1.0, 1.0, 2.0, 3.0, 4.0]


def random_rules(rng):
    best = KeepBest("loss", rng.randint(1, 3), rng.choice(["min", "max"]))
    return {"keep": rng.randint(0, 3), "keep_every": rng.choice([0, 3, 4]), "keep_best": rng.choice([None, best, best])}


def survivors(losses, keep, keep_every, keep_best):
    """The rule as the manual words it: a step stays if few enough others are newer, or better."""

    def beats(other, step):
        theirs, ours = losses[other], losses[step]
        better = theirs < ours if keep_best.mode == "min" else theirs > ours
        return better or (theirs == ours and other < step)

    scored = [step for step, loss in losses.items() if loss is not None and not math.isnan(loss)]
    return {
        step: loss
        for step, loss in losses.items()
        if not keep
        or sum(other > step for other in losses) < keep
        or (keep_every and step % keep_every == 0)
        or (keep_best and step in scored and sum(beats(other, step) for other in scored) < keep_best.count)
    }


def metrics_of(loss):
    return {} if loss is None else {"loss": loss}


def test_the_rule_equals_a_simple_model():
    rng = random.Random(0)
    for _ in range(2000):
        rules, losses = (
            random_rules(rng),
            {step: rng.choice(VALUES) for step in rng.sample(range(20), rng.randint(0, 9))},
        )
        steps = {step: StepRecord(metrics_of(loss)) for step, loss in losses.items()}
        reasons = plan_retention(steps, Retention(**rules)).reasons
        assert {step for step in reasons if reasons[step]} == set(survivors(losses, **rules)), (rules, losses)


@pytest.mark.parametrize("seed", range(8))
def test_a_run_keeps_what_the_model_keeps_over_restarts_and_rollbacks(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, run, losses = random.Random(seed), Run([0], width=2), {}
    rules = random_rules(rng) | {"keep": rng.randint(1, 2)}
    for _ in range(6):
        rules["keep"] = rng.randint(0, 3) if rng.random() < 0.2 else rules["keep"]
        with run.checkpointer(tmp_path, background=rng.random() < 0.5, **rules) as checkpointer:
            wanted = rng.choice(list(losses)) if losses and rng.random() < 0.4 else None
            report = checkpointer.resume(wanted)
            step = report.step if report else 0
            assert step == (max(losses, default=0) if wanted is None else wanted)
            losses = {kept: loss for kept, loss in losses.items() if kept <= step}
            for _ in range(rng.randint(0, 5)):
                step += rng.choice([0, 1, 1, 2])  # 0 saves the step again, with another metric.
                losses[step] = rng.choice(VALUES)
                checkpointer.save(step, metrics=metrics_of(losses[step]))
                losses = survivors(losses, **rules)
                assert checkpointer.steps() == sorted(losses)


def test_metrics_of_any_number_type_stand_in_the_step_as_strict_json(tmp_path):
    given = {"tensor": torch.tensor([2.5], requires_grad=True), "numpy": np.float32(0.5), "count": 3, "worst": math.inf}
    with Run().checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, metrics=given)
        expected = {"tensor": 2.5, "numpy": 0.5, "count": 3.0, "worst": math.inf}
        assert checkpointer.resume().metrics == open_checkpoint(tmp_path).metrics == expected
    json.loads((tmp_path / "step-1/stagewise.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("metrics", [{"loss": "2.3"}, {"loss": None}, {"loss": torch.ones(2)}, {3: 1.0}, [1.0]])
def test_a_metric_that_is_no_number_is_refused(tmp_path, metrics):
    with Run().checkpointer(tmp_path) as checkpointer, pytest.raises(ConfigError, match="metric"):
        checkpointer.save(1, metrics=metrics)


@pytest.mark.parametrize("arguments", [("loss", 0), ("loss", 1, "lowest"), (None,), ("loss", 1.5)])
def test_a_senseless_rule_is_refused(arguments):
    with pytest.raises(ConfigError, match="count from 1 up"):
        KeepBest(*arguments)


def test_a_misspelt_metric_is_warned_of_once(tmp_path, caplog):
    with Run().checkpointer(tmp_path, keep=1, keep_best=KeepBest("val_loss")) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, metrics={"valid_loss": 1.0})
    assert caplog.text.count("has no metric 'val_loss' (it has: valid_loss)") == 1


def test_a_best_step_whose_manifest_is_damaged_gives_up_its_place(tmp_path):
    with Run().checkpointer(tmp_path, keep=1, keep_best=KeepBest("loss")) as checkpointer:
        checkpointer.save(1, metrics={"loss": 1})
        checkpointer.save(2, metrics={"loss": 2})
        damage(tmp_path / "step-1", "stagewise.json", "flip")
        checkpointer.save(3, metrics={"loss": 3})
    assert visible(tmp_path) == ["step-1", "step-2", "step-3"]


def launch(folder, load_step, *steps):
    run = Run()
    with run.checkpointer(folder, keep=2) as checkpointer:
        report = checkpointer.resume(load_step, once=True)
        run.assert_at(report.extra["state"])
        for step in steps:
            run.save(checkpointer, step, state=100 + step)
    return report.extra["state"]


def test_a_rollback_that_stays_in_the_config_happens_once(tmp_path):
    Run().save_steps(tmp_path, 1, 2, 3)
    assert launch(tmp_path, 1) == 1
    assert launch(tmp_path, 1, 2) == 1  # Nothing was saved after the first.
    assert launch(tmp_path, 1, 3, 4) == 102
    assert launch(tmp_path, 1) == 104  # Step 1 has expired by now.
    assert launch(tmp_path, 3, 4) == 103


def test_the_same_step_can_be_rolled_back_to_after_a_launch_without_it(tmp_path):
    Run().save_steps(tmp_path, 1, 2)
    launch(tmp_path, 1, 2)
    with Run().checkpointer(tmp_path) as checkpointer:
        checkpointer.resume()
        checkpointer.save(3)
    assert launch(tmp_path, 1) == 1
