"""Stock DCP reads our folders in a process that cannot import Stagewise."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from stagewise import plan_stages, save, split_model
from tests.integration.checkpoint.parallel import pull
from tests.unit.checkpoint.models import Net, assert_same, tensors_of

READER = """
import sys
sys.modules["stagewise"] = None
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

metadata = dcp.FileSystemReader("step").read_metadata()
state = {
    name: torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else None
    for name, entry in metadata.state_dict_metadata.items()
}
dcp.load(state, checkpoint_id="step")
torch.save({"state": state, "modules": metadata.storage_meta.modules}, "loaded.pt")
dcp_to_torch_save("step", "converted.pt")
"""

DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64 int64 int32 int16 int8 uint8 uint16"


def model_with_odd_buffers():
    model = Net(tied=True)
    noise = torch.randint(256, (3, 16), dtype=torch.uint8)
    buffers = {f"as_{name}": noise.clone().view(getattr(torch, name)) for name in DTYPES.split()}
    grid = torch.randn(4, 6)
    buffers |= {"flags": grid > 0, "scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "transposed": grid.t()}
    buffers |= {"strided": grid[1:, ::2], "expanded": grid[0].expand(3, 6), "blocks": torch.randn(600_001)}
    buffers["conjugate"] = grid.view(torch.complex64).conj()
    for name, tensor in buffers.items():
        model.layers[3].register_buffer(name, tensor)
    return model


def save_stage(path):
    model = model_with_odd_buffers()
    layout = plan_stages(model, 2, modules=[["embed", "layers.0", "layers.1"], ["layers.2", "layers.3", "head"]])
    (part,) = split_model(model, layout, dist.get_rank())
    optimizer = torch.optim.AdamW(part.parameters(), lr=0.25)
    pull(part, optimizer)
    save(path, model=part, optimizer=optimizer, layout=layout, extra={"train_state": {"step": 1}})


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    ranks(2).run(save_stage, folder / "step")
    subprocess.run([sys.executable, "-W", "ignore", "-c", READER], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def expected():
    model = model_with_odd_buffers()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
    pull(model, optimizer)
    return tensors_of(model, optimizer)


def tensors_in(state):
    return {name: value for name, value in state.items() if torch.is_tensor(value)}


def test_dcp_load_finds_every_tensor_of_the_unsplit_model_bit_for_bit(folder, expected):
    state = torch.load(folder / "loaded.pt")["state"]
    assert_same(tensors_in(state), expected)
    assert (state["train_state.step"], state["optimizer.param_groups.head.weight.lr"]) == (1, 0.25)


def test_dcp_to_torch_save_converts_all_of_it(folder, expected):
    state = torch.load(folder / "converted.pt")
    assert_same(tensors_in(state | {f"optimizer.{name}": v for name, v in state["optimizer"].items()}), expected)
    assert state["train_state"] == {"step": 1}


def test_the_layout_stands_in_dcps_metadata(folder):
    (summary,) = torch.load(folder / "loaded.pt")["modules"]
    facts = json.loads(summary)["stagewise"]
    assert facts["layout"]["stages"] == [
        {"index": 0, "rank": 0, "modules": ["embed", "layers.0", "layers.1"]},
        {"index": 1, "rank": 1, "modules": ["layers.2", "layers.3", "head"]},
    ]
    assert facts["ties"] == [["embed.weight", "head.weight"]]
