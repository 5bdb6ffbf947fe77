"""What is neither a weight nor optimizer state comes back as it was given."""

import argparse
import array
import datetime
import enum
import random
import sys
import time
import types
import uuid
import zoneinfo
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from stagewise import Checkpointer, ConfigError, KeyCollisionError, UnsupportedCheckpointError, load, save
from stagewise.checkpoint.state.fingerprint import fingerprint
from stagewise.tools.diff import diff_checkpoints
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, trained
from tests.unit.checkpoint.test_audit import Counting

Best = namedtuple("Best", "step loss")
Phase = enum.Enum("Phase", "WARMUP DECAY")
Done = enum.Flag("Done", "EVAL EXPORT")


class Opaque:
    pass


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
    "history": defaultdict(list, loss=[1.5]),
    "collections": [deque([1, 2], maxlen=3), defaultdict(Counter, a=Counter("ab")), defaultdict(int), ChainMap({1: 2})],
    "builtins": [range(1, 9, 2), slice(3), frozenset({1}), bytearray(b"a"), 2j, array.array("d", [1.5])],
    "clock": [datetime.datetime(2025, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(3), time.gmtime(0)],
    "calendar": [datetime.date(2025, 1, 2), datetime.time(3, 4, tzinfo=zoneinfo.ZoneInfo("UTC"))],
    "config": argparse.Namespace(out=Path("/a"), id=uuid.UUID(int=5), inner=types.SimpleNamespace(a=Decimal("0.1"))),
    "own": [Best(3, Fraction(1, 3)), Phase.DECAY, Done.EVAL | Done.EXPORT],
    "keys of a class": {np.str_("a"): 1},
    "numpy times": [np.datetime64("2025-01-02"), np.arange(2).astype("m8[ms]"), np.dtype("f2"), np.bool_(True)],
    "records": np.array([(1, [2.0, 3.0])], dtype=[("step", "i4"), ("losses", "f8", 2)]),
    "torch results": [torch.arange(4.0).max(0), torch.device("cuda:1"), torch.ones(1, requires_grad=True)],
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


@pytest.mark.parametrize(
    "extra", [[1], {1: 2}, {"call": lambda: 0}, {"object": Opaque()}, {"counts": defaultdict(lambda: 0)}]
)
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


def round_trip(folder, background=False, **extra):
    with Checkpointer(folder, model=Net(), background=background) as run:
        run.save(1, extra=extra)
    return load(folder / "step-1", model=Net()).extra


def test_stock_dcp_reads_the_same_values(tmp_path):
    save(tmp_path / "step", model=Net(), extra=VALUES)
    dcp_to_torch_save(tmp_path / "step", tmp_path / "file.pt")
    found = torch.load(tmp_path / "file.pt", weights_only=False)
    assert repr({key: found[key] for key in VALUES}) == repr(VALUES)


def test_ranks_can_compare_every_kind_of_value(tmp_path):
    assert fingerprint(round_trip(tmp_path, **VALUES)) == fingerprint(VALUES)


def test_diff_compares_every_kind_of_value_by_its_contents(tmp_path):
    for name, seed in (("one", 0), ("same", 0), ("other", 1)):
        changing = {"rng": random.Random(seed), "window": deque([torch.full((2,), seed)])}
        save(tmp_path / name, model=Net(), extra=VALUES | changing)
    assert diff_checkpoints(tmp_path / "one", tmp_path / "same").equal
    assert {found.name for found in diff_checkpoints(tmp_path / "one", tmp_path / "other").different} == {*changing}


def test_torchs_version_still_compares_as_a_version(tmp_path):
    version = round_trip(tmp_path, version=torch.__version__)["version"]
    assert version == torch.__version__ and version > "2.9"


GENERATORS = {
    "random": (random.Random, lambda rng: rng.gauss(0, 1)),
    "numpy": (np.random.default_rng, lambda rng: (rng.random(), rng.spawn(1)[0].random())),
    "philox": (lambda: np.random.Generator(np.random.Philox()), lambda rng: rng.random()),
    "legacy numpy": (np.random.RandomState, lambda rng: rng.randn()),
    "torch": (torch.Generator, lambda rng: torch.rand((), generator=rng).item()),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_random_generator_goes_on_where_it_was(tmp_path, name):
    build, draw = GENERATORS[name]
    draw(generator := build())
    assert draw(round_trip(tmp_path, rng=generator)["rng"]) == draw(generator)


def test_losses_that_require_grad_are_saved_in_the_background(tmp_path):
    loss = torch.ones(2, requires_grad=True).sum()
    found = round_trip(tmp_path, background=True, loss=loss, losses=[loss], window=deque([loss * 2]))
    assert [found["loss"], found["losses"], found["window"]] == [2, [2], deque([4])]


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda inner: {"a": inner}, lambda inner: [inner]], ids=["dict", "list"])
def test_nesting_round_trips_up_to_its_limit(tmp_path, wrap):
    deepest = nested(256, wrap)
    assert round_trip(tmp_path, background=True, deep=deepest) == {"deep": deepest}
    assert fingerprint(deepest) != fingerprint(nested(255, wrap))
    with pytest.raises(ConfigError, match=r"extra\['deep'\] is nested more than 256"):
        save(tmp_path / "deeper", model=Net(), extra={"deep": wrap(deepest)})


def test_a_dict_that_contains_itself_is_refused(tmp_path):
    state = {}
    state["one"] = state["two"] = state
    with pytest.raises(ConfigError, match="contains itself"):
        save(tmp_path, model=Net(), extra=state)


@pytest.mark.parametrize(("tables", "keys"), [(1, 5000), (50, 100)])
def test_a_big_table_takes_little_more_room_than_its_contents(tmp_path, tables, keys):
    seen = {f"source {table}": {f"document {key}": key for key in range(keys)} for table in range(tables)}
    assert repr(round_trip(tmp_path, seen=seen)["seen"]) == repr(seen)
    assert sum(file.stat().st_size for file in (tmp_path / "step-1").iterdir()) < 60 * tables * keys


@pytest.mark.parametrize("argument", ["extra", "per_rank"])
def test_a_big_table_may_be_the_argument_itself(tmp_path, argument):
    seen = {f"document {key}": key for key in range(5000)} | {"nested": {"a": [1]}}
    save(tmp_path, model=Net(), **{argument: seen})
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 60 * len(seen)
    del seen["document 7"]
    assert getattr(load(tmp_path, model=Net(), exclude=["document 7"]), argument) == seen


def test_an_enum_that_the_program_has_not_imported_is_not_imported_for_it(tmp_path, monkeypatch):
    save(tmp_path, model=Net(), extra={"phase": Phase.DECAY})
    monkeypatch.delitem(sys.modules, __name__)
    with pytest.raises(UnsupportedCheckpointError, match=r"test_values\.Phase.* import it first"):
        load(tmp_path, model=Net())
    assert __name__ not in sys.modules


@pytest.mark.parametrize("lazy", [lambda: nn.LazyLinear(2), lambda: nn.LazyBatchNorm1d(affine=False)])
def test_a_lazy_module_is_refused_by_name_until_its_first_forward(tmp_path, lazy):
    model, fresh = nn.Sequential(lazy()), nn.Sequential(lazy())
    with pytest.raises(ConfigError, match=r"0\.(weight|running_var) of a lazy module"):
        save(tmp_path, model=model)
    model(torch.ones(2, 3))
    save(tmp_path, model=model)
    with pytest.raises(ConfigError, match=r"0\.(weight|running_var) of a lazy module"):
        load(tmp_path, model=fresh)
