"""Modules and optimizers that save or load in their own way. The oracle is torch's ``load_state_dict``."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.ao import quantization

from stagewise import Checkpointer, ConfigError, IncompleteCheckpointError, load, save
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, train, trained


class Wrapping(optim.Optimizer):
    """Shares its groups with an inner optimizer, which has the state, as SAM does."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base = optim.AdamW(self.param_groups)

    def step(self, closure):
        self.base.step(closure)


class Counting(optim.AdamW):
    def state_dict(self):
        return super().state_dict() | {"count": 3}


def hooked(parameters, lr):
    optimizer = optim.AdamW(parameters, lr)
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"count": 3})
    return optimizer


class Forwarding(optim.Optimizer):
    """Has nothing of its own, and does not call its base's constructor, as accelerate's wrapper."""

    def __init__(self, parameters, lr):
        self.inner = optim.AdamW(parameters, lr)

    def __getattr__(self, name):
        if name in ("state", "param_groups", "defaults"):
            return getattr(self.inner, name)
        raise AttributeError(name)

    def state_dict(self):
        return self.inner.state_dict()

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure):
        self.inner.step(closure)


@pytest.mark.parametrize(("build", "place"), [(Wrapping, r"\.base"), (Counting, "'count'"), (hooked, "'count'")])
def test_an_optimizer_whose_state_would_be_lost_is_refused_before_the_first_step(tmp_path, build, place):
    model = Net()
    optimizer = build(model.parameters(), lr=0.1)
    with Checkpointer(tmp_path, model=model, optimizer=optimizer) as run, pytest.raises(ConfigError, match=place):
        run.audit()
    save(tmp_path / "plain", model=model, optimizer=optim.AdamW(model.parameters()))
    with pytest.raises(ConfigError, match=place):
        load(tmp_path / "plain", model=model, optimizer=optimizer)


@pytest.mark.parametrize("background", [False, True])
def test_a_wrapper_that_shows_all_its_state_resumes_exactly(tmp_path, background):
    model, optimizer = trained(Forwarding)
    with Checkpointer(tmp_path, model=model, optimizer=optimizer, background=background) as run:
        run.save(2)
        train(model, optimizer, [2])
    other, its_optimizer = trained(Forwarding, seed=1)
    load(tmp_path / "step-2", model=other, optimizer=its_optimizer)
    assert_same(tensors_of(*train(other, its_optimizer, [2])), tensors_of(model, optimizer))


class Caching(nn.Linear):
    """Derives a value from its weight at each load, and converts what an older version of it saved."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state[f"{prefix}bias"] = -state[f"{prefix}bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.total = self.weight.sum().item()


def test_a_module_that_overrides_loading_is_told_of_the_load(tmp_path):
    source, model = nn.Sequential(Caching(2, 2)), nn.Sequential(Caching(2, 2))
    save(tmp_path, model=source)
    load(tmp_path, model=model)
    assert model[0].total == source[0].weight.sum().item()
    assert_same(tensors_of(model), tensors_of(source))


@pytest.mark.parametrize("register", ["register_load_state_dict_pre_hook", "register_load_state_dict_post_hook"])
def test_load_hooks_run_once(tmp_path, register):
    model, calls = Net(seed=1), []
    getattr(model.head, register)(lambda *_: calls.append(1))
    save(tmp_path, model=Net())
    load(tmp_path, model=model)
    assert calls == [1]
    assert_same(tensors_of(model), tensors_of(Net()))


@pytest.mark.filterwarnings("ignore")
def test_observers_that_size_their_buffers_at_the_first_batch_load_into_a_fresh_model(tmp_path):
    layers = nn.Sequential(nn.Linear(4, 3))
    layers.qconfig = quantization.get_default_qat_qconfig("x86")
    fresh = quantization.prepare_qat(layers)
    source = copy.deepcopy(fresh)
    source(torch.randn(5, 4))
    save(tmp_path, model=source)
    load(tmp_path, model=fresh)
    assert_same(tensors_of(fresh), tensors_of(source))


def test_batch_statistics_of_another_size_are_still_a_mismatch(tmp_path):
    save(tmp_path, model=nn.BatchNorm1d(3, affine=False))
    with pytest.raises(IncompleteCheckpointError, match=r"\[2\] here, \[3\] in the checkpoint"):
        load(tmp_path, model=nn.BatchNorm1d(2, affine=False))
