"""Any layout loads any other's checkpoint. The oracle is the unsplit model in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from stagewise import ConfigError, IncompleteCheckpointError, load, save
from tests.cases import case
from tests.integration.checkpoint.parallel import WAYS, mesh_of, pull, same_error, spread, unwrapped
from tests.unit.checkpoint.models import Net, assert_same, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# Three rows leave one of four ranks an empty shard, and no size divides evenly.
SHAPE = {"layers": 2, "width": 5, "hidden": 9, "vocabulary": 3}


def stepped(steps, way=None, seed=0, tied=False):
    model, layout = Net(seed, tied=tied, **SHAPE), None
    if way:
        model, layout = spread(model, way)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 if seed else 0.01)
    for _ in range(steps):
        pull(model, optimizer)
    return model, optimizer, layout


def save_as(way, path, tied=False):
    model, optimizer, layout = stepped(1, way, tied=tied)
    report = save(path, model=model, optimizer=optimizer, layout=layout)
    return tensors_of(unwrapped(model), optimizer), report


def load_as(way, path, tied=False):
    model, optimizer, layout = stepped(0, way, seed=1, tied=tied)
    load(path, model=model, optimizer=optimizer, layout=layout)
    loaded = tensors_of(unwrapped(model), optimizer)
    pull(model, optimizer)
    return loaded, tensors_of(unwrapped(model), optimizer)


def check_resume(outcomes, saved, tied=False):
    for loaded, _ in outcomes:
        assert_same(loaded, {name: saved[name] for name in loaded})
    later = {name: tensor for _, state in outcomes for name, tensor in state.items()}
    torch.testing.assert_close(later, tensors_of(*stepped(2, tied=tied)[:2]), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("old", "tied"),
    [
        *(case(way, False, in_ci=way in ("ddp", "hsdp", "fsdp x tp", "pp x tp")) for way in WAYS),
        case("pp x fsdp", True, in_ci=True),
        case("hsdp", True, in_ci=False),
    ],
)
def test_a_run_resumes_under_other_layouts(ranks, tmp_path, old, tied):
    saved = {name: t for state, _ in ranks(4).run(save_as, old, tmp_path, tied) for name, t in state.items()}
    stock = {name: torch.zeros_like(tensor) for name, tensor in tensors_of(*stepped(1, tied=tied)[:2]).items()}
    dcp.load(stock, checkpoint_id=tmp_path)
    assert_same(stock, saved)
    check_resume([load_as(None, tmp_path, tied)], saved, tied)
    ways = list(WAYS)
    for new in ways[(ways.index(old) + 1) % 2 :: 2]:  # Half of the pairs: each way meets four others in both roles.
        check_resume(ranks(4).run(load_as, new, tmp_path, tied), saved, tied)


def save_with_stock_dcp(path):
    model, optimizer, _ = stepped(1, "fsdp x tp")
    dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    return tensors_of(model, optimizer)


def test_a_sharded_stock_checkpoint_loads_in_another_layout(ranks, tmp_path):
    saved = ranks(4).run(save_with_stock_dcp, tmp_path)[0]
    check_resume(ranks(4).run(load_as, "pp x fsdp", tmp_path), saved)


def save_large_replicas(path):
    torch.manual_seed(0)
    return save(path, model=nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))))


def test_replicas_write_a_quarter_each(ranks, tmp_path):
    report = ranks(4).run(save_large_replicas, tmp_path)[0]
    on_disk = tuple(file.stat().st_size for file in sorted(tmp_path.glob("*.distcp")))
    assert report.bytes_per_rank == on_disk and len(on_disk) == 4
    assert all(1 <= size / (2 * 256 * 256 * 4) < 1.02 for size in on_disk)


def table(seed):
    torch.manual_seed(seed)
    return nn.Embedding(10_001, 1000)


def load_rows(path):
    model = fully_shard(table(1), mesh=mesh_of(shard=4))
    report = load(path, model=model)
    mine = model.weight.to_local()
    assert torch.equal(mine, table(0).weight.chunk(4)[dist.get_rank()])
    return report.bytes_read, mine.nbytes


def test_a_rank_reads_little_more_than_its_own_rows(ranks, tmp_path):
    save(tmp_path, model=table(0))
    for read, needed in ranks(4).run(load_rows, tmp_path):
        assert needed <= read < needed + (2 << 20)


def zero(seed, lr):
    model = Net(seed, **SHAPE)
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=lr)


def resume_with_zero(path):
    model, optimizer = zero(0, 0.01)
    pull(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.02
    save(path, model=model, optimizer=optimizer)
    model, optimizer = zero(1, 0.5)
    load(path, model=model, optimizer=optimizer)
    pull(model, optimizer)
    return tensors_of(model), len(optimizer.optim.state)


def test_a_zero_optimizer_resumes_with_the_rate_that_its_scheduler_set(ranks, tmp_path):
    model, optimizer, _ = stepped(1)
    optimizer.param_groups[0]["lr"] = 0.02
    pull(model, optimizer)
    outcomes = ranks(2).run(resume_with_zero, tmp_path)
    for weights, _ in outcomes:
        assert_same(weights, tensors_of(model))
    assert sum(count for _, count in outcomes) == len(optimizer.state)


def round_trip_of_values(path):
    rank, mesh = dist.get_rank(), mesh_of(shard=4)
    average = fully_shard(Net(3, **SHAPE), mesh=mesh)
    own = {
        "seed": rank,
        "noise": torch.full((rank,), rank),
        "rows": distribute_tensor(torch.arange(8), mesh, [Shard(0)]),
    }
    save(path, model=Net(), extra={"average": average, f"from {rank}": rank}, per_rank=own)
    report = load(path, model=Net())
    return report.extra, report.per_rank


def test_each_rank_gets_its_own_state_and_everyones_extra(ranks, tmp_path):
    for rank, (extra, own) in enumerate(ranks(4).run(round_trip_of_values, tmp_path)):
        assert_same(extra.pop("average"), tensors_of(Net(3, **SHAPE)))
        assert extra == {f"from {other}": other for other in range(4)}
        assert own.pop("seed") == rank
        assert_same(own, {"noise": torch.full((rank,), rank), "rows": torch.arange(8).chunk(4)[rank]})
    assert load(tmp_path, model=Net()).per_rank == {}


def save_partial_sums(path):
    model = Net()
    model.register_buffer("tokens", DTensor.from_local(torch.ones(2), mesh_of(shard=2), [Partial()]))
    save(path, model=model)


def test_a_sum_that_is_not_yet_reduced_is_refused(ranks, tmp_path):
    assert "redistribute" in same_error(ranks(2).outcomes(save_partial_sums, tmp_path), ConfigError)


def load_own_path(folder):
    load(folder / str(dist.get_rank()), model=Net())


def test_ranks_may_not_load_different_checkpoints(ranks, tmp_path):
    for rank in range(2):
        save(tmp_path / str(rank), model=Net(rank))
    assert "different checkpoints" in same_error(ranks(2).outcomes(load_own_path, tmp_path), ConfigError)


def load_with_one_odd_rank(path):
    model = Net(seed=1, hidden=10 + dist.get_rank())
    before = tensors_of(model)
    try:
        load(path, model=model)
    finally:
        assert_same(tensors_of(model), before)


def test_a_misfit_on_one_rank_changes_nothing_on_any(ranks, tmp_path):
    save(tmp_path, model=Net())
    message = same_error(ranks(2).outcomes(load_with_one_odd_rank, tmp_path), IncompleteCheckpointError)
    assert "[6, 11] here" in message


def round_trip_in_pairs(folder):
    mesh = mesh_of(replicate=2, shard=2)
    pair, group = mesh["replicate"].get_local_rank(), mesh["shard"].get_group()
    save(folder / str(pair), model=fully_shard(Net(pair), mesh=mesh["shard"]), process_group=group)
    model = fully_shard(Net(9), mesh=mesh["shard"])
    load(folder / str(pair), model=model, process_group=group)
    return tensors_of(model)


def test_groups_of_ranks_save_and_load_apart(ranks, tmp_path):
    for rank, weights in enumerate(ranks(4).run(round_trip_in_pairs, tmp_path)):
        assert_same(weights, tensors_of(Net(rank // 2)))


def resume_between_forward_and_backward(path):
    model, optimizer, _ = stepped(1, "fsdp")
    model(torch.zeros(2, dtype=torch.long))
    save(path, model=model, optimizer=optimizer)
    model, optimizer, _ = stepped(0, "fsdp", seed=1)
    model(torch.zeros(2, dtype=torch.long))
    load(path, model=model, optimizer=optimizer)
    return tensors_of(model, optimizer), model(torch.arange(3)).detach()


def test_weights_that_fsdp_has_gathered_are_saved_and_replaced(ranks, tmp_path):
    model, optimizer, _ = stepped(1)
    for state, output in ranks(4).run(resume_between_forward_and_backward, tmp_path):
        torch.testing.assert_close((state, output), (tensors_of(model, optimizer), model(torch.arange(3))))
