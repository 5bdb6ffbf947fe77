"""What format 2 keeps between saves must never go stale, and what it limits is refused before any data is written."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import MetadataIndex

import stagewise
from stagewise.checkpoint.format import manifest
from stagewise.checkpoint.format.builder import build_checkpoint
from stagewise.checkpoint.format.data_file import DataFile
from stagewise.checkpoint.format.index import Chunk, Contents, Entry, Role
from stagewise.checkpoint.format.index_parts import Part
from stagewise.checkpoint.format.sharded_index import encoder, reader
from stagewise.checkpoint.format.sharded_index.footer import written_file
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.tools.verify import verify_checkpoint
from tests.unit.reliability.runs import flipped

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_stock_dcp_and_we_read_each_of_a_series_of_saves_that_differ_in_their_own_ways(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    series = [
        {"note": "a", "tensor": torch.ones(2)},
        {"note": "b", "tensor": torch.zeros(2)},
        {"note": "longer" * 100, "tensor": torch.ones(2)},
        {"note": "a", "tensor": torch.ones(2, dtype=torch.int32)},
        {"note": "a", "tensor": torch.ones(5)},
        {"tensor": torch.ones(5), "note": "a"},
        {"note": "a", "other é": torch.tensor(3), "empty": torch.ones(0, 2)},
    ]
    for number, extra in enumerate(series):
        model[0].bias.requires_grad_(number % 4 != 1)  # It moves to a file of its own, and back.
        nn.init.constant_(model[0].weight, number)
        stagewise.save(tmp_path / f"step-{number}", model=model, extra=extra)
        dcp_to_torch_save(tmp_path / f"step-{number}", tmp_path / "whole.pt")
        with StoredCheckpoint(tmp_path / f"step-{number}") as stored:
            ours = {name: stored.read(name) for name in stored.contents.entries}
        for found in (ours, torch.load(tmp_path / "whole.pt")):
            expected = model.state_dict() | extra
            assert found.pop("note") == expected.pop("note")
            torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("offset", [(1 << 31) - 1, 1 << 31, 1 << 45])
def test_metadata_has_the_places_of_chunks_far_into_a_file(offset):
    chunks = [Chunk((0,), (4,), "file", 0, offset), Chunk((4,), (4,), "file", offset, 255)]
    file = written_file(0, "file", ["weight", "weight"], chunks, Part(0, 0, ""))
    contents = Contents({"weight": Entry(Role.MODEL, torch.float32, (8,), ())})
    places = pickle.loads(encoder.IndexEncoder().encode(contents, {}, [file]).metadata).storage_data
    found = [places[MetadataIndex("weight", chunk.offsets)] for chunk in chunks]
    assert [(p.relative_path, p.offset, p.length) for p in found] == [("file", 0, offset), ("file", offset, 255)]


def test_a_reader_needs_only_its_own_pages_and_verify_reads_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "PAGE_ITEMS", 1)
    monkeypatch.setattr(reader, "_READ_WHOLE_BYTES", 0)
    with build_checkpoint(tmp_path) as builder:
        builder.add("a.weight", torch.ones(3))
        builder.add("b.weight", torch.ones(77))
    (index,) = tmp_path.glob("__index.*")
    raw = index.read_bytes()
    index.write_bytes(flipped(raw, 8 * raw.index(b"[77]")))
    with StoredCheckpoint(tmp_path) as stored:
        assert torch.equal(stored.read("a.weight"), torch.ones(3))
        with pytest.raises(stagewise.CorruptCheckpointError, match=r"__index.* fails its checksum"):
            stored.read("b.weight")
    assert [finding.kind for finding in verify_checkpoint(tmp_path).findings] == ["index"]


@pytest.mark.parametrize("writer", ["save", "atomic", "builder"])
def test_a_manifest_over_the_limit_is_refused_before_any_data_is_written(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    monkeypatch.delattr(DataFile, "add_tensor")
    model, folder, details = nn.Linear(2, 2), tmp_path / "step", {"note": "x" * 1000}
    with pytest.raises((stagewise.UnsupportedCheckpointError, dcp.CheckpointException), match="the limit is"):
        if writer == "save":
            stagewise.save(folder, model=model, details=details)
        elif writer == "atomic":
            dcp.save(model.state_dict(), storage_writer=stagewise.AtomicStorageWriter(folder, details=details))
        else:
            with build_checkpoint(folder, details=details) as builder:
                builder.add("weight", model.weight)
    assert not folder.exists()


def test_an_index_and_metadata_over_that_limit_are_saved_replaced_and_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    model, extra = nn.Linear(2, 2), {f"value{number}": number for number in range(100)}
    for _ in range(2):
        stagewise.save(tmp_path, model=model, extra=extra)
    assert min(path.stat().st_size for path in (tmp_path / ".metadata", *tmp_path.glob("__index.*"))) > 1000
    assert stagewise.load(tmp_path, model=model).extra == extra
    (tmp_path / "stagewise.json").unlink()
    with pytest.raises(stagewise.CorruptCheckpointError, match=r"stagewise\.json is missing"):
        stagewise.load(tmp_path, model=model)
