"""Tensor subclasses come back as themselves, bit for bit, or are refused at the save."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchao.optim
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.testing._internal.two_tensor import TwoTensor
from torchao.float8.float8_training_tensor import LinearMMConfig
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

from stagewise import (
    AtomicStorageWriter,
    Checkpointer,
    ConfigError,
    IncompleteCheckpointError,
    KeyCollisionError,
    UnsupportedCheckpointError,
    VerifiedStorageReader,
    load,
    plan_stages,
    save,
    split_model,
)
from stagewise.tools.diff import diff_checkpoints
from stagewise.tools.export import export_to_file
from stagewise.tools.export_hf import export_pretrained
from stagewise.tools.verify import verify_checkpoint
from tests.unit.checkpoint.models import Net
from tests.unit.checkpoint.subclasses import Scaled, Sealed, Tagged, contents, contents_of, with_weight
from tests.unit.tools.test_repair import repair

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def uncompiled():
    """torchao compiles each optimizer step, which takes many seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield


def quantized(weight, config=Int8WeightOnlyConfig):
    layer = nn.Linear(*weight.shape[::-1])
    layer.weight.data = weight
    quantize_(layer, config())
    return layer.weight.detach()


SUBCLASSES = {
    "int8": quantized,
    "int8 with activations": lambda weight: quantized(weight, Int8DynamicActivationInt8WeightConfig),
    "nf4": lambda weight: to_nf4(weight, 32, 16),
    "float scale": Scaled.of,
    "nested": lambda weight: TwoTensor(Scaled.of(weight), Scaled.of(weight * 2)),
}


