"""A run that is killed, told to stop, or begun by the stock trainer goes on as if it had not been interrupted."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

import stagewise
from stagewise.checkpoint.storage import LocalStore
from stagewise.cli import main
from tests.integration.hf_trainer import jobs
from tests.integration.hf_trainer.jobs import Job, assert_same_run, run
from tests.ranks import RankDied, RankPool

SAVING = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "no"}


def steps_in(folder):
    return sorted(int(each.name.removeprefix("checkpoint-")) for each in folder.glob("checkpoint-*"))


def without_summary(result):
    """The mean loss of a resumed run covers its own steps, as in the stock trainer."""
    return replace(result, logs=[log for log in result.logs if "train_loss" not in log])


def assert_identical(resumed, unbroken):
    assert_same_run(without_summary(resumed), without_summary(unbroken), tolerance=0)


def run_until_killed(job, output, step, file):
    put = LocalStore.put

    def put_or_die(store, name, *args, **kwargs):
        if (store.name, name) == (f"checkpoint-{step}", file):
            os.kill(os.getpid(), signal.SIGKILL)
        return put(store, name, *args, **kwargs)

    with mock.patch.object(LocalStore, "put", put_or_die):
        run(job, output, 2)


def kill(job, output, step, file):
    pool = RankPool(2)
    try:
        assert isinstance(pool.outcomes(run_until_killed, job, output, step, file)[0], RankDied)
    finally:
        pool.close()


def test_a_run_that_is_killed_in_its_saves_ends_bit_for_bit(ranks, models, tmp_path):
    """Dropout, the collator and the sampler all draw. The second resume is in the midst of the second epoch."""
    arguments = SAVING | {"save_total_limit": 1, "train_sampling_strategy": "group_by_length"}
    job = Job(jobs.random_collator, models / "dropout", arguments)
    unbroken = ranks(2).run(run, job, tmp_path / "unbroken", 2)[0]
    output, job_again = tmp_path / "killed", replace(job, resume=True)
    kill(job, output, 4, "stagewise.json")
    assert steps_in(output) == [2, 4]
    kill(job_again, output, 4, "trainer_state.json")
    assert not (output / "checkpoint-4" / "trainer_state.json").exists()
    assert_identical(ranks(2).run(run, job_again, output, 2)[0], unbroken)
    assert steps_in(output) == [6]
    assert json.loads((output / "checkpoint-6" / "trainer_state.json").read_text())["global_step"] == 6


@pytest.fixture(scope="module")
def saved(ranks, models, tmp_path_factory):
    """A job, the folder of its unbroken run on two stages, and its result."""
    job, folder = Job(jobs.causal_lm, models / "llama", SAVING), tmp_path_factory.mktemp("saved")
    return job, folder, ranks(2).run(run, job, folder, 2)[0]


def test_a_run_that_was_killed_on_two_stages_goes_on_on_three(ranks, saved, tmp_path):
    job, _, unbroken = saved
    kill(job, tmp_path, 4, "stagewise.json")
    resumed = ranks(3).run(run, replace(job, resume=True, by_name=True), tmp_path, 3)[0]
    assert_same_run(without_summary(resumed), without_summary(unbroken))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(ranks, saved, tmp_path):
    job, folder, unbroken = saved
    for step in (2, 4):
        shutil.copytree(folder / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    file = max((tmp_path / "checkpoint-4").glob("*.distcp"), key=lambda each: each.stat().st_size)
    file.write_bytes(file.read_bytes()[::-1])
    assert_identical(ranks(2).run(run, replace(job, resume=True), tmp_path, 2)[0], unbroken)


def test_another_batch_size_or_an_empty_folder_is_refused(ranks, saved, tmp_path):
    job, folder, _ = saved
    for error in ranks(2).outcomes(run, replace(job, resume=str(folder / "checkpoint-2")), tmp_path, 1):
        assert isinstance(error, stagewise.ConfigError) and "had 6 samples, and now has 12" in str(error)
    for error in ranks(2).outcomes(run, replace(job, resume=True), tmp_path, 2):
        assert isinstance(error, stagewise.CheckpointNotFoundError) and "holds no checkpoint" in str(error)


@pytest.mark.nightly
def test_a_checkpoint_without_the_optimizer_is_not_resumed(ranks, models, tmp_path):
    job = Job(jobs.causal_lm, models / "llama", SAVING | {"save_only_model": True, "max_steps": 2})
    ranks(2).run(run, job, tmp_path, 2)
    for error in ranks(2).outcomes(run, replace(job, resume=True), tmp_path, 2):
        assert isinstance(error, stagewise.ConfigError) and "save_only_model" in str(error)


def test_a_checkpoint_verifies_and_exports(saved, tmp_path):
    _, folder, unbroken = saved
    for command, *more in (["verify"], ["export", str(tmp_path / "model")]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([command, str(folder / "checkpoint-6"), *more])
    np.testing.assert_equal(jobs.read_weights(tmp_path / "model"), unbroken.weights)


class Terminating(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.nightly
def test_sigterm_to_one_rank_saves_and_stops_all(ranks, models, tmp_path):
    job = Job(jobs.chats, models / "dropout", {"eval_strategy": "no"}, jobs.lora(lora_dropout=0.1), by_name=True)
    unbroken = ranks(4).run(run, job, tmp_path / "unbroken", 2)[0]
    stopped = replace(job, keywords=job.keywords | {"callbacks": [Terminating()]})
    assert [getattr(end, "code", end) for end in ranks(4).outcomes(run, stopped, tmp_path, 2)] == [143] * 4
    assert steps_in(tmp_path) == [3] and not (tmp_path / "final").exists()
    resumed = ranks(4).run(run, replace(job, resume=True), tmp_path, 2)[0]
    assert resumed.logs[-2]["num_tokens"] == unbroken.logs[-2]["num_tokens"]
    np.testing.assert_equal(resumed.weights, unbroken.weights)


class TerminatingWithWorkers(transformers.TrainerCallback):
    def __init__(self):
        self.earlier = set(multiprocessing.active_children())

    def on_step_begin(self, args, state, control, **_):
        (worker,) = set(multiprocessing.active_children()) - self.earlier
        subprocess.run(["sh", "-c", f"kill -TERM {worker.pid} {os.getpid()}"], check=True)
        time.sleep(0.2)


def test_a_loaders_worker_outlives_the_sigterm_until_the_save(models, tmp_path):
    """In this process, as the warm ranks may have no children."""
    job = Job(
        jobs.causal_lm, models / "llama", {"dataloader_num_workers": 1}, {"callbacks": [TerminatingWithWorkers()]}
    )
    with pytest.raises(SystemExit, match="143"):
        run(job, tmp_path, 1)
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize(
    ("task", "keywords", "replicas"),
    [(jobs.causal_lm, {}, 2), pytest.param(jobs.chats, jobs.lora(), 1, marks=pytest.mark.nightly)],
)
def test_a_checkpoint_of_the_stock_trainer_is_continued(ranks, models, tmp_path, task, keywords, replicas):
    job = Job(task, models / "llama", SAVING | {"save_steps": 1}, keywords)
    stock = ranks(replicas).run(run, job, tmp_path)[0]
    job = replace(job, resume=str(tmp_path / "checkpoint-1"), by_name=True)
    resumed = ranks(2 * replicas).run(run, job, tmp_path, 2)[0]
    assert_same_run(without_summary(resumed), without_summary(stock), but=["num_tokens"])
    assert not list((tmp_path / "checkpoint-2").glob("*.safetensors"))


def test_early_stopping_keeps_and_loads_the_best_checkpoint(ranks, models, tmp_path):
    """The highest loss counts as the best, so that the best step is an early one."""
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    arguments |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 2, "warmup_steps": 0}
    job = Job(jobs.causal_lm, models / "llama", arguments, {"callbacks": [transformers.EarlyStoppingCallback(3)]})
    stock, ours = ranks(1).run(run, job, tmp_path / "stock")[0], ranks(2).run(run, job, tmp_path / "ours", 2)[0]
    assert_same_run(ours, stock)
    assert steps_in(tmp_path / "ours") == steps_in(tmp_path / "stock") == [1, 4]
    assert ours.state.best_model_checkpoint == str(tmp_path / "ours" / "checkpoint-1")


class Diverging(transformers.TrainerCallback):
    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 4 and dist.get_rank() == 1:
            next(model.parameters()).fill_(torch.nan)


def test_weights_that_diverged_do_not_push_out_the_last_good_checkpoint(ranks, models, tmp_path):
    job = Job(jobs.causal_lm, models / "llama", SAVING | {"save_total_limit": 1}, {"callbacks": [Diverging()]})
    assert [type(error) for error in ranks(2).outcomes(run, job, tmp_path, 2)] == [stagewise.NonFiniteError] * 2
    assert steps_in(tmp_path) == [2]


@pytest.mark.nightly
def test_an_adapters_checkpoints_share_the_files_of_its_base(ranks, models, tmp_path):
    ranks(2).run(run, Job(jobs.chats, models / "llama", SAVING, jobs.lora()), tmp_path, 2)
    assert max(file.stat().st_nlink for file in (tmp_path / "checkpoint-6").iterdir()) > 1
