import errno
import io
import zipfile

import fsspec
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import stagewise
from stagewise.checkpoint.format.builder import build_checkpoint
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.storage import local
from stagewise.errors import ConfigError, CorruptCheckpointError, IncompleteCheckpointError, StorageError
from stagewise.tools.export import export_to_file
from tests.unit.tools.samples import Toy, assert_same, flip_a_bit_of, full_state, stock_save, trained


@pytest.mark.parametrize("mmap", [False, True])
def test_the_file_loads_as_the_models_state_dict(save, tmp_path, mmap):
    model, _ = trained()
    for name, buffer in {"turned": torch.rand(3, 2).T, "count": torch.tensor(3), "none": torch.ones(0)}.items():
        model.register_buffer(name, buffer)
    export_to_file(save(model, tmp_path / "step"), tmp_path / "new" / "weights.pt")
    assert_same(torch.load(tmp_path / "new" / "weights.pt", weights_only=True, mmap=mmap), model.state_dict())
    assert zipfile.ZipFile(tmp_path / "new" / "weights.pt").testzip() is None


def test_all_state_is_nested_as_stock_conversion_nests_it(tmp_path):
    stock_save(full_state(*trained()) | {"step": 4}, tmp_path / "step")
    export_to_file(tmp_path / "step", tmp_path / "ours.pt", roles=list(Role))
    dcp_to_torch_save(tmp_path / "step", tmp_path / "stock.pt")
    ours, stock = torch.load(tmp_path / "ours.pt"), torch.load(tmp_path / "stock.pt")
    assert ours["optimizer"].pop("param_groups") == stock["optimizer"].pop("param_groups")
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_tied_weights_stay_one_tensor_in_the_new_dtype_and_urls_work(tmp_path):
    model, _ = trained(tied=True)
    stagewise.save(f"memory://{tmp_path.name}/step", model=model)
    export_to_file(f"memory://{tmp_path.name}/step", f"memory://{tmp_path.name}/w.pt", dtype=torch.bfloat16)
    loaded = torch.load(io.BytesIO(fsspec.filesystem("memory").cat(f"{tmp_path.name}/w.pt")))
    assert loaded["embed.weight"].data_ptr() == loaded["head.weight"].data_ptr()
    assert_same(loaded, model.bfloat16().state_dict())


def test_damage_leaves_no_file(save, tmp_path):
    model, _ = trained()
    flip_a_bit_of(model.head.weight, save(model, tmp_path / "step"))
    with pytest.raises(CorruptCheckpointError):
        export_to_file(tmp_path / "step", tmp_path / "weights.pt")
    assert [file.name for file in tmp_path.iterdir()] == ["step"]


def test_a_full_disk_is_explained_and_leaves_no_file(tmp_path, monkeypatch):
    def full(sink, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    stock_save(Toy().state_dict(), tmp_path / "step")
    monkeypatch.setattr(local._LocalSink, "write", full)
    with pytest.raises(StorageError, match="Free some space"):
        export_to_file(tmp_path / "step", tmp_path / "weights.pt")
    assert [file.name for file in tmp_path.iterdir()] == ["step"]


def test_nothing_is_written_over_and_lost_layers_are_not_passed_on(tmp_path):
    with build_checkpoint(tmp_path / "step", layout=stagewise.plan_stages(Toy(), 2)) as builder:
        for name, tensor in Toy().state_dict().items():
            if "layers.1." not in name:
                builder.add(name, tensor)
    (tmp_path / "mine.pt").write_text("mine")
    with pytest.raises(ConfigError, match="already exists"):
        export_to_file(tmp_path / "step", tmp_path / "mine.pt")
    with pytest.raises(IncompleteCheckpointError, match=r"layers\.1"):
        export_to_file(tmp_path / "step", tmp_path / "new.pt")