def low_bit(name, seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Linear(128, 128, dtype=dtype)
    return model, getattr(torchao.optim, name)(model.parameters(), lr=0.01 + seed)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        batch = torch.randn(4, 128, generator=torch.Generator().manual_seed(step))
        model(batch.to(model.bias.dtype)).square().mean().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_low_bit_optimizer_resumes_bit_for_bit(tmp_path, name, dtype):
    model, optimizer = train(*low_bit(name, 0, dtype), range(3))
    with Checkpointer(tmp_path, model=model, optimizer=optimizer, background=True) as run:
        run.save(3)
        train(model, optimizer, range(3, 6))
    for earlier_steps in (0, 1):
        other, its_optimizer = train(*low_bit(name, 1, dtype), range(earlier_steps))
        load(tmp_path / "step-3", model=other, optimizer=its_optimizer)
        assert contents_of(*train(other, its_optimizer, range(3, 6))) == contents_of(model, optimizer)


def test_a_low_bit_optimizer_resumes_from_stock_dcp(tmp_path):
    model, optimizer = train(*low_bit("AdamW8bit", 0), range(3))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    other, its_optimizer = low_bit("AdamW8bit", 1)
    load(tmp_path, model=other, optimizer=its_optimizer)
    assert contents_of(*train(other, its_optimizer, [3])) == contents_of(*train(model, optimizer, [3]))


def test_low_bit_state_is_not_handed_to_torchs_own_optimizer(tmp_path):
    model, optimizer = train(*low_bit("AdamW8bit", 0), range(1))
    save(tmp_path, model=model, optimizer=optimizer)
    with pytest.raises(IncompleteCheckpointError, match="exp_avg is a OptimState8bit in the checkpoint, and AdamW"):
        load(tmp_path, model=model, optimizer=torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize("name", SUBCLASSES)
def test_a_quantized_weight_is_loaded_in_place(tmp_path, name):
    source, model = with_weight(SUBCLASSES[name], 0), with_weight(SUBCLASSES[name], 1)
    weight = model[0].weight
    save(tmp_path, model=source)
    report = load(tmp_path, model=model)
    assert model[0].weight is weight and (report.unexpected, report.cast, report.extra) == ([], [], {})
    assert contents_of(model) == contents_of(source)


@pytest.mark.parametrize("argument", ["extra", "per_rank"])
@pytest.mark.parametrize("name", SUBCLASSES)
def test_a_subclass_comes_back_from_extra(tmp_path, name, argument):
    tensor = SUBCLASSES[name](torch.randn(32, 32))
    save(tmp_path, model=Net(), **{argument: {"top": tensor, "teacher": {"0.weight": tensor}, "left out": tensor}})
    found = getattr(load(tmp_path, model=Net(), exclude=["left out"]), argument)
    assert (list(found), list(found["teacher"])) == (["top", "teacher"], ["0.weight"])
    assert contents(found["top"]) == contents(found["teacher"]["0.weight"]) == contents(tensor)


def test_a_subclass_that_only_adds_attributes_keeps_them(tmp_path):
    tensor = torch.arange(3).as_subclass(Tagged)
    tensor.unit = "tokens"
    save(tmp_path, model=Net(), extra={"count": tensor})
    found = load(tmp_path, model=Net()).extra["count"]
    assert (type(found), found.unit, found.tolist()) == (Tagged, "tokens", [0, 1, 2])


@pytest.mark.parametrize("scale", [float, torch.tensor])
def test_a_weight_whose_class_adds_a_scale_gets_it_back(tmp_path, scale):
    source, model = nn.Module(), nn.Module()
    for module, value in ((source, 1.0000001), (model, 1.0)):
        module.register_buffer("table", torch.randn(3).as_subclass(Tagged))
        module.table.scale = scale(value)
    save(tmp_path, model=source)
    load(tmp_path, model=model)
    assert model.table.tolist() == source.table.tolist() and model.table.scale == source.table.scale


@pytest.mark.parametrize("writer", [AtomicStorageWriter, dcp.FileSystemWriter])
@pytest.mark.parametrize("name", ["int8", "nf4"])
def test_a_subclass_that_dcps_own_planner_saved_is_kept_as_stock_dcp_keeps_it(tmp_path, writer, name):
    source = with_weight(SUBCLASSES[name], 0)
    dcp.save(source.state_dict(), storage_writer=writer(tmp_path))
    assert verify_checkpoint(tmp_path).ok
    models = [with_weight(SUBCLASSES[name], 1) for _ in range(3)]
    load(tmp_path, model=models[0])
    dcp.load(models[1].state_dict(), storage_reader=VerifiedStorageReader(tmp_path))
    dcp.load(models[2].state_dict(), storage_reader=dcp.FileSystemReader(tmp_path))
    assert [contents_of(model) for model in models] == [contents_of(source)] * 3


@pytest.mark.parametrize(
    ("tensor", "kind"), [(Sealed.of(torch.ones(2)), "Sealed"), (Scaled(torch.ones(2).char(), object()), "Scaled")],
    ids=["no protocol", "opaque context"],
)  # fmt: skip
@pytest.mark.parametrize("place", ["model", "optimizer", "extra", "list"])
def test_a_subclass_that_cannot_be_kept_is_refused_by_key_and_class(tmp_path, tensor, kind, place):
    model = nn.Linear(1, 2)
    optimizer = torch.optim.SGD(model.parameters())
    if place == "model":
        model.register_buffer("table", tensor)
    elif place == "optimizer":
        optimizer.state[model.bias]["table"] = tensor
    extra = {"extra": {"table": tensor}, "list": {"table": [tensor]}}.get(place)
    with pytest.raises(ConfigError, match=f"table .*{kind}"):
        save(tmp_path, model=model, optimizer=optimizer, extra=extra)
    assert not (tmp_path / ".metadata").exists()


def test_a_class_that_the_program_lacks_is_named(tmp_path, monkeypatch):
    save(tmp_path, model=Net(), extra={"table": Scaled.of(torch.ones(2))})
    monkeypatch.setattr(Scaled, "__module__", "elsewhere")
    with pytest.raises(UnsupportedCheckpointError, match=r"table .* has not imported .*\.Scaled"):
        load(tmp_path, model=Net())


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (quantized, torch.clone, "a plain tensor here, a Int8Tensor in the checkpoint"),
        (torch.clone, quantized, "a Int8Tensor here, a plain tensor in the checkpoint"),
        (quantized, SUBCLASSES["nf4"], "a NF4Tensor .* here, a Int8Tensor"),
        (quantized, SUBCLASSES["int8 with activations"], "its settings are"),
        (SUBCLASSES["nf4"], lambda weight: to_nf4(weight, 64, 16), "its quantization_factor is"),
    ],
)
def test_another_quantization_is_refused_before_anything_changes(tmp_path, saved, live, message):
    save(tmp_path, model=with_weight(saved, 0))
    model = with_weight(live, 1)
    before = contents_of(model)
    with pytest.raises(IncompleteCheckpointError, match=rf"0\.weight: {message}"):
        load(tmp_path, model=model)
    assert contents_of(model) == before


def test_a_subclass_that_can_quantize_plain_weights_does_so_and_it_is_reported(tmp_path):
    source, model = with_weight(torch.clone, 0), with_weight(SUBCLASSES["nf4"], 1)
    expected = with_weight(SUBCLASSES["nf4"], 2)
    expected.load_state_dict(source.state_dict())
    save(tmp_path, model=source)
    assert load(tmp_path, model=model).cast == ["0.weight"]
    assert contents_of(model) == contents_of(expected)


