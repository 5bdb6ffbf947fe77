"""The writer and the reader in a user's own DCP code, with nothing else of Stagewise. Stock DCP is the oracle."""

import dataclasses
import errno
import os
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from stagewise import AtomicStorageWriter, ConfigError, VerifiedStorageReader
from tests.unit.reliability.runs import assert_tidy, flipped

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state(seed):
    torch.manual_seed(seed)
    return {
        "model": {"a.weight": torch.randn(5, 7).T, "b": torch.randn(3).bfloat16(), "empty": torch.zeros(0, 2)},
        "optimizer": {"state": {"a.weight": {"step": torch.tensor(float(seed))}}, "param_groups": [{"lr": seed}]},
        "things": [{"x": torch.randn(2)}, {"y": torch.randn(2)}],
        "share": Fraction(seed, 7),
    }


def assert_equal(found, expected):
    assert found.pop("share") == expected.pop("share")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def loaded(reader):
    found = state(99)
    dcp.load(found, storage_reader=reader)
    return found


def failure_of(call):
    with pytest.raises(dcp.CheckpointException) as caught:
        call()
    ((error, _),) = caught.value.failures.values()
    return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (AtomicStorageWriter, VerifiedStorageReader),
        (AtomicStorageWriter, dcp.FileSystemReader),
        (dcp.FileSystemWriter, VerifiedStorageReader),
    ],
)
def test_each_works_with_the_other_and_with_dcps_own(tmp_path, writer, reader):
    dcp.save(state(1), storage_writer=writer(tmp_path))
    assert_equal(loaded(reader(tmp_path)), state(1))


def test_the_metadata_and_the_nesting_are_those_of_stock_dcp(tmp_path):
    ours = dcp.save(state(1), storage_writer=AtomicStorageWriter(tmp_path / "ours"))
    dcp.save(state(1), checkpoint_id=tmp_path / "stock")
    stock = dcp.FileSystemReader(tmp_path / "stock").read_metadata()
    read = VerifiedStorageReader(tmp_path / "ours").read_metadata()
    for described in stock.state_dict_metadata.values():
        if getattr(getattr(described, "properties", None), "strides", None) is not None:
            described.properties.strides = None  # torch 2.16 notes the saved tensor's. We store every one row-major.
    assert read.state_dict_metadata == stock.state_dict_metadata
    assert read.planner_data == stock.planner_data
    assert read.storage_data.keys() == ours.storage_data.keys() == stock.storage_data.keys()
    dcp_to_torch_save(tmp_path / "ours", tmp_path / "whole.pt")
    assert_equal(torch.load(tmp_path / "whole.pt", weights_only=False), state(1))


def test_async_save_and_urls_and_checkpoint_id(tmp_path):
    writer, url = AtomicStorageWriter(tmp_path / "unused"), f"memory://{tmp_path.name}/step"
    dcp.async_save(state(1), storage_writer=writer, checkpoint_id=url, no_dist=True).result()
    assert_equal(loaded(VerifiedStorageReader(url)), state(1))
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize("folders", ["abc", "aaa"])
def test_a_planner_that_caches_its_plan_gets_each_save_committed(tmp_path, folders):
    planner = type(f"Planner_{folders}", (dcp.DefaultSavePlanner,), {})  # The cache goes by class name.
    for seed, folder in enumerate(folders):
        writer = AtomicStorageWriter(tmp_path / folder)
        dcp.save(state(seed), storage_writer=writer, planner=planner(enable_plan_caching=True))
        assert_equal(loaded(VerifiedStorageReader(tmp_path / folder)), state(seed))
        assert_tidy(tmp_path / folder)


def test_a_flipped_bit_is_refused_in_every_part_of_every_file(tmp_path, caplog):
    dcp.save(state(1), storage_writer=AtomicStorageWriter(tmp_path))
    index = VerifiedStorageReader(tmp_path).read_metadata().storage_data
    (empty,) = [place for key, place in index.items() if key.fqn == "model.empty"]
    for path in tmp_path.glob("[!.]*"):  # Only stock DCP reads .metadata.
        raw = path.read_bytes()
        for byte in range(40, len(raw), len(raw) // 23):
            if path.suffix == ".distcp" and 0 <= byte - empty.offset < empty.length:
                continue  # Nothing is read for a tensor without elements.
            path.write_bytes(flipped(raw, 8 * byte))
            caplog.clear()  # torch 2.11 drops the reason why metadata could not be read, so it is logged too.
            failure = failure_of(lambda: loaded(VerifiedStorageReader(tmp_path)))
            assert "checksum" in failure + caplog.text, (path.name, byte)
        path.write_bytes(raw)


@pytest.mark.parametrize("failing_sync", range(1, 8))
def test_a_save_that_fails_at_any_write_leaves_the_checkpoint_that_was_there(tmp_path, monkeypatch, failing_sync):
    dcp.save(state(1), storage_writer=AtomicStorageWriter(tmp_path))
    calls = iter(range(1, 1000))

    def fsync(_):
        if next(calls) >= failing_sync:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space" in failure_of(lambda: dcp.save(state(2), storage_writer=AtomicStorageWriter(tmp_path)))
    assert_equal(loaded(VerifiedStorageReader(tmp_path)), state(1))
    dcp.save(state(3), storage_writer=AtomicStorageWriter(tmp_path))
    assert_tidy(tmp_path)


def test_a_quantized_subclass_is_stored_as_itself(tmp_path):
    from torchao.optim.subclass_8bit import OptimState8bit

    saved, found = OptimState8bit.zeros((2, 256)), OptimState8bit.zeros((2, 256))
    saved.copy_(torch.randn(2, 256))
    dcp.save({"moment": saved}, storage_writer=AtomicStorageWriter(tmp_path))
    dcp.load({"moment": found}, storage_reader=VerifiedStorageReader(tmp_path))
    assert torch.equal(found.codes, saved.codes) and torch.equal(found.scale, saved.scale)


class PlannerWithOwnData(dcp.DefaultSavePlanner):
    def create_global_plan(self, all_plans):
        plans, metadata = super().create_global_plan(all_plans)
        return plans, dataclasses.replace(metadata, planner_data={"version": 3})


def test_a_planners_own_data_is_refused_and_not_dropped(tmp_path):
    options = {"storage_writer": AtomicStorageWriter(tmp_path / "step"), "planner": PlannerWithOwnData()}
    assert "planner_data" in failure_of(lambda: dcp.save(state(1), **options))
    assert not (tmp_path / "step").exists()


def test_a_save_without_collectives_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="use_collectives"):
        dcp.save(state(1), storage_writer=AtomicStorageWriter(tmp_path), use_collectives=False)
