"""The audit on live ranks, through ``save``."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from stagewise import ConfigError, KeyCollisionError, LayoutError, load, plan_stages, save, split_model
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from tests.integration.checkpoint.parallel import mesh_of, same_error, spread
from tests.unit.checkpoint.models import Net, assert_same, tensors_of
from tests.unit.checkpoint.test_audit import sliced

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def wide():
    return Net(width=128, hidden=256)


def save_both_ways(folder):
    rank = dist.get_rank()
    dcp.save(sliced(wide(), 2 * rank, 2 * rank + 2).state_dict(), checkpoint_id=folder / "stock")
    layout = plan_stages(wide(), pp_degree=2)
    save(folder / "ours", model=split_model(wide(), layout, rank), layout=layout)


def test_stock_dcp_loses_half_of_a_sliced_model_and_save_loses_nothing(ranks, tmp_path):
    ranks(2).run(save_both_ways, tmp_path)
    expected = tensors_of(wide())
    total = sum(tensor.nbytes for tensor in expected.values())
    stock, ours = (sum(f.stat().st_size for f in (tmp_path / way).glob("*.distcp")) for way in ("stock", "ours"))
    assert 0.49 < stock / total < 0.52
    assert 1 <= ours / total < 1.04
    found = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(found, checkpoint_id=tmp_path / "ours")
    assert_same(found, expected)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **sizes))


def renumbered_llama(rank):
    model = llama()
    model.model.layers = model.model.layers[2 * rank : 2 * rank + 2]
    if rank == 0:
        model.model.norm = model.lm_head = None
    else:
        model.model.embed_tokens = None
    return model


def save_renumbered_llama(path, with_layout):
    model = renumbered_llama(dist.get_rank())
    try:
        save(path, model=model, layout=plan_stages(llama(), 2) if with_layout else None)
    except KeyCollisionError as error:
        return error, tensors_of(model)


@pytest.mark.parametrize(("with_layout", "names"), [(False, 14), (True, 18)])
def test_a_renumbered_llama_is_refused_and_both_halves_are_rescued(ranks, tmp_path, with_layout, names):
    errors, halves = zip(*ranks(2).run(save_renumbered_llama, tmp_path / "step-5", with_layout), strict=True)
    message = same_error(errors, KeyCollisionError)
    (rescue,) = tmp_path.iterdir()
    assert f"under the same {names} names\n  model.layers.{{0..1}}.*" in message
    assert str(rescue) in message and "rescue" in rescue.name
    for rank, half in enumerate(halves):
        found = {name: torch.zeros_like(tensor) for name, tensor in half.items()}
        dcp.load(found, checkpoint_id=rescue / f"rank-{rank}.part-0")
        assert_same(found, half)


def save_renumbered_shards(path):
    mesh = mesh_of(pp=2, shard=2)
    first = 2 * mesh["pp"].get_local_rank()
    save(path, model=fully_shard(sliced(Net(), first, first + 2), mesh=mesh["shard"]))


def test_renumbered_dtensors_are_refused_and_each_shard_is_rescued(ranks, tmp_path):
    same_error(ranks(4).outcomes(save_renumbered_shards, tmp_path / "step"), KeyCollisionError)
    (rescue,) = tmp_path.iterdir()
    for rank in range(4):
        with StoredCheckpoint(rescue / f"rank-{rank}.part-0") as stored:
            (chunk,) = stored.contents.entries["layers.0.up.weight"].chunks
            shard = torch.empty(chunk.sizes)
            stored.chunks.read_box("", chunk, shard.dtype, (0, 0), shard)
        assert chunk.offsets == (rank % 2 * 5, 0)
        assert torch.equal(shard, Net().layers[rank // 2 * 2].up.weight.chunk(2)[rank % 2])


def batch_norm_replica():
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(8, 3) + dist.get_rank()).square().mean().backward()
    optimizer.step()
    return model, optimizer


def save_batch_norm(path):
    model, optimizer = batch_norm_replica()
    save(path, model=model, optimizer=optimizer)
    return tensors_of(model.module)


def test_ddp_replicas_are_accepted_with_the_first_ones_statistics(ranks, tmp_path):
    first, second = ranks(2).run(save_batch_norm, tmp_path)
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    load(tmp_path, model=model)
    assert_same(tensors_of(model), first)


def drift_between_saves(folder, way):
    model, _ = spread(Net(), way)
    save(folder / "before", model=model)
    weight = model.layers[1].norm.weight.detach()
    bits = (weight.to_local() if way == "hsdp" else weight).view(torch.int32)
    bits[0] ^= dist.get_rank() == 3
    try:
        save(folder / "drifted", model=model)
    finally:
        bits[0] ^= dist.get_rank() == 3
        save(folder / "after", model=model)


@pytest.mark.parametrize(("way", "culprits"), [("hsdp", "ranks 1 and 3"), ("tp", "ranks 0 and 3")])
def test_a_replica_that_drifts_by_one_bit_is_caught_on_a_repeated_save(ranks, tmp_path, way, culprits):
    message = same_error(ranks(4).outcomes(drift_between_saves, tmp_path, way), KeyCollisionError)
    assert message.startswith(culprits) and "layers.1.norm.weight" in message
    assert {found.parent.name for found in tmp_path.glob("*/.metadata")} == {"before", "after"}


def grow_on_one_rank(folder):
    model = Net()
    save(folder, model=model)
    if dist.get_rank():
        model.register_buffer("late", torch.arange(3))
    save(folder, model=model)


def test_a_name_that_one_rank_gains_between_saves_is_saved(ranks, tmp_path):
    ranks(2).run(grow_on_one_rank, tmp_path)
    with StoredCheckpoint(tmp_path) as stored:
        assert stored.read("late").tolist() == [0, 1, 2]


MISTAKES = {
    "a value by rank": (lambda rank: {"extra": {"offset": rank}}, KeyCollisionError, "per_rank"),
    "two layouts": (lambda rank: {"layout": plan_stages(Net(), 1 + rank)}, LayoutError, "different layouts"),
    "no model on one rank": (lambda rank: {"model": None} if rank else {}, ConfigError, "(on rank 1)"),
    "code on all ranks": (lambda rank: {"extra": {"hook": lambda: 0}}, ConfigError, "hook holds"),
    "code on one rank": (lambda rank: {"per_rank": {"hook": print if rank else 0}}, ConfigError, "(on rank 1)"),
}


def save_with_mistake(path, mistake):
    save(path, **{"model": Net()} | MISTAKES[mistake][0](dist.get_rank()))


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_one_error_on_all_ranks_and_commits_nothing(ranks, tmp_path, mistake):
    _, kind, words = MISTAKES[mistake]
    assert words in same_error(ranks(2).outcomes(save_with_mistake, tmp_path / "step", mistake), kind)
    assert not (tmp_path / "step" / ".metadata").exists()


def save_tensor_parallel_inside_ddp(folder, forwards):
    torch.manual_seed(0)
    model, mesh = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4), nn.LayerNorm(4)), mesh_of(ddp=1, tp=2)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    model = DistributedDataParallel(model, device_mesh=mesh["ddp"])
    for _ in range(forwards):
        model(torch.ones(2, 4)).sum().backward()
    save(folder, model=model)


@pytest.mark.parametrize("forwards", [0, 1])
def test_a_model_whose_parameters_ddp_hides_is_refused(ranks, tmp_path, forwards):
    outcomes = ranks(2).outcomes(save_tensor_parallel_inside_ddp, tmp_path / "step", forwards)
    assert "fully_shard" in same_error(outcomes, ConfigError)
    assert not (tmp_path / "step").exists()


def load_with_a_rate_for_each_stage(folder):
    (part,) = split_model(Net(), plan_stages(Net(), pp_degree=2), dist.get_rank())
    save(folder, model=part, optimizer=torch.optim.AdamW(part.parameters(), lr=1e-3))
    load(folder, model=part, optimizer=torch.optim.AdamW(part.parameters(), lr=[5e-6, 1e-3][dist.get_rank()]))


def test_a_group_that_was_split_between_the_ranks_is_refused(ranks, tmp_path):
    outcomes = ranks(2).outcomes(load_with_a_rate_for_each_stage, tmp_path)
    assert "different lr (5e-06 and 0.001)" in same_error(outcomes, ConfigError)


def resume_groups_that_became_equal_on_one_stage(folder):
    model = Net()
    model.head.weight = model.embed.weight
    layout = plan_stages(model, pp_degree=2)
    (part,) = split_model(model, layout, dist.get_rank(), forward="own")
    tied = [parameter for name, parameter in part.named_parameters() if "layers" not in name]
    others = [parameter for name, parameter in part.named_parameters() if "layers" in name]
    groups = [{"params": tied}, {"params": others, "lr": 0.5}] if dist.get_rank() else [{"params": tied + others}]
    optimizer, relaunched = (torch.optim.AdamW([dict(group) for group in groups], lr=1e-3) for _ in range(2))
    optimizer.param_groups[-1]["lr"] = 1e-3
    save(folder, model=part, optimizer=optimizer, layout=layout)
    load(folder, model=part, optimizer=relaunched, layout=layout)
    return {group["lr"] for group in relaunched.param_groups}


def test_groups_that_became_equal_on_one_stage_resume_beside_a_tied_weight(ranks, tmp_path):
    assert ranks(2).run(resume_groups_that_became_equal_on_one_stage, tmp_path) == [{1e-3}] * 2
