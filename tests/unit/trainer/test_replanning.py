from types import SimpleNamespace

import pytest
import torch

import stagewise
from stagewise import StagewiseError
from torchtitan.stagewise.config import load_config
from torchtitan.stagewise.launch import preflight
from torchtitan.stagewise.launch.replanning import Planner

PP = "--parallelism.pipeline_parallel_degree"


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preflight, "gpu_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def planned(flags, least, most, present, local_ranks=1):
    argv = flags.split()
    plan = Planner(argv, load_config(argv), least, most, local_ranks).plan([local_ranks] * present)
    return plan, load_config(argv, plan.changes)


@pytest.mark.parametrize(
    ("flags", "nodes", "used", "degrees", "batch"),
    [
        (f"{PP} 4", (3, 4, 4), 4, (4, 1, -1), 8),
        (f"{PP} 4", (3, 4, 3), 3, (3, 1, 1), 8),
        (f"{PP} 4 --parallelism.pipeline_parallel_split_points layers.1,layers.2,layers.3", (3, 4, 3), 3, (3, 1, 1), 8),
        (f"{PP} 2", (2, 4, 3), 2, (2, 1, 1), 16),
        (f"{PP} 2", (3, 4, 3), 3, (3, 1, 1), 16),
        (f"{PP} 2 --training.local_batch_size 6", (2, 4, 3, 2), 3, (2, 1, 3), 24),
        (f"{PP} 1 --parallelism.data_parallel_replicate_degree 3", (2, 3, 2, 2), 2, (1, 2, 2), 48),
        (f"{PP} 2", (1, 2, 1), 1, (1, 1, 1), 8),
        (f"{PP} 3", (3, 4, 4), 3, (3, 1, -1), 8),
    ],
)
def test_a_job_takes_fewer_replicas_before_other_stages_and_keeps_its_batch(flags, nodes, used, degrees, batch):
    plan, config = planned(flags, *nodes)
    settings = config.parallelism
    chosen = settings.data_parallel_replicate_degree, settings.data_parallel_shard_degree
    assert (plan.nodes, (settings.pipeline_parallel_degree, *chosen), plan.global_batch) == (used, degrees, batch)
    assert batch % (config.training.local_batch_size * abs(chosen[0] * chosen[1])) == 0


def test_a_run_that_began_on_fewer_nodes_keeps_its_batch_on_all(tmp_path):
    with stagewise.Checkpointer("outputs/checkpoint", model=torch.nn.Linear(1, 1)) as run:
        run.save(5, details={"global_batch_size": 8})
    plan, config = planned("", 2, 4, 4)
    assert (plan.global_batch, config.training.local_batch_size) == (8, 4)


def test_fewer_replicas_validate_on_as_many_samples():
    _, config = planned("--validation.enable --validation.steps 5", 2, 4, 2)
    assert config.validation.steps * config.validation.local_batch_size == 5 * 8 * 2


def test_stages_that_do_not_fit_in_memory_are_refused_with_the_reason(monkeypatch):
    monkeypatch.setattr(preflight.psutil, "virtual_memory", lambda: SimpleNamespace(total=10**7))
    with pytest.raises(StagewiseError, match=r"(?s)PP=3: pipeline rank \d needs about .*snapshots are kept"):
        planned(f"{PP} 4", 3, 4, 3)
