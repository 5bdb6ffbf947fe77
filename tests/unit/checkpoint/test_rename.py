"""``load(rename=)``, and the rename that an error suggests."""

import json
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from stagewise import ConfigError, IncompleteCheckpointError, KeyCollisionError, load, save
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Counter(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def build(name, seed):
    net = Net(seed, tied=True)
    net.counter = Counter(seed)
    model = nn.ModuleDict({name: net, "backbone2": nn.LayerNorm(2)})
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))


def save_ours(path, model, optimizer):
    save(path, model=model, optimizer=optimizer)


def save_stock(path, model, optimizer):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)


@pytest.mark.parametrize("saver", [save_ours, save_stock])
@pytest.mark.parametrize(
    "rename", [{"backbone.": "encoder."}, {"backbone": "encoder"}, lambda key: key.replace("backbone.", "encoder.")]
)
def test_training_goes_on_bit_for_bit_under_the_new_names(tmp_path, saver, rename):
    (old, old_optimizer), (new, new_optimizer) = build("backbone", 0), build("encoder", 1)
    train(old["backbone"], old_optimizer)
    saver(tmp_path, old, old_optimizer)
    load(tmp_path, model=new, optimizer=new_optimizer, rename=rename)
    train(old["backbone"], old_optimizer, [2, 3])
    train(new["encoder"], new_optimizer, [2, 3])
    assert_same(dict(new["encoder"].named_parameters()), dict(old["backbone"].named_parameters()))
    assert new["encoder"].counter.count == 0


def test_two_layers_can_change_places(tmp_path):
    saved, model = Net(layers=11), Net(1, layers=11)
    save(tmp_path, model=saved)
    load(tmp_path, model=model, rename={"layers.0": "layers.1", "layers.1": "layers.0"})
    assert_same(tensors_of(model.layers[0]), tensors_of(saved.layers[1]))
    assert_same(tensors_of(model.layers[10]), tensors_of(saved.layers[10]))


@pytest.mark.parametrize(("rename", "seed"), [({"ema.": ""}, 2), ({"model.": ""}, 0)])
def test_a_prefix_may_name_a_dict_of_stock_dcp(tmp_path, rename, seed):
    dcp.save({"model": Net(0).state_dict(), "ema": Net(2).state_dict()}, checkpoint_id=tmp_path)
    model = Net(1)
    load(tmp_path, model=model, rename=rename)
    assert_same(tensors_of(model), tensors_of(Net(seed)))


def test_a_quantized_optimizers_state_is_renamed_with_all_its_parts(tmp_path):
    from torchao.optim.subclass_8bit import OptimState8bit

    class Quantizing(torch.optim.SGD):
        """torchao's own optimizers compile their step, which takes long."""

    old, new = (nn.ModuleDict({name: nn.Linear(256, 2, bias=False)}) for name in "ab")
    optimizers = [Quantizing(model.parameters()) for model in (old, new)]
    moment = OptimState8bit.zeros((2, 256)).copy_(torch.randn(2, 256))
    optimizers[0].state[old["a"].weight]["moment"] = moment
    save(tmp_path, model=old, optimizer=optimizers[0])
    load(tmp_path, model=new, optimizer=optimizers[1], rename={"a.": "b."})
    assert torch.equal(optimizers[1].state[new["b"].weight]["moment"].codes, moment.codes)


@pytest.mark.parametrize(
    ("rename", "kind", "words"),
    [
        ({"layers.0.": "layers.1."}, KeyCollisionError, "both layers.0.norm.weight and layers.1.norm.weight"),
        (lambda key: "one", KeyCollisionError, "to one"),
        (lambda key: None, ConfigError, "returned None"),
        ("encoder.", ConfigError, "dict of prefixes"),
    ],
)
def test_a_rename_that_cannot_work_changes_nothing(tmp_path, rename, kind, words):
    save(tmp_path, model=Net())
    model = Net(1)
    with pytest.raises(kind, match=words):
        load(tmp_path, model=model, rename=rename, strict=False)
    assert_same(tensors_of(model), tensors_of(Net(1)))


def towers(seed, *names):
    return nn.ModuleDict({name: Net(seed + width, width=width) for width, name in enumerate(names, 3)})


@pytest.mark.parametrize("saver", [save_ours, save_stock])
@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        (lambda: towers(0, "backbone", "same"), lambda: towers(9, "encoder", "same")),
        (lambda: towers(0, "a", "b"), lambda: towers(9, "z", "y")),
        (lambda: Net(3, width=3), lambda: towers(9, "wrapper")),
        (lambda: towers(0, "wrapper"), lambda: Net(9, width=3)),
    ],
)
def test_the_error_suggests_the_rename_that_fits(tmp_path, saver, saved, wanted):
    saved, model = saved(), wanted()
    saver(tmp_path, saved, torch.optim.SGD(saved.parameters()))
    with pytest.raises(IncompleteCheckpointError) as caught:
        load(tmp_path, model=model)
    load(tmp_path, model=model, rename=json.loads(re.search(r"rename=(\{.*\})", str(caught.value))[1]))
    torch.testing.assert_close(list(model.parameters()), list(saved.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("other", [lambda: towers(0, "x", "encoder")["encoder"], lambda: towers(0, "backbone", "more")])
def test_no_rename_is_suggested_for_another_model(tmp_path, other):
    save(tmp_path, model=towers(0, "backbone"))
    with pytest.raises(IncompleteCheckpointError) as caught:
        load(tmp_path, model=other())
    assert "rename={" not in str(caught.value)
