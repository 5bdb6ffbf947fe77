"""A small model, split as people split it by hand, and saved and loaded with stock DCP only."""

import copy
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4, bias=False)
        self.norm = nn.RMSNorm(4)

    def forward(self, x):
        return x + self.mix(self.norm(x))


class Toy(nn.Module):
    def __init__(self, layers=4, tied=False):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.norm = nn.RMSNorm(4)
        self.head = nn.Linear(4, 10, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def trained(layers=4, tied=False):
    """A model and its optimizer after one step, so that no two tensors are equal."""
    torch.manual_seed(0)
    model = Toy(layers, tied)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1.0)
    model(torch.arange(10)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def stage_of(model, optimizer, layers, first, last):
    """A stage that holds `layers` and numbers them from 0, with an optimizer of its own."""
    stage = copy.copy(model)
    stage._modules = dict(model._modules)
    stage.layers = nn.ModuleList(model.layers[number] for number in layers)
    if not first:
        stage.embed = None
    if not last:
        stage.norm = stage.head = None
    own = torch.optim.AdamW(stage.parameters(), lr=0.1, eps=1.0)
    own.state.update({parameter: optimizer.state[parameter] for parameter in stage.parameters()})
    return stage, own


def stages_of(model, optimizer, layers_by_stage):
    last = len(model.layers) - 1
    return [stage_of(model, optimizer, layers, 0 in layers, last in layers) for layers in layers_by_stage]


def full_state(model, optimizer):
    return {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}


def with_prefixes(stages):
    return {f"PP{rank}_{key}": state for rank, stage in enumerate(stages) for key, state in full_state(*stage).items()}


def stock_save(state, path):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=path, no_dist=True)
    return path


def stock_read(path):
    """Every entry under its flat name."""
    described = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else None
        for name, entry in described.items()
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert actual[name].dtype == value.dtype and torch.equal(actual[name], value), name
        else:
            assert actual[name] == value, name


def flip_a_bit_of(tensor, folder):
    """Find the tensor's bytes in the folder's files, and change one."""
    wanted = tensor.detach().numpy().tobytes()
    for file in Path(folder).iterdir():
        raw = bytearray(file.read_bytes())
        if (position := raw.find(wanted)) >= 0:
            raw[position] ^= 1
            file.write_bytes(raw)
            return
    raise AssertionError("the tensor is in no file")


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
