"""Leaving the meta device after FSDP has sharded a stage."""

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh

from stagewise import materialize
from tests.unit.pipeline.models import Plain, tokens
from tests.unit.pipeline.test_materialize import KeepsArguments


class Scaled(Plain):
    def __init__(self):
        super().__init__(tied=True)
        self.scales = KeepsArguments(23, base=1.1)

    def forward(self, tokens):
        return super().forward(tokens) * self.scales.table


def materialize_shards():
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = Scaled()
    with torch.device("meta"):
        model = Scaled()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)
    before = list(model.parameters())
    materialize(model, "cpu")
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(distribute_tensor(whole.get_parameter(name), mesh, parameter.placements))
    for each in (model, whole):
        each(tokens()).square().mean().backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad.full_tensor(), whole.get_parameter(name).grad)


def test_a_sharded_model_keeps_its_ties_and_trains_as_the_cpu_model(ranks):
    ranks(2).run(materialize_shards)
