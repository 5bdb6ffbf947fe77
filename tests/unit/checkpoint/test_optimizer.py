"""Optimizer state follows the parameter's name. The oracle is a run that never stopped."""

from functools import partial

import pytest
import torch
from torch import optim

from stagewise import ConfigError, IncompleteCheckpointError, load, plan_stages, save, split_model
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, train, trained


class Unusual(optim.Optimizer):
    """Keeps a count for the whole optimizer, as MADGRAD does, and slots with dots and with nested tensors."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        closure()
        self.state["k"] = self.state.get("k", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["sum.0"] = state.get("sum.0", 0) + parameter.grad
            state["past"] = [*state.get("past", []), parameter.grad.norm()]
            parameter.data -= self.param_groups[0]["lr"] * state["sum.0"] * sum(state["past"]) / self.state["k"]


OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ("SGD", "AdamW", "NAdam", "Adagrad", "Adafactor", "RMSprop", "ASGD")},
    "momentum": partial(optim.SGD, momentum=0.9),
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "fused": partial(optim.AdamW, fused=True),
    "tensor lr": lambda parameters, lr: optim.Adam(parameters, lr=torch.tensor(lr)),
    "LBFGS": partial(optim.LBFGS, max_iter=2),
    "unusual": Unusual,
}


def resumed(path, build=optim.AdamW, **options):
    model = Net(seed=9)
    optimizer = build(model.parameters(), lr=0.5)
    return model, optimizer, load(path, model=model, optimizer=optimizer, **options)


def by_decay(model, lr, decay):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "lr": lr * 2}]
    return optim.AdamW([group for group in groups if group["params"]], lr=lr)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_two_resumes_equal_no_stop_at_all(tmp_path, name):
    expected = train(*trained(OPTIMIZERS[name]), range(2, 4))
    model, optimizer = trained(OPTIMIZERS[name])
    for step in (2, 3):
        save(tmp_path, model=model, optimizer=optimizer)
        model, optimizer, report = resumed(tmp_path, OPTIMIZERS[name])
        assert report.has_optimizer and not report.fresh
        train(model, optimizer, [step])
    assert_same(tensors_of(model, optimizer), tensors_of(*expected))


def test_loading_takes_no_step_even_with_gradients_at_hand(tmp_path):
    source = trained()
    save(tmp_path, model=source[0], optimizer=source[1])
    model, optimizer = trained(seed=1)
    optimizer.state.clear()
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("the load stepped"))
    load(tmp_path, model=model, optimizer=optimizer)
    assert_same(tensors_of(model, optimizer), tensors_of(*source))


def test_state_moves_between_one_optimizer_and_one_for_each_stage(tmp_path):
    source = Net()
    source_optimizer = train(source, by_decay(source, 0.01, 0.3))[1]
    save(tmp_path / "one", model=source, optimizer=source_optimizer)
    model = Net(seed=1)
    layout = plan_stages(model, 1, modules=[["embed"], ["layers"], ["head"]])
    parts = split_model(model, layout, 0, forward="own")
    optimizers = [by_decay(part, 9.0, 0.0) for part in parts]
    load(tmp_path / "one", model=parts, optimizer=optimizers)
    assert_same(tensors_of(parts, optimizers), tensors_of(source, source_optimizer))
    settings = [[(g["lr"], g["weight_decay"]) for g in each.param_groups] for each in optimizers]
    assert settings == [[(0.01, 0.3)], [(0.01, 0.3), (0.02, 0.01)], [(0.01, 0.3)]]

    save(tmp_path / "three", model=parts, optimizer=optimizers, layout=layout)
    model = Net(seed=2)
    optimizer = by_decay(model, 9.0, 0.0)
    optimizer.param_groups.reverse()
    load(tmp_path / "three", model=model, optimizer=optimizer)
    assert_same(tensors_of(*train(model, optimizer, [2])), tensors_of(*train(source, source_optimizer, [2])))


def in_one_group(model, lr, decay):
    return optim.AdamW(model.parameters(), lr=lr, weight_decay=decay)


def settings_of(optimizer):
    return [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]


@pytest.mark.parametrize(("then", "now"), [(by_decay, in_one_group), (in_one_group, by_decay)], ids=["merged", "split"])
def test_regrouped_settings_that_conflict_are_refused_until_the_load_leaves_them_out(tmp_path, then, now):
    source = Net()
    source_optimizer = train(source, then(source, 0.01, 0.1))[1]
    save(tmp_path, model=source, optimizer=source_optimizer)
    model = Net(seed=1)
    optimizer = now(model, 5e-6, 0.0)
    before = settings_of(optimizer)
    with pytest.raises(ConfigError, match=r"different (lr|weight_decay) .* exclude 'optimizer.param_groups'"):
        load(tmp_path, model=model, optimizer=optimizer, strict=False)
    assert_same(tensors_of(model), tensors_of(Net(seed=1)))

    load(tmp_path, model=model, optimizer=optimizer, exclude=["optimizer.param_groups"])
    assert settings_of(optimizer) == before
    assert_same(tensors_of(model, optimizer), tensors_of(source, source_optimizer))


def test_a_split_into_groups_that_agree_takes_the_saved_settings(tmp_path):
    source = Net()
    save(tmp_path, model=source, optimizer=in_one_group(source, 0.01, 0.1))
    model = Net()
    optimizer = optim.AdamW([{"params": [parameter]} for parameter in model.parameters()], lr=0.5)
    load(tmp_path, model=model, optimizer=optimizer)
    assert set(settings_of(optimizer)) == {(0.01, 0.1)}


def test_groups_that_a_schedule_has_brought_to_one_rate_still_resume(tmp_path):
    model = Net()
    optimizer = by_decay(model, 0.01, 0.01)
    plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.01, patience=0, min_lr=1e-3)
    plateau.step(1.0), plateau.step(1.0)
    save(tmp_path, model=model, optimizer=optimizer)
    relaunched = by_decay(model, 0.01, 0.01)
    load(tmp_path, model=model, optimizer=relaunched)
    assert relaunched.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert settings_of(relaunched) == [(1e-3, 0.01)] * 2


def test_frozen_and_unused_parameters_start_their_state_at_their_first_gradient(tmp_path):
    source = Net()
    source.layers[1].requires_grad_(False)
    source_optimizer = train(source, optim.AdamW(source.parameters(), lr=0.01))[1]
    save(tmp_path, model=source, optimizer=source_optimizer)
    model, optimizer = trained(seed=1)
    assert load(tmp_path, model=model, optimizer=optimizer).fresh == []
    assert model.layers[1].up.weight not in optimizer.state
    source.requires_grad_(True)
    assert_same(tensors_of(*train(model, optimizer, [2])), tensors_of(*train(source, source_optimizer, [2])))


def test_a_save_before_the_first_step_resumes_with_no_state(tmp_path):
    model = Net()
    save(tmp_path, model=model, optimizer=optim.AdamW(model.parameters(), lr=0.01))
    assert_same(tensors_of(*train(*resumed(tmp_path)[:2])), tensors_of(*trained()))


@pytest.mark.parametrize("build", [optim.AdamW, optim.Adagrad])
def test_parameters_that_join_the_optimizer_are_reported_and_can_step(tmp_path, build):
    source = Net()
    save(tmp_path, model=source, optimizer=train(source, build(source.layers.parameters(), lr=0.01))[1])
    model, optimizer, report = resumed(tmp_path, build)
    assert report.fresh == ["embed.weight", "head.weight"]
    train(model, optimizer, [2])
    assert [optimizer.state[p]["step"] for p in (model.head.weight, model.layers[0].up.weight)] == [1, 3]


def test_parameters_may_leave_the_optimizer(tmp_path):
    source, source_optimizer = trained()
    save(tmp_path, model=source, optimizer=source_optimizer)
    model = Net(seed=1)
    optimizer = optim.AdamW(model.head.parameters())
    load(tmp_path, model=model, optimizer=optimizer)
    assert_same(optimizer.state[model.head.weight], source_optimizer.state[source.head.weight])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_state_follows_its_weights_into_another_dtype(tmp_path, dtype):
    source, source_optimizer = trained()
    save(tmp_path, model=source, optimizer=source_optimizer)
    model, expected = Net(seed=1).to(dtype), source.to(dtype)
    optimizer, expected_optimizer = optim.AdamW(model.parameters()), optim.AdamW(expected.parameters())
    expected_optimizer.load_state_dict(source_optimizer.state_dict())
    load(tmp_path, model=model, optimizer=optimizer)
    assert_same(tensors_of(*train(model, optimizer, [2])), tensors_of(*train(expected, expected_optimizer, [2])))


def test_state_that_is_wider_than_its_weights_stays_so(tmp_path):
    source, source_optimizer = trained()
    save(tmp_path, model=source.bfloat16(), optimizer=source_optimizer)
    model = Net(seed=1).bfloat16()
    optimizer = optim.AdamW(model.parameters())
    load(tmp_path, model=model, optimizer=optimizer)
    assert optimizer.state[model.head.weight]["exp_avg"].dtype == torch.float32
    assert_same(tensors_of(model, optimizer), tensors_of(source, source_optimizer))


def test_how_a_step_is_computed_is_not_taken_from_the_checkpoint(tmp_path):
    model, optimizer = trained(lambda parameters, lr: optim.Adam(parameters, lr=torch.tensor(0.25), fused=True))
    save(tmp_path, model=model, optimizer=optimizer)
    group = resumed(tmp_path, partial(optim.AdamW, foreach=True))[1].param_groups[0]
    assert (group["fused"], group["foreach"], group["decoupled_weight_decay"]) == (None, True, True)
    assert repr(group["lr"]) == "0.25"


@pytest.mark.parametrize(
    ("old", "new"), [(optim.AdamW, optim.RMSprop), (optim.Adam, optim.Adamax), (optim.Adamax, optim.Adam)]
)
def test_another_algorithms_state_is_refused_or_left_out(tmp_path, old, new):
    source, source_optimizer = trained(old)
    save(tmp_path, model=source, optimizer=source_optimizer)
    with pytest.raises(IncompleteCheckpointError, match=f"{new.__name__} here"):
        resumed(tmp_path, new)
    model, optimizer = trained(new, seed=1)
    before = tensors_of(model, optimizer)
    assert "optimizer.state.head.weight" in load(tmp_path, model=model, optimizer=optimizer, strict=False).missing
    assert_same(tensors_of(model, optimizer), before | tensors_of(source))


def test_weights_alone_do_not_pass_for_a_resume(tmp_path):
    save(tmp_path, model=Net())
    with pytest.raises(IncompleteCheckpointError, match="weights only"):
        resumed(tmp_path)
    model, _, report = resumed(tmp_path, strict=False)
    assert report.missing == ["optimizer"]
    assert_same(tensors_of(model), tensors_of(Net()))


def test_an_optimizer_of_another_model_is_refused(tmp_path):
    model, optimizer = trained()
    save(tmp_path, model=model, optimizer=optimizer)
    with pytest.raises(ConfigError, match="parameters that the model does not"):
        load(tmp_path, model=Net(), optimizer=optimizer)


def test_a_slot_that_could_not_come_back_under_its_key_is_refused(tmp_path):
    model, optimizer = trained()
    optimizer.state[model.head.weight][0] = 1.0
    with pytest.raises(ConfigError, match=r"head\.weight .* no string"):
        save(tmp_path, model=model, optimizer=optimizer)
