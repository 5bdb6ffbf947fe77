"""Weights that are not finite never displace finite ones."""

import math

import pytest
import torch
from torch import nn

from stagewise import Checkpointer, NonFiniteError, load, save
from tests.unit.reliability.runs import Run, tree


def spoil(tensor, value=math.nan):
    tensor.detach().view(-1)[-1:].copy_(torch.tensor([value]))


@pytest.mark.parametrize("background", [False, True], ids=["sync", "background"])
@pytest.mark.parametrize("call", ["save", "snapshot"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_diverged_weights_are_refused_at_once_and_nothing_changes(tmp_path, background, call, value):
    run, options = Run(), {"keep": 1, "local_folder": tmp_path / "nvme"}
    with run.checkpointer(tmp_path / "run", background=background, **options) as checkpointer:
        run.save(checkpointer, 1)
        checkpointer.wait()
        before = tree(tmp_path)
        spoil(run.model["1"].weight, value)
        with pytest.raises(NonFiniteError, match=r"at step 2, there is NaN or infinity in 1\.weight"):
            getattr(checkpointer, call)(2)
        assert tree(tmp_path) == before
    assert Run().resume(tmp_path / "run", **options) == (1, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2, torch.complex64])
def test_nan_is_found_in_any_dtype_and_large_numbers_are_not(tmp_path, dtype):
    largest = torch.full((64,), torch.finfo(dtype).max, dtype=torch.float64)
    model = nn.ParameterDict({"weight": largest.to(dtype)})
    with Checkpointer(tmp_path, model=model) as checkpointer:
        checkpointer.require_finite()
        spoil(model["weight"])
        with pytest.raises(NonFiniteError):
            checkpointer.require_finite()


def with_meant_values():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.transitions = nn.Parameter(torch.tensor([0.0, -math.inf]))
    model.register_buffer("mask", torch.tensor([-math.inf, math.inf]))
    model.register_buffer("best_loss", torch.tensor(math.nan))
    return model


def test_values_that_a_model_always_had_are_saved_and_a_statistic_that_turns_nan_is_not(tmp_path):
    for step in (1, 2):
        model = with_meant_values()
        with Checkpointer(tmp_path, model=model, keep=1) as checkpointer:
            checkpointer.resume()
            checkpointer.save(step)
            spoil(model[1].running_mean)
            with pytest.raises(NonFiniteError, match=r"infinity in 1\.running_mean\. "):
                checkpointer.save(step + 1)
            assert checkpointer.steps() == [step]


def test_plain_save_writes_diverged_weights_to_a_new_folder_only(tmp_path):
    model = with_meant_values()
    save(tmp_path / "last", model=model)
    save(tmp_path / "last", model=model)
    before = tree(tmp_path)
    spoil(model[0].weight)
    with pytest.raises(NonFiniteError, match="new folder"):
        save(tmp_path / "last", model=model)
    assert tree(tmp_path) == before
    save(tmp_path / "to study", model=model)
    load(tmp_path / "to study", model=(other := with_meant_values()))
    assert other[0].weight.isnan().any()
