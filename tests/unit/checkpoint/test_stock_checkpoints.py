"""Folders that stock DCP wrote."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from stagewise import IncompleteCheckpointError, load
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, train, trained
from tests.unit.checkpoint.test_audit import Counting
from tests.unit.checkpoint.test_optimizer import by_decay, resumed

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

ARRANGEMENTS = {
    "torchtitan": (True, lambda weights, moments: {**weights, "optimizer": moments}),
    "side by side": (False, lambda weights, moments: {"model": weights, "optimizer": moments}),
    "recipe": (False, lambda weights, moments: {"app": {"model": weights, "optim": moments}}),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_training_goes_on_from_a_stock_checkpoint(tmp_path, arrangement):
    flat, arrange = ARRANGEMENTS[arrangement]
    source = Net()
    source_optimizer = train(source, by_decay(source, 0.01, 0.3))[1]
    state = get_state_dict(source, source_optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
    dcp.save(arrange(*state) | {"step": 2}, checkpoint_id=tmp_path)
    model = Net(seed=1)
    optimizer = by_decay(model, 9.0, 0.0)
    report = load(tmp_path, model=model, optimizer=optimizer)
    assert (report.extra, report.format_version, report.fresh) == ({"step": 2}, None, [])
    assert_same(tensors_of(*train(model, optimizer, [2])), tensors_of(*train(source, source_optimizer, [2])))


def test_moments_saved_by_number_are_refused_and_not_dropped(tmp_path):
    source, optimizer = trained()
    dcp.save({"model": source.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(IncompleteCheckpointError, match=r"not in the model: optimizer\.state\.\{0\.\.13\}"):
        resumed(tmp_path)
    assert_same(tensors_of(resumed(tmp_path, exclude=["optimizer"])[0]), tensors_of(source))


def test_the_weights_of_a_2024_torchtitan_checkpoint_load(tmp_path):
    state = {
        "model": Net().state_dict() | {"freqs_cis": torch.ones(8, 3, dtype=torch.complex64)},
        "train_state": {"step": torch.tensor(5), "log_steps": io.BytesIO(b"steps")},
        "lr_scheduler_0": {"last_epoch": 5},
    }
    dcp.save(state, checkpoint_id=tmp_path)
    model = Net(seed=1)
    model.register_buffer("freqs_cis", torch.zeros(4, 3, dtype=torch.complex64), persistent=False)
    assert load(tmp_path, model=model).extra["train_state"]["step"] == 5
    assert_same(tensors_of(model), tensors_of(Net()))
    assert not model.freqs_cis.any()


def test_what_was_saved_beside_the_model_comes_back_as_extra(tmp_path):
    beside = {"random": torch.arange(3), "history": [{"loss": 1.0}, 7, [torch.ones(1)]]}
    dcp.save({"model": Net().state_dict(), **beside}, checkpoint_id=tmp_path)
    assert repr(load(tmp_path, model=Net(seed=1)).extra) == repr(beside)


def test_a_surplus_weight_is_not_taken_for_extra(tmp_path):
    dcp.save(nn.ModuleDict({"model": Net(), "lm_head": nn.Linear(1, 1)}).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(IncompleteCheckpointError, match="not in the model: lm_head"):
        load(tmp_path, model=Net())


def test_module_state_that_dcp_flattened_is_put_together(tmp_path):
    state = {"calls": 3, "scales": {"input": torch.ones(2)}}
    dcp.save(nn.Sequential(Counting(state)).state_dict(), checkpoint_id=tmp_path)
    model = nn.Sequential(Counting(None))
    assert load(tmp_path, model=model).extra == {}
    assert repr(model[0].state) == repr(state)


@pytest.mark.parametrize("dropped", [None, "head.weight", "embed.weight"])
def test_a_tie_loads_from_both_names_or_from_either(tmp_path, dropped):
    expected = tensors_of(Net(tied=True))
    dcp.save({name: tensor for name, tensor in expected.items() if name != dropped}, checkpoint_id=tmp_path)
    model = Net(seed=1, tied=True)
    load(tmp_path, model=model)
    assert_same(tensors_of(model), expected)


def test_untied_weights_are_refused_by_a_tied_model(tmp_path):
    dcp.save(Net().state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(IncompleteCheckpointError, match=r"tied to embed\.weight"):
        load(tmp_path, model=Net(tied=True))


def test_strides_in_a_stock_file_are_honoured(tmp_path):
    weight = torch.arange(6.0).view(2, 3).t()
    dcp.save({"weight": weight}, checkpoint_id=tmp_path)
    model = nn.Linear(2, 3, bias=False)
    load(tmp_path, model=model)
    assert torch.equal(model.weight, weight)


@pytest.mark.parametrize("nested", [True, False], ids=["model in a dict", "model at the top"])
def test_a_list_keeps_its_positions_though_dcp_dropped_an_empty_dict(tmp_path, nested):
    weights = Net().state_dict()
    beside = {"things": [{}, {"a": torch.ones(1)}], "rows": [[{}, {}, torch.ones(1)], {}, {"b": 2}]}
    dcp.save(({"model": weights} if nested else weights) | beside, checkpoint_id=tmp_path)
    assert repr(load(tmp_path, model=Net(seed=1)).extra) == repr(beside)


def test_another_models_optimizer_is_not_taken_for_this_ones(tmp_path):
    source, source_optimizer = trained()
    weights, state = get_state_dict(source, source_optimizer)
    critic = dict(zip(("model", "optimizer"), get_state_dict(*train(*trained(), [5])), strict=True))
    dcp.save({"model": weights, "optimizer": state, "critic": critic}, checkpoint_id=tmp_path / "nested")
    assert_same(tensors_of(*resumed(tmp_path / "nested")[:2]), tensors_of(source, source_optimizer))
    dcp.save({"model": weights, "optim_0": state, "optim_1": critic["optimizer"]}, checkpoint_id=tmp_path / "two")
    with pytest.raises(IncompleteCheckpointError, match="optim_1"):
        resumed(tmp_path / "two")
