"""DCP folders that Stagewise did not write: by DCP's other writers on two ranks, and by other libraries."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import stagewise
from stagewise.checkpoint.storage import open_store
from stagewise.huggingface.safetensors_files import SafetensorsFolder
from stagewise.tools.diff import diff_checkpoints
from stagewise.tools.export import export_to_file
from stagewise.tools.inspect import inspect_checkpoint
from stagewise.tools.verify import verify_checkpoint
from tests.integration.commands import on_ranks
from tests.unit.tools.samples import Toy, assert_same, snapshot, stock_save, trained

FIXTURES = Path(__file__).parents[2] / "fixtures" / "other-writers"


def assert_every_reader_gives(expected, path, scratch, model):
    result = verify_checkpoint(path)
    assert result.ok, result.findings
    assert inspect_checkpoint(path).parameters == sum(tensor.numel() for tensor in expected.values())
    assert diff_checkpoints(path, stock_save({"model": expected}, scratch / "stock"), only=["model"]).equal
    export_to_file(path, scratch / "out.pt")
    exported = torch.load(scratch / "out.pt")
    assert_same(dict(zip(expected, (find(exported, name) for name in expected), strict=True)), expected)
    report = stagewise.load(path, model=model)
    assert_same(model.state_dict(), expected)
    return report


def find(exported, name):
    inner = exported.get("model") or exported.get("state_dict") or exported
    return inner[name] if name in inner else inner[f"model.{name}"]


@pytest.mark.parametrize("writer", ["no collectives", "safetensors", "hugging face shards"])
def test_each_of_dcps_writers_is_read_and_resumed(ranks, tmp_path, writer):
    step = tmp_path / "run" / "step-3"
    ranks(2).run(on_ranks.save_sharded_with, writer, step)
    report = assert_every_reader_gives(trained()[0].state_dict(), step, tmp_path, Toy())
    assert report.extra == ({} if writer == "hugging face shards" else {"step": 3})
    with stagewise.Checkpointer(step.parent, model=Toy()) as checkpoints:
        assert checkpoints.resume().step == 3
    without_checksums = any("without CRCs" in line for line in verify_checkpoint(step).not_checked)
    assert without_checksums == (writer != "no collectives")
    data_file = max(step.iterdir(), key=lambda file: (file.suffix != ".metadata", file.name[0] != ".", file.name))
    data_file.write_bytes(data_file.read_bytes()[:-8])
    assert not verify_checkpoint(step).ok


def test_a_rank_that_never_wrote_its_metadata_is_named(ranks, tmp_path):
    ranks(2).run(on_ranks.save_sharded_with, "no collectives", tmp_path)
    (tmp_path / "__1.metadata").unlink()
    assert "no metadata of rank 1" in verify_checkpoint(tmp_path).findings[0].message


def test_renumbered_stages_that_saved_on_their_own_are_not_mixed_into_one_model(ranks, tmp_path):
    ranks(2).run(on_ranks.save_stages_without_collectives, tmp_path)
    (finding,) = verify_checkpoint(tmp_path).findings
    assert (finding.kind, finding.names[0]) == ("collision", "layers.0.mix.weight")
    with pytest.raises(stagewise.IncompleteCheckpointError, match="layers"):
        stagewise.load(tmp_path, model=Toy(2))


def test_shards_that_are_not_consolidated_are_not_taken_for_a_model(ranks, tmp_path):
    ranks(2).run(on_ranks.save_sharded_with, "hugging face shards", tmp_path)
    with pytest.raises(stagewise.ConfigError, match="Keep all its files"):
        SafetensorsFolder(open_store(tmp_path))
    assert "whole shape" in verify_checkpoint(tmp_path).warnings[0].message


def linear():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    model.load_state_dict({"0.weight": torch.arange(6.0).view(2, 3), "0.bias": torch.tensor([7.0, 8.0])})
    return model


@pytest.mark.parametrize("library", ["megatron-core", "olmo-core", "lightning"])
def test_another_librarys_checkpoint_is_read_without_the_library(tmp_path, library):
    fresh = torch.nn.Sequential(torch.nn.Linear(3, 2))
    assert_every_reader_gives(linear().state_dict(), FIXTURES / library, tmp_path, fresh)


@pytest.mark.parametrize("library", ["olmo-core", "lightning"])
def test_another_librarys_optimizer_state_is_restored(library):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    stagewise.load(FIXTURES / library, model=model, optimizer=optimizer)
    assert optimizer.param_groups[0]["momentum"] == 0.5
    assert torch.equal(optimizer.state[model[0].bias]["momentum_buffer"], torch.ones(2))


@pytest.mark.parametrize("change", ["json", "version", "places"])
def test_an_unknown_format_is_not_called_damaged_and_is_not_moved(tmp_path, change):
    stagewise.save(tmp_path / "step-1", model=Toy())
    step = stock_save(Toy().state_dict(), tmp_path / "step-2")
    metadata = dcp.FileSystemReader(step).read_metadata()
    if change == "version":
        metadata.version = "2.0.0"
    else:
        metadata.storage_data = dict.fromkeys(metadata.storage_data, "blob:1")
    (step / ".metadata").write_bytes(b'{"tensors": []}' if change == "json" else pickle.dumps(metadata))
    before = snapshot(step)
    with stagewise.Checkpointer(tmp_path, model=Toy()) as checkpoints:
        for read in (checkpoints.resume, lambda: verify_checkpoint(step)):
            with pytest.raises(stagewise.UnsupportedCheckpointError, match="unknown format"):
                read()
    assert snapshot(step) == before
