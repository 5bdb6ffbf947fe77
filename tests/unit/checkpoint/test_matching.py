"""A load matches names both ways before it changes anything."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from stagewise import ConfigError, IncompleteCheckpointError, load, plan_stages, save, split_model
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, trained
from tests.unit.checkpoint.test_audit import Counting


@pytest.fixture
def saved(tmp_path):
    model, optimizer = trained()
    save(tmp_path, model=model, optimizer=optimizer)
    return tensors_of(model)


def with_buffer(tensor, persistent=True):
    module = nn.Linear(1, 1)
    module.register_buffer("table", tensor, persistent=persistent)
    return module


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"layers": 6}, r"not in the checkpoint: layers\.\{4\.\.5\}"),
        ({"layers": 2}, r"not in the model: layers\.\{2\.\.3\}"),
        ({"vocabulary": 9}, r"embed\.weight: \[9, 6\] here, \[7, 6\] in the checkpoint"),
        ({"tied": True}, r"head\.weight: tied to embed\.weight"),
    ],
)
def test_another_models_checkpoint_is_refused_before_anything_changes(tmp_path, saved, shape, message):
    model, optimizer = trained(seed=1, **shape)
    before = tensors_of(model, optimizer)
    with pytest.raises(IncompleteCheckpointError, match=message):
        load(tmp_path, model=model, optimizer=optimizer)
    assert_same(tensors_of(model, optimizer), before)


def test_a_lenient_load_takes_what_matches_and_reports_the_rest(tmp_path, saved):
    model = Net(seed=1, layers=3, vocabulary=9)
    model.bias = nn.Parameter(torch.ones(2))
    before = tensors_of(model)
    report = load(tmp_path, model=model, strict=False)
    assert report.missing == ["bias", "embed.weight", "head.weight"]
    assert report.unexpected == [f"layers.3.{name}.weight" for name in ("down", "norm", "up")]
    assert_same(tensors_of(model), {name: (before if name in report.missing else saved)[name] for name in before})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_another_floating_dtype_is_cast_and_reported(tmp_path, saved, dtype):
    model = Net(seed=1)
    model.head.to(dtype)
    assert load(tmp_path, model=model).cast == ["head.weight"]
    assert_same(tensors_of(model), saved | {"head.weight": saved["head.weight"].to(dtype)})


@pytest.mark.parametrize(
    ("old", "new"), [(torch.float32, torch.int8), (torch.int64, torch.int32), (torch.bool, torch.float32)]
)
def test_any_other_change_of_dtype_is_refused(tmp_path, old, new):
    save(tmp_path, model=with_buffer(torch.tensor([300]).to(old)))
    with pytest.raises(IncompleteCheckpointError, match=f"{new} here, {old} in the checkpoint"):
        load(tmp_path, model=with_buffer(torch.zeros(1, dtype=new)))


def test_a_saved_buffer_that_the_model_would_not_take_is_a_surplus(tmp_path):
    save(tmp_path, model=with_buffer(torch.ones(1)))
    with pytest.raises(IncompleteCheckpointError, match="not in the model: table"):
        load(tmp_path, model=with_buffer(torch.zeros(1), persistent=False))


def test_a_sparse_buffer_of_another_shape_is_refused_before_anything_changes(tmp_path):
    save(tmp_path, model=with_buffer(torch.eye(3).to_sparse()))
    model = with_buffer(torch.eye(2).to_sparse())
    weight = model.weight.clone()
    with pytest.raises(IncompleteCheckpointError, match=r"\[2, 2\] here, .* \[3, 3\] in"):
        load(tmp_path, model=model)
    assert torch.equal(model.weight, weight)


def test_untied_weights_are_refused_by_stages_that_tie_them(tmp_path, saved):
    model = Net(tied=True)
    layout = plan_stages(model, 2)
    parts = [split_model(copy.deepcopy(model), layout, rank, forward="own")[0] for rank in range(2)]
    with pytest.raises(IncompleteCheckpointError, match=r"tied to embed\.weight"):
        load(tmp_path, model=parts, layout=layout)


def test_a_tie_is_still_one_tensor_after_a_load(tmp_path):
    source, source_optimizer = trained(tied=True)
    save(tmp_path, model=source, optimizer=source_optimizer)
    model, optimizer = trained(seed=1, tied=True)
    load(tmp_path, model=model, optimizer=optimizer)
    assert model.head.weight is model.embed.weight
    assert_same(tensors_of(model, optimizer), tensors_of(source, source_optimizer))


def test_tensors_are_filled_in_place_whatever_their_strides(tmp_path):
    table = torch.arange(12.0).view(3, 4)
    save(tmp_path, model=with_buffer(table))
    memory = torch.zeros(4, 6)
    load(tmp_path, model=with_buffer(memory[:, ::2].t()))
    assert torch.equal(memory[:, ::2].t(), table) and not memory[:, 1::2].any()


def test_the_meta_device_is_refused_with_the_remedy(tmp_path, saved):
    for call, path in ((load, tmp_path), (save, tmp_path / "new")):
        with pytest.raises(ConfigError, match="materialize"):
            call(path, model=Net().to("meta"))


def wrap_layers(model, *wrappers):
    for wrapper in wrappers:
        model.layers = nn.ModuleList(map(wrapper, model.layers))
    return model


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "checkpointed": checkpoint_wrapper,
    "checkpointed inside": lambda model: compiled(wrap_layers(model, checkpoint_wrapper, compiled)),
    "compiled inside": lambda model: nn.DataParallel(wrap_layers(model, compiled, checkpoint_wrapper)),
}


@pytest.mark.parametrize("wrapper", list(WRAPPERS)[1:])
@pytest.mark.parametrize("side", ["save", "load"])
def test_wrappers_on_either_side_leave_the_names_alone(tmp_path, wrapper, side):
    pairs = trained(), trained(seed=1)
    counters = Counting("saved"), Counting(None)
    layers = [list(model.layers) for model, _ in pairs]
    for blocks, counter in zip(layers, counters, strict=True):
        blocks[0].counter = counter
    for call, (model, optimizer), blocks in zip((save, load), pairs, layers, strict=True):
        call(tmp_path, model=WRAPPERS[wrapper if call.__name__ == side else "plain"](model), optimizer=optimizer)
        model.layers = nn.ModuleList(blocks)
        del blocks[0].counter
    assert counters[1].state == "saved"
    assert_same(tensors_of(*pairs[1]), tensors_of(*pairs[0]))


def test_autograd_notices_that_a_load_changed_the_weights(tmp_path, saved):
    model = Net(seed=1)
    loss = model(torch.zeros(2, dtype=torch.long)).sum()
    load(tmp_path, model=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("exclude", [["head", "embed"], ["head.weight", "embed.weight"]])
def test_excluded_modules_keep_their_weights_and_optimizer_state_whatever_their_shape(tmp_path, saved, exclude):
    model, optimizer = trained(seed=1, vocabulary=9)
    own = {name: tensor for name, tensor in tensors_of(model, optimizer).items() if "layers" not in name}
    report = load(tmp_path, model=model, optimizer=optimizer, exclude=exclude)
    assert (report.missing, report.unexpected) == ([], [])
    assert_same(tensors_of(model, optimizer), tensors_of(*trained()) | own)


def test_an_excluded_module_may_be_absent_on_either_side_and_takes_no_namesake_with_it(tmp_path):
    save(tmp_path, model=Net(layers=12))
    load(tmp_path, model=Net(layers=11), exclude=["layers.11"])
    model = Net(seed=1, layers=13)
    own = {name: tensor for name, tensor in tensors_of(model).items() if name.startswith(("layers.1.", "layers.12."))}
    load(tmp_path, model=model, exclude=["layers.1", "layers.12"])
    assert_same(tensors_of(model), tensors_of(Net(layers=12)) | own)


def test_an_exclusion_that_matches_nothing_is_refused(tmp_path):
    save(tmp_path, model=Net(), extra={"data": {"at": 1}}, per_rank={"rng": 1})
    load(tmp_path, model=Net(), exclude=["optimizer", "data", "rng", "head"])
    with pytest.raises(ConfigError, match="exclude names optim,"):
        load(tmp_path, model=Net(), exclude=["optim"])


def test_extra_state_is_not_loaded_into_a_buffer_of_the_same_name(tmp_path):
    save(tmp_path, model=Net(), extra={"step": torch.tensor(7)})
    model = Net()
    model.register_buffer("step", torch.tensor(0))
    report = load(tmp_path, model=model, strict=False)
    assert (report.missing, report.extra["step"], model.step) == (["step"], 7, 0)


def with_backbone(seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({"model": nn.Linear(2, 2), "lm_head": nn.Linear(2, 2)})


@pytest.mark.parametrize(("exclude", "kept"), [("model", ("model.", "lm_head.")), ("model.", ("model.",))])
def test_a_child_called_model_is_excluded_with_a_dot_and_the_whole_model_without(tmp_path, exclude, kept):
    save(tmp_path, model=with_backbone(0))
    model = with_backbone(1)
    own = {name: tensor for name, tensor in tensors_of(model).items() if name.startswith(kept)}
    load(tmp_path, model=model, exclude=[exclude])
    assert_same(tensors_of(model), tensors_of(with_backbone(0)) | own)


def test_a_key_of_extra_that_is_named_like_a_role_is_excluded_with_a_dot(tmp_path):
    save(tmp_path, model=Net(), extra={"extra": 1, "step": 2})
    assert load(tmp_path, model=Net(), exclude=["extra."]).extra == {"step": 2}
    assert load(tmp_path, model=Net(), exclude=["extra"]).extra == {}


@pytest.mark.parametrize(
    "build", [lambda: nn.ModuleDict({"net": Net()}), lambda: Net(width=5)], ids=["names", "shapes"]
)
def test_a_lenient_load_that_matches_no_tensor_is_an_error(tmp_path, saved, build):
    with pytest.raises(IncompleteCheckpointError, match="none of this model's tensors"):
        load(tmp_path, model=build(), strict=False)


def test_extra_alone_can_be_read_with_any_model(tmp_path):
    save(tmp_path, model=Net(), extra={"step": 2})
    assert load(tmp_path, model=nn.Module(), strict=False).extra == {"step": 2}
    assert load(tmp_path, model=nn.Linear(1, 1), strict=False, exclude=["model"]).extra == {"step": 2}


def test_a_stage_may_be_all_new_if_another_stage_matches(tmp_path, saved):
    parts = [Net(seed=1), nn.ModuleDict({"classifier": nn.Linear(2, 2, bias=False)})]
    assert load(tmp_path, model=parts, strict=False).missing == ["classifier.weight"]
