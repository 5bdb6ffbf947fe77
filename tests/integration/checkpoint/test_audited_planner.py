"""``AuditedSavePlanner`` in code that calls DCP itself."""

import multiprocessing
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from stagewise import AuditedSavePlanner, ConfigError, KeyCollisionError
from tests.integration.checkpoint.parallel import same_error, spread
from tests.integration.checkpoint.test_refusals import batch_norm_replica, renumbered_llama
from tests.ranks import RankPool
from tests.unit.checkpoint.models import Net, assert_same, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def guarded(state, path, planner=None, how="sync", **options):
    """Save, and return the error that DCP wrapped, if any."""
    options |= {"checkpoint_id": path, "planner": planner or AuditedSavePlanner()}
    try:
        if how == "sync":
            dcp.save(state, **options)
        else:
            dcp.async_save(state, async_checkpointer_type=AsyncCheckpointerType(how), **options).result()
    except dcp.CheckpointException as report:
        return report.failures[min(report.failures)][0]
    return None


def stored(path):
    dcp_to_torch_save(path, path.with_suffix(".pt"))
    return torch.load(path.with_suffix(".pt"))


def save_renumbered_llama(path):
    state = renumbered_llama(dist.get_rank()).state_dict()
    return guarded({"model": state}, path), state


def test_a_renumbered_llama_is_refused_before_any_data_is_written(ranks, tmp_path):
    errors, halves = zip(*ranks(2).run(save_renumbered_llama, tmp_path / "step"), strict=True)
    assert "model.model.layers.{0..1}.*" in same_error(errors, KeyCollisionError)
    assert not list(tmp_path.glob("step/*"))
    for rank, half in enumerate(halves):
        (folder,) = tmp_path.glob(f"*rescue*/rank-{rank}.part-0")
        assert_same(stored(folder)["model"], half)


def save_replicas(path, way, how):
    return guarded(spread(Net(vocabulary=3), way)[0].state_dict(), path, how=how)


@pytest.mark.parametrize("how", ["sync", "thread"])
@pytest.mark.parametrize("way", ["tp", "fsdp", "hsdp", "fsdp x tp", "pp x tp"])
def test_true_replicas_and_shards_are_accepted(ranks, tmp_path, way, how):
    assert ranks(4).run(save_replicas, tmp_path / "step", way, how) == [None] * 4
    assert_same(stored(tmp_path / "step"), tensors_of(Net(vocabulary=3)))


def save_sharded_tensor(path):
    spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in (0, 1, 0)])
    return guarded({"w": sharded_tensor.full(spec, (6, 2), float(dist.get_rank()))}, path)


def test_the_sharded_tensors_of_fsdp1_are_accepted(ranks, tmp_path):
    assert ranks(2).run(save_sharded_tensor, tmp_path / "step") == [None, None]
    assert stored(tmp_path / "step")["w"][:, 0].tolist() == [0, 0, 1, 1, 0, 0]


def save_batch_norm(path, options):
    model, optimizer = batch_norm_replica()
    own = {f"random_{dist.get_rank()}": torch.get_rng_state()}
    state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), **own}
    return guarded(state, path, AuditedSavePlanner(**options)), state["model"]


def test_ddp_keeps_the_first_replicas_statistics_unless_told_to_compare_them(ranks, tmp_path):
    (error, first), (_, second) = ranks(2).run(save_batch_norm, tmp_path / "step", {})
    assert error is None and not torch.equal(first["1.running_mean"], second["1.running_mean"])
    assert_same(stored(tmp_path / "step")["model"], first)
    errors = [error for error, _ in ranks(2).run(save_batch_norm, tmp_path / "strict", {"may_differ": ()})]
    assert "running_mean" in same_error(errors, KeyCollisionError)


def save_value_by_rank(path, values, may_differ=()):
    rank = dist.get_rank()
    state = {f"layers.{rank}": torch.ones(2), "data": {"cursor": values[rank]}}
    return guarded(state, path, AuditedSavePlanner(may_differ=may_differ))


