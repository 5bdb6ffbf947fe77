"""Tensor subclasses inside DTensors, and plain tensors that say which shards they are."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from stagewise import ConfigError, IncompleteCheckpointError, load, save
from tests.unit.checkpoint.subclasses import contents, contents_of, with_weight

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def low_bit(name, seed, placement):
    import torchao.optim

    torch.manual_seed(seed)
    model = nn.Linear(256, 96, bias=False)
    if placement:
        placements = placement if isinstance(placement, list) else [placement]
        mesh = init_device_mesh("cpu", (2,) * len(placements))
        model.weight = nn.Parameter(distribute_tensor(model.weight.detach(), mesh, placements))
    return model, getattr(torchao.optim, name)(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    weight = model.weight
    for step in steps:
        gradient = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
        sharded = isinstance(weight, DTensor)
        weight.grad = distribute_tensor(gradient, weight.device_mesh, weight.placements) if sharded else gradient
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
    return model, optimizer


def save_low_bit(path, name, placement):
    model, optimizer = train(*low_bit(name, 0, placement), range(2))
    save(path, model=model, optimizer=optimizer)


def resumes_as_if_never_stopped(path, name, placement):
    model, optimizer = low_bit(name, 1, placement)
    load(path, model=model, optimizer=optimizer)
    expected = train(*low_bit(name, 0, placement), range(4))
    return contents_of(*train(model, optimizer, range(2, 4))) == contents_of(*expected)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_sharded_low_bit_state_resumes_under_any_sharding_of_its_rows(ranks, tmp_path, name):
    ranks(2).run(save_low_bit, tmp_path / "two", name, Shard(0))
    for placement in (Shard(0), Replicate(), None):
        assert all(ranks(2).run(resumes_as_if_never_stopped, tmp_path / "two", name, placement))
    ranks(2).run(save_low_bit, tmp_path / "one", name, None)
    assert all(ranks(2).run(resumes_as_if_never_stopped, tmp_path / "one", name, Shard(0)))


def test_low_bit_state_moves_between_two_dimensional_meshes(ranks, tmp_path):
    replicated, twice = [Replicate(), Shard(0)], [Shard(0), Shard(0)]
    for saved, loaded in ((replicated, twice), (twice, replicated)):
        ranks(4).run(save_low_bit, tmp_path, "AdamW4bit", saved)
        assert all(ranks(4).run(resumes_as_if_never_stopped, tmp_path, "AdamW4bit", loaded))


def save_a_reduced_loss(path):
    total = all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    save(path, model=nn.Identity(), extra={"loss": total})
    loss = load(path, model=nn.Identity()).extra["loss"]
    return type(loss), loss.tolist()


def test_the_result_of_a_functional_collective_comes_back_as_a_plain_tensor(ranks, tmp_path):
    for loss in ranks(2).run(save_a_reduced_loss, tmp_path):
        assert loss == (torch.Tensor, [2, 2])


def test_a_sharding_that_the_subclass_cannot_slice_is_refused(ranks, tmp_path):
    ranks(2).run(save_low_bit, tmp_path, "AdamW8bit", Shard(0))
    for outcome in ranks(2).outcomes(resumes_as_if_never_stopped, tmp_path, "AdamW8bit", Shard(1)):
        assert isinstance(outcome, IncompleteCheckpointError) and "sharded as at the save" in str(outcome)


def uneven(seed, sharded):
    """The second rank's shard of ``small`` is too small to be quantized, and its shard of ``score`` is empty."""
    import torchao.optim

    torch.manual_seed(seed)
    shapes = {"even": (32, 256), "small": (3, 2048), "score": (1, 4096)}
    values = {name: torch.randn(shape) for name, shape in shapes.items() if sharded or name != "small"}
    if sharded:
        mesh = init_device_mesh("cpu", (2,))
        values = {name: distribute_tensor(value, mesh, [Shard(0)]) for name, value in values.items()}
    model = nn.ParameterDict(values)
    return model, torchao.optim.AdamW8bit(model.parameters())


def round_trip_uneven_shards(path):
    model, optimizer = uneven(0, sharded=True)
    for parameter in model.values():
        parameter.grad = parameter.detach() * 2
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    save(path, model=model, optimizer=optimizer)
    other, its_optimizer = uneven(1, sharded=True)
    load(path, model=other, optimizer=its_optimizer)
    assert contents_of(other, its_optimizer) == contents_of(model, optimizer)
    whole, its_optimizer = uneven(1, sharded=False)
    load(path, model=whole, optimizer=its_optimizer, exclude=["small"])
    shard = optimizer.state[model["score"]]["exp_avg"]._local_tensor
    assert dist.get_rank() or contents(its_optimizer.state[whole["score"]]["exp_avg"]) == contents(shard)
    return type(shard).__name__


def test_state_that_is_quantized_on_one_rank_and_plain_on_another_round_trips(ranks, tmp_path):
    assert ranks(2).run(round_trip_uneven_shards, tmp_path) == ["OptimState8bit", "Tensor"]


def nf4_model(seed):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    return with_weight(lambda weight: to_nf4(weight, 32, 16), seed)


def round_trip_under_fsdp(path):
    source, model = (fully_shard(nf4_model(seed), mesh=init_device_mesh("cpu", (2,))) for seed in range(2))
    source[1].running_mean += dist.get_rank()  # Replicas' buffers may differ, as without subclasses.
    save(path, model=source, per_rank={"own": source[0].weight})
    source[1].running_mean.zero_()
    own = load(path, model=model).per_rank["own"]
    assert contents_of(model) == contents_of(source)
    assert contents(own) == contents(source[0].weight._local_tensor)
    with pytest.raises(ConfigError, match=r"whole is a NF4Tensor.* per_rank"):
        save(path, model=source, extra={"whole": source[0].weight})
    with pytest.raises(IncompleteCheckpointError, match="sharded as at the save"):
        load(path, model=nf4_model(1))


def test_nf4_weights_round_trip_under_fsdp(ranks, tmp_path):
    ranks(2).run(round_trip_under_fsdp, tmp_path)


def annotated_rows(rows, values):
    """The rows of a 4 x 3 table, with a row of padding after them."""
    module = nn.Module()
    module.table = nn.Parameter(torch.cat([values[rows], torch.zeros(1, 3)]))
    module.table.global_shape = (4, 3)
    module.table.global_offsets = tuple((row, 0) for row in rows)
    module.table.local_offsets = tuple((position, 0) for position in range(len(rows)))
    module.table.local_sizes = ((1, 3),) * len(rows)
    return module, torch.optim.SGD(module.parameters(), lr=0.0, momentum=0.9)


TABLE = torch.arange(12.0).view(4, 3)


def reshard_annotated_rows(path):
    model, optimizer = annotated_rows([[0, 2], [1, 3]][dist.get_rank()], TABLE)
    model.table.grad = -model.table.detach()
    optimizer.step()
    save(path, model=model, optimizer=optimizer)
    rows = [[3], [0, 1, 2]][dist.get_rank()]
    model, optimizer = annotated_rows(rows, torch.zeros(4, 3))
    load(path, model=model, optimizer=optimizer)
    assert torch.equal(model.table[:-1], TABLE[rows])
    assert torch.equal(optimizer.state[model.table]["momentum_buffer"], -model.table)


def test_a_checkpointable_tensor_is_stored_as_the_shards_that_it_names(ranks, tmp_path):
    ranks(2).run(reshard_annotated_rows, tmp_path)
    whole = {"table": torch.zeros(4, 3)}
    dcp.load(whole, checkpoint_id=tmp_path)
    assert torch.equal(whole["table"], TABLE)