def test_the_weights_of_float8_training_are_stored_as_plain_ones(tmp_path):
    def wrapped(weight):
        return WeightWithDynamicFloat8CastTensor(weight, LinearMMConfig(), torch.float8_e4m3fn, torch.tensor(2.0))

    save(tmp_path, model=with_weight(wrapped, 0))
    plain, float8 = with_weight(torch.clone, 1), with_weight(wrapped, 1)
    assert load(tmp_path, model=plain).cast == load(tmp_path, model=float8).cast == []
    assert contents(plain[0].weight) == contents(float8[0].weight._tensor)
    assert contents_of(plain) == contents_of(with_weight(torch.clone, 0))


def quantized_net(seed, tied):
    model = Net(seed, width=8, hidden=8, vocabulary=8)
    quantize_(model, Int8WeightOnlyConfig())
    if tied:
        model.layers[0].down.weight = model.layers[0].up.weight
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_quantized_stages_pass_the_audit_and_the_tools(tmp_path, tied):
    source, step = quantized_net(0, tied), tmp_path / "step"
    layout = plan_stages(source, 2)
    parts = [split_model(copy.deepcopy(source), layout, rank, forward="own")[0] for rank in range(2)]
    save(step, model=parts, layout=layout)
    model = quantized_net(1, tied)
    load(step, model=model)
    assert contents_of(model) == contents_of(source)

    verified = verify_checkpoint(step)
    assert verified.ok and not verified.warnings and "not plain data" not in str(verified.not_checked)
    save(tmp_path / "again", model=model)
    assert diff_checkpoints(step, tmp_path / "again").equal
    export_to_file(step, tmp_path / "model.pt")
    exported = torch.load(tmp_path / "model.pt")
    assert {name: contents(tensor) for name, tensor in exported.items()} == contents_of(source)
    with pytest.raises(ConfigError, match=r"head\.weight.* are quantized"):
        export_pretrained(step, tmp_path / "pretrained")


def test_renumbered_quantized_stages_are_refused_and_then_repaired(tmp_path):
    source = quantized_net(0, tied=False)
    first = nn.ModuleDict({"embed": source.embed, "layers": source.layers[:1]})
    second = nn.ModuleDict({"layers": source.layers[1:], "head": source.head})
    with pytest.raises(KeyCollisionError):
        save(tmp_path / "step-3", model=[first, second])
    model = quantized_net(1, tied=False)
    load(repair(tmp_path / "step_3.rescue", tmp_path / "step-3"), model=model)
    assert contents_of(model) == contents_of(source)


@pytest.mark.parametrize("rename", [{"old.": "new."}, lambda key: {"old.weight": "new.weight"}.get(key, "new.bias")])
def test_subclasses_follow_a_renamed_key(tmp_path, rename):
    source, optimizer = train(*low_bit("AdamW8bit", 0), range(1))
    save(tmp_path / "state", model=nn.ModuleDict({"old": source}), optimizer=optimizer)
    model, its_optimizer = low_bit("AdamW8bit", 1)
    load(tmp_path / "state", model=nn.ModuleDict({"new": model}), optimizer=its_optimizer, rename=rename)
    assert contents_of(model, its_optimizer) == contents_of(source, optimizer)

    source, model = (with_weight(quantized, seed)[0] for seed in range(2))
    save(tmp_path / "weights", model=nn.ModuleDict({"old": source}))
    load(tmp_path / "weights", model=nn.ModuleDict({"new": model}), rename=rename)
    assert contents_of(model) == contents_of(source)


def test_untied_quantized_weights_are_refused_by_a_tied_model(tmp_path):
    save(tmp_path, model=quantized_net(0, tied=False))
    with pytest.raises(IncompleteCheckpointError, match="tied to"):
        load(tmp_path, model=quantized_net(1, tied=True))


def test_stock_dcp_reads_the_inner_tensors_and_meets_no_class_of_torchao(tmp_path):
    model = with_weight(SUBCLASSES["nf4"], 0)
    save(tmp_path / "step", model=model)
    dcp_to_torch_save(tmp_path / "step", tmp_path / "file.pt")
    found = torch.load(tmp_path / "file.pt", weights_only=False)
    assert torch.equal(found["0.weight.__shard0__.quantized_data"], model[0].weight.quantized_data)
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "file.pt") == ["types.SimpleNamespace"]