@pytest.mark.parametrize(
    "values",
    [
        (0, 1),
        ([1], [2]),
        (0, torch.zeros(())),
        (torch.zeros(2), torch.zeros(3)),
        (torch.zeros(1), torch.zeros(1).int()),
    ],
    ids=["numbers", "objects", "roles", "shapes", "dtypes"],
)
def test_a_value_that_differs_by_rank_is_refused_unless_declared(ranks, tmp_path, values):
    message = same_error(ranks(2).outcomes(save_value_by_rank, tmp_path / "a", values), KeyCollisionError)
    assert "data.cursor" in message
    assert ranks(2).run(save_value_by_rank, tmp_path / "b", values, "data.*") == [None, None]
    assert repr(stored(tmp_path / "b")["data"]) == repr({"cursor": values[0]})


def save_whole_and_sharded(path):
    mesh = DeviceMesh("cpu", [1, 2])
    weight = DTensor.from_local(torch.ones(2), mesh, [Shard(0)]) if dist.get_rank() in (1, 2) else torch.zeros(4)
    return guarded({"big": torch.zeros(99), "w": weight} if dist.get_rank() in (0, 3) else {"w": weight}, path)


def test_one_name_for_a_whole_tensor_and_a_sharded_one_is_refused(ranks, tmp_path):
    assert "\n  w\n" in same_error(ranks(4).outcomes(save_whole_and_sharded, tmp_path / "step"), KeyCollisionError)


def history(step, rank):
    """A run whose names and shapes change, with three kinds of failure in between."""
    state = {"shared": torch.full((3,), step), f"own.{rank}": torch.full((2,), step + rank), "step": step}
    if step in (0, 3):
        state["shared"] = state["shared"] + rank
    if step >= 5 and rank:
        state["late"] = torch.full((step // 7 + 1,), step)
    if step == 5:
        state["shared"] = torch.zeros(1 + rank)
    if step == 7:
        state["step"] = SimpleNamespace()
        state["step"].itself = state["step"]
    return state


def save_history(folder, how, caching, reuse):
    def planner():
        return AuditedSavePlanner(enable_plan_caching=caching)

    kept = planner()
    multiprocessing.current_process().daemon = False  # DCP starts a process of its own.
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
        return [
            guarded(history(step, dist.get_rank()), folder / str(step), kept if reuse else planner(), how)
            for step in range(10)
        ]


def check_history(pool, folder, *how):
    failures = {0: KeyCollisionError, 3: KeyCollisionError, 5: KeyCollisionError, 7: ConfigError}
    for step, errors in enumerate(zip(*pool.run(save_history, folder, *how), strict=True)):
        if step in failures:
            same_error(errors, failures[step])
            assert not (folder / str(step) / ".metadata").exists()
            continue
        assert errors == (None, None), step
        found, expected = stored(folder / str(step)), history(step, 0) | history(step, 1)
        assert found.pop("step") == expected.pop("step")
        assert_same(found, expected)


@pytest.mark.parametrize("reuse", [False, True], ids=["new planner", "same planner"])
@pytest.mark.parametrize("caching", [False, True], ids=["no cache", "cache"])
@pytest.mark.parametrize("how", ["sync", "thread"])
def test_every_save_of_a_run_is_judged_on_its_own(ranks, tmp_path, how, caching, reuse):
    check_history(ranks(2), tmp_path, how, caching, reuse)


def test_saves_in_dcps_own_process_are_judged_too(tmp_path):
    pool = RankPool(2)  # DCP's processes live as long as the ranks do.
    try:
        for caching in (False, True):
            check_history(pool, tmp_path / str(caching), "process", caching, True)
    finally:
        pool.close()


def save_in_a_subgroup(path):
    group = dist.new_group([1, 3])
    if dist.get_rank() % 2:
        return guarded({"w": torch.full((2,), dist.get_rank())}, path, process_group=group)
    return None


def test_only_the_ranks_of_the_group_take_part(ranks, tmp_path):
    same_error(ranks(4).outcomes(save_in_a_subgroup, tmp_path / "step")[1::2], KeyCollisionError)


def test_it_needs_no_process_group(tmp_path):
    assert guarded(Net(tied=True).state_dict(), tmp_path / "step") is None
    assert_same(stored(tmp_path / "step"), tensors_of(Net(tied=True)))
