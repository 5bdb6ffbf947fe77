"""What is neither weight nor moment comes back as it was given."""

import random
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from stagewise import ConfigError, KeyCollisionError, load, save
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, trained
from tests.unit.checkpoint.test_audit import Counting

VALUES = {
    "scalars": {"int": 1, "float": 1.0, "bool": True, "none": None, "text": "é", "huge": 1 << 70, "zero": -0.0},
    "order": {"z": 1, "a": {"y": 2, "b": 3}, "m": 4},
    "containers": [(), [], {}, (1, (2,)), {1, 2}, b"", b"\xff", {3: "a"}, OrderedDict(a=1), Counter("aab")],
    "empty": {"inner": {}},
    "dotted.key": {"": 1, "x.y": {"z": 2}},
    "numbered": {0: "a", "1": "b"},
    "numpy": [np.arange(3), np.float32(2.5), np.random.RandomState(0).get_state()],
    "random": random.Random(0).getstate(),
    "torch": {"size": torch.Size([2]), "dtype": torch.bfloat16, "count": torch.tensor(3), "list": [torch.ones(2)]},
}


@pytest.mark.parametrize("argument", ["extra", "per_rank"])
def test_values_come_back_with_their_types_and_order(tmp_path, argument):
    save(tmp_path, model=Net(), **{argument: VALUES})
    assert repr(getattr(load(tmp_path, model=Net()), argument)) == repr(VALUES)


def test_a_scheduler_is_saved_as_its_state(tmp_path):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    save(tmp_path, model=model, extra={"scheduler": scheduler})
    assert load(tmp_path, model=model).extra == {"scheduler": scheduler.state_dict()}


def test_a_second_model_in_extra_is_stored_tensor_by_tensor(tmp_path):
    average = Net(seed=3)
    report = save(tmp_path, model=Net(), extra={"average": average.state_dict()})
    assert report.tensors == 2 * len(average.state_dict())
    assert_same(load(tmp_path, model=Net()).extra["average"], tensors_of(average))


def test_extra_is_never_taken_for_optimizer_state(tmp_path):
    extra = {"optimizer": {"state": {"calls": 3}}}
    save(tmp_path, model=Net(), extra=extra)
    report = load(tmp_path, model=Net())
    assert (report.extra, report.has_optimizer) == (extra, False)


def test_extra_may_not_take_the_place_of_the_optimizer(tmp_path):
    model, optimizer = trained()
    with pytest.raises(KeyCollisionError, match="name of its own"):
        save(tmp_path / "step", model=model, optimizer=optimizer, extra={"optimizer": "adamw"})


def test_excluded_keys_stay_unread(tmp_path):
    save(tmp_path, model=Net(), extra={"a": 1, "b": {"c": 2}}, per_rank={"d": 3})
    report = load(tmp_path, model=Net(), exclude=["b", "per_rank"])
    assert (report.extra, report.per_rank) == ({"a": 1}, {})


@pytest.mark.parametrize("extra", [[1], {1: 2}, {"call": lambda: 0}, {"object": random.Random(0)}])
def test_extra_that_could_not_be_loaded_is_refused_at_the_save(tmp_path, extra):
    with pytest.raises(ConfigError, match=r"string keys|plain data"):
        save(tmp_path, model=Net(), extra=extra)
    assert not (tmp_path / ".metadata").exists()


@pytest.mark.parametrize("before", [None, {"calls": 0}, torch.zeros(0)], ids=repr)
@pytest.mark.parametrize("saved", [None, {"calls": 3, "scale": torch.ones(2)}, torch.arange(3)], ids=repr)
def test_a_module_gets_its_extra_state_whatever_it_held_before(tmp_path, saved, before):
    save(tmp_path, model=nn.Sequential(Counting(saved)))
    model = nn.Sequential(Counting(before))
    load(tmp_path, model=model)
    assert repr(model[0].state) == repr(saved)


def test_a_sparse_buffer_comes_back(tmp_path):
    def graph(edges):
        module = nn.Module()
        module.register_buffer("edges", edges.to_sparse())
        return module

    save(tmp_path, model=graph(torch.eye(3)))
    model = graph(torch.zeros(3, 3))
    load(tmp_path, model=model)
    assert torch.equal(model.edges.to_dense(), torch.eye(3))
