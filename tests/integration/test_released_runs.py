"""Runs that release 0.1.0 saved on two stages resume bit for bit. Never write these fixtures again.

Matrix products round differently on other CPUs, so the oracles are stock DCP and what is computed on this machine.
"""

import shutil

import torch

from tests.integration.checkpoint import released_run
from tests.integration.training import jobs
from tests.integration.training.scenarios import TENSOR_TOLERANCE, live_state

RELEASE = jobs.ROOT / "tests" / "fixtures" / "release-0.1.0"


def plain_training_from(stored, steps):
    """The state of the unsplit model and its optimizer after more steps, with none of our code."""
    model = released_run.Model()
    model.load_state_dict({name: stored[name] for name in model.state_dict()})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    slots = ("step", "exp_avg", "exp_avg_sq")
    for name, parameter in model.named_parameters():
        optimizer.state[parameter] = {slot: stored[f"optimizer.state.{name}.{slot}"] for slot in slots}
    for step in steps:
        released_run.take_step(model, optimizer, step)
    state = dict(model.state_dict())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        state |= {f"optimizer.state.{name}.{slot}": optimizer.state[parameter][slot] for slot in slots}
    return state


def test_a_checkpointers_run_goes_on_as_a_plain_loop_does_and_its_old_step_is_retired(ranks, tmp_path):
    shutil.copytree(RELEASE / "library", tmp_path, dirs_exist_ok=True)
    reports = ranks(2).run(released_run.train, tmp_path, 5)
    assert reports == [(3, {"data": {"position": [3, 7]}}, {"seed": rank}) for rank in (0, 1)]
    expected = plain_training_from(jobs.read_checkpoint(RELEASE / "library" / "step-3"), steps=(4, 5))
    jobs.assert_identical(jobs.trained_tensors(jobs.read_checkpoint(tmp_path / "step-5")), expected)
    assert [folder.name for folder in tmp_path.glob("step*")] == ["step-5"]


def test_a_trainers_job_starts_from_the_stored_bits_and_ends_where_the_release_did(tmp_path):
    """The release ran `CONFIG_FILE=job.toml run_llama_train.sh` in the fixture's folder, through steps 3 and 6."""
    saved = RELEASE / "trainer" / "checkpoint"
    shutil.copytree(RELEASE / "trainer", tmp_path, ignore=shutil.ignore_patterns("checkpoint"), dirs_exist_ok=True)
    shutil.copytree(saved / "step-3", jobs.step_folder(tmp_path, 3))
    output = jobs.train(tmp_path, CONFIG_FILE="job.toml")
    assert "Resumed step 3 " in output and "WARNING" not in output, output
    jobs.assert_identical(live_state(tmp_path, 3), jobs.trained_tensors(jobs.read_checkpoint(saved / "step-3")))

    ours, theirs = jobs.read_checkpoint(jobs.step_folder(tmp_path, 6)), jobs.read_checkpoint(saved / "step-6")
    assert jobs.largest_difference(ours, theirs) < TENSOR_TOLERANCE / 10
    progress = theirs.keys() - jobs.trained_tensors(theirs).keys()  # Data position, schedule, random state.
    jobs.assert_identical({name: ours[name] for name in progress}, {name: theirs[name] for name in progress})
