"""On live ranks: what our save and load hand to DCP, and our writer and reader under DCP's own planners."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

import stagewise
from stagewise import AtomicStorageWriter, AuditedSavePlanner, KeyCollisionError, VerifiedStorageReader
from stagewise.cli import main
from tests.integration.checkpoint.parallel import mesh_of, pull, spread
from tests.unit.checkpoint.models import Net, assert_same, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def spy_on_dcp(folder, background):
    layout = stagewise.plan_stages(Net(), 2)
    (part,) = stagewise.split_model(Net(), layout, dist.get_rank())
    optimizer = torch.optim.Adam(part.parameters())
    pull(part, optimizer)
    with (
        mock.patch.object(dcp, "save", wraps=dcp.save) as save,
        mock.patch.object(dcp, "load", wraps=dcp.load) as load,
        stagewise.Checkpointer(folder, model=part, optimizer=optimizer, layout=layout, background=background) as run,
    ):
        run.save(1)
        run.resume()
    seen = [dict(call.call_args.args[0]) for call in (save, load)]
    for state_dict in seen:
        moments = state_dict.pop("optimizer")
        assert all(f"state.{name}.exp_avg" in moments for name in state_dict)
        assert_same({name: tensor.detach() for name, tensor in state_dict.items()}, tensors_of(part))
    return list(seen[0])


@pytest.mark.parametrize("background", [False, True])
def test_dcp_is_given_each_stages_tensors_under_the_unsplit_models_names(ranks, tmp_path, background):
    first, second = ranks(2).run(spy_on_dcp, tmp_path, background)
    assert first + second == list(Net().state_dict())


def save_sharded(path, how):
    model, _ = spread(Net(vocabulary=1), "pp x fsdp")  # One row, so some ranks have an empty shard.
    state, writer = {"model": model.state_dict(), "step": 3}, AtomicStorageWriter(path)
    if how == "async":
        group = dist.new_group(backend="gloo")
        dcp.async_save(state, storage_writer=writer, process_group=group).result()
        dist.destroy_process_group(group)
    elif how == "cached":
        for _ in range(3):
            dcp.save(state, storage_writer=writer, planner=AuditedSavePlanner(enable_plan_caching=True))
    else:
        dcp.save(state, storage_writer=writer)


def load_resharded(path):
    model, _ = spread(Net(seed=1, vocabulary=1), "fsdp x tp")
    state = {"model": model.state_dict(), "step": 0}
    dcp.load(state, storage_reader=VerifiedStorageReader(path))
    return state["step"], tensors_of(model)


@pytest.mark.parametrize("how", ["plain", "async", "cached"])
def test_shards_load_under_another_layout_and_verify_accepts_them(ranks, tmp_path, how):
    ranks(4).run(save_sharded, tmp_path, how)
    for step, tensors in ranks(4).run(load_resharded, tmp_path):
        assert step == 3
        assert_same(tensors, tensors_of(Net(vocabulary=1)))
    with pytest.raises(SystemExit) as ended:
        main(["verify", str(tmp_path)])
    assert ended.value.code == 0


def failures_of(state, path, **options):
    try:
        dcp.save(state, storage_writer=AtomicStorageWriter(path), **options)
    except dcp.CheckpointException as report:
        return [error for error, _ in report.failures.values()]


def save_different_tensors(path):
    return failures_of({"w": torch.tensor(dist.get_rank())}, path, planner=AuditedSavePlanner())


def test_the_audited_planner_refuses_a_collision_through_our_writer(ranks, tmp_path):
    for failures in ranks(2).run(save_different_tensors, tmp_path / "step"):
        assert {type(error) for error in failures} == {KeyCollisionError}
    assert not (tmp_path / "step" / ".metadata").exists()
    assert (tmp_path / "step.rescue").is_dir()


def save_one_shard_alone(folder):
    state = fully_shard(Net(), mesh=mesh_of(shard=2)).state_dict()
    return failures_of(state, folder / str(dist.get_rank()), no_dist=True)


def test_a_tensor_with_a_missing_shard_is_not_committed(ranks, tmp_path):
    for (error,) in ranks(2).run(save_one_shard_alone, tmp_path):
        assert "Every rank that holds a shard must take part" in str(error)
    assert not list(tmp_path.iterdir())
