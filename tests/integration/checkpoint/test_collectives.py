"""An error on one rank reaches every rank, with that rank's traceback."""

import resource
import threading
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from stagewise import Checkpointer, ConfigError, SaveSchedule, StagewiseError, load, save
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.data_file import DataFile
from tests.ranks import RankPool
from tests.unit.checkpoint.models import Net


def the_users_faulty_line(*_, **__):
    if dist.get_rank() == 1:
        raise ZeroDivisionError("only here")


def in_state_dict(folder):
    model = Net()
    model.register_state_dict_pre_hook(the_users_faulty_line)
    save(folder, model=model)


def in_load_state_dict(folder):
    save(folder, model=Net())
    model = Net()
    model.register_load_state_dict_pre_hook(the_users_faulty_line)
    load(folder, model=model)


def in_a_background_callback(folder):
    with Checkpointer(folder, model=Net(), background=True, on_saved=the_users_faulty_line) as run:
        run.save(1)


def inside_dcp(folder):
    add = DataFile.add_tensor
    with mock.patch.object(DataFile, "add_tensor", lambda *given: (the_users_faulty_line(), add(*given))[1]):
        save(folder, model=Net())


def printed_error(job, folder):
    with pytest.raises(StagewiseError) as caught:
        job(folder)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("job", [in_state_dict, in_load_state_dict, in_a_background_callback, inside_dcp])
def test_every_rank_prints_the_line_that_failed_on_one(ranks, tmp_path, job):
    for printed in ranks(2).run(printed_error, job, tmp_path):
        assert "in the_users_faulty_line" in printed
        assert printed.endswith("ZeroDivisionError: only here (on rank 1)\n")


def save_and_load_without_gloo(folder):
    """A backend of another name stands where NCCL would, and counts the collectives that it is given."""
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
    rendezvous = f"file://{folder}/rendezvous"
    dist.init_process_group("other", rendezvous, timedelta(seconds=60), 2, rank)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    for _ in range(2):
        save(folder / "step", model=Net())
        load(folder / "step", model=Net())
    by_us = backend._get_sequence_number_for_group()
    dist.barrier()
    return by_us, backend._get_sequence_number_for_group(), dist.get_pg_count()


def test_objects_travel_over_one_gloo_group_when_the_job_has_none(tmp_path):
    pool = RankPool(2)
    try:
        assert pool.run(save_and_load_without_gloo, tmp_path) == [(0, 1, 2)] * 2
    finally:
        pool.close()


def save_over_a_group_for_gpus_only(folder):
    group = dist.new_group(backend="cuda:gloo")
    try:
        save(folder, model=Net(), process_group=group)
    finally:
        dist.destroy_process_group(group)


def test_a_process_group_that_cannot_send_host_memory_is_refused_as_such(ranks, tmp_path):
    for outcome in ranks(2).outcomes(save_over_a_group_for_gpus_only, tmp_path):
        assert isinstance(outcome, ConfigError) and "backend='gloo'" in str(outcome)


def files_allowed_by_a_run(folder):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
    try:
        with Checkpointer(folder / "run", model=Net(), local_folder=folder / "nvme"):
            return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_sockets_of_our_groups_do_not_count_against_the_jobs_limit_on_open_files(ranks, tmp_path):
    assert ranks(2).run(files_allowed_by_a_run, tmp_path) == [1000 + 2 * 2] * 2


def groups_and_messages(folder):
    """How many groups a run takes, and what one step that does not save sends beside a background save."""
    before, may_commit, commit_now = dist.get_pg_count(), threading.Event(), commit.commit
    with (
        SaveSchedule(every_steps=100) as schedule,
        Checkpointer(folder, model=Net(), background=True) as run,
        mock.patch.object(commit, "commit", lambda *given: (may_commit.wait(60), commit_now(*given))),
    ):
        run.resume()
        run.save(1)
        with mock.patch.object(dist, "isend", wraps=dist.isend) as sent:
            decisions = [schedule.decide(step) for step in range(2, 12)]
        if dist.get_rank():
            schedule.request_save()
        decisions.append(schedule.decide(12))
        may_commit.set()
        run.wait()
    return dist.get_pg_count() - before, sent.call_count, [decision.save for decision in decisions]


def test_a_run_takes_one_group_and_a_step_one_small_agreement(ranks, tmp_path):
    assert ranks(2).run(groups_and_messages, tmp_path) == [(1, 10, [False] * 10 + [True])] * 2
