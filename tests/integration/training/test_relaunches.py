"""A launch does what its config asks for, the second time too, or does not start."""

import json
import os

import pytest
import torch

from tests.integration.training import jobs
from tests.integration.training.scenarios import live_state
from tests.integration.training.test_checkpoint_settings import PROBE, listing
from tests.tiny_causal_lms import save_tiny

ONE_RANK = "--parallelism.pipeline_parallel_degree 1"
SMALL = f"{jobs.NARROW} {ONE_RANK}"


def pretrained(folder):
    return f"--model.flavor pretrained --model.hf_assets_path {folder} {ONE_RANK} --training.steps 1"


def test_the_pretrained_flavor_has_its_weights_unless_a_key_says_random(tmp_path):
    embedding = save_tiny(tmp_path / "source", "llama").model.embed_tokens.weight
    flags = pretrained(tmp_path / "source")

    jobs.train(tmp_path, f"{flags} {PROBE} --checkpoint.no_enable")
    assert torch.equal(live_state(tmp_path, 0)["tok_embeddings.weight"], embedding)
    jobs.train(tmp_path, f"{flags} {PROBE} --checkpoint.no_enable --model.random_weights")
    assert not torch.equal(live_state(tmp_path, 0)["tok_embeddings.weight"], embedding)
    jobs.train(tmp_path, f"{flags} --checkpoint.create_seed_checkpoint")
    assert torch.equal(jobs.read_checkpoint(jobs.step_folder(tmp_path, 0))["tok_embeddings.weight"], embedding)


def test_weights_for_other_token_ids_or_another_rope_are_refused_unless_that_is_allowed(tmp_path):
    save_tiny(tmp_path / "source", "llama")
    save_tiny(tmp_path / "other", "llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    definition = json.loads((tmp_path / "other" / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]
    (tmp_path / "other" / "tokenizer.json").write_text(json.dumps(definition))
    other = pretrained(tmp_path / "other")

    initial = f"{other} --checkpoint.initial_load_in_hf --checkpoint.initial_load_path {tmp_path / 'source'}"
    assert "rope_theta was 10000.0 and is 500.0" in jobs.train(tmp_path, initial, status=2)
    assert "other ids" in jobs.train(tmp_path, f"{initial} --checkpoint.allow_mismatch model", status=2)

    jobs.train(tmp_path, pretrained(tmp_path / "source"))
    resume = f"{other} --training.steps 2 --checkpoint.allow_mismatch model"
    assert "--checkpoint.allow_mismatch tokenizer" in jobs.train(tmp_path, resume, status=2)
    assert listing(tmp_path) == ["step-1"]
    jobs.train(tmp_path, f"{resume},tokenizer")
    assert listing(tmp_path) == ["step-1", "step-2"]


def test_an_exclusion_applies_to_the_first_load_and_a_restart_resumes_whole(tmp_path):
    jobs.train(tmp_path / "first", f"{SMALL} --training.steps 2")
    initial = f"--checkpoint.initial_load_path {jobs.step_folder(tmp_path / 'first', 2)}"
    excluded = "--checkpoint.exclude_from_loading optimizer,train_state,lr_scheduler,dataloader"
    flags = f"{SMALL} {initial} --checkpoint.no_initial_load_model_only {excluded} --checkpoint.interval 2"
    jobs.train(tmp_path, f"{flags} --training.steps 4")
    unbroken = jobs.read_checkpoint(jobs.step_folder(tmp_path, 4))
    assert unbroken["optimizer.state.norm.weight.step"] == 4

    os.rename(jobs.step_folder(tmp_path, 4), tmp_path / "never saved")  # As after a kill at step 3.
    assert "Resumed step 2 " in jobs.train(tmp_path, f"{flags} --training.steps 4")
    jobs.assert_identical(jobs.read_checkpoint(jobs.step_folder(tmp_path, 4)), unbroken)

    assert "count from step 0 again" in jobs.train(tmp_path / "first", f"{SMALL} {excluded}", status=2)


def test_a_run_keeps_its_batch_on_fewer_replicas(tmp_path):
    flags = f"{SMALL} --training.steps 3 --checkpoint.interval 1"
    jobs.train(tmp_path, flags, NGPU=2)
    unbroken = jobs.read_checkpoint(jobs.step_folder(tmp_path, 3))
    for step in (2, 3):
        os.rename(jobs.step_folder(tmp_path, step), tmp_path / f"never saved {step}")

    assert "global batch is 16 samples" in jobs.train(tmp_path, f"{flags} --training.local_batch_size 6", status=2)
    jobs.train(tmp_path, flags, NGPU=1)
    resumed = jobs.read_checkpoint(jobs.step_folder(tmp_path, 3))
    assert resumed["train_state.ntokens_seen"] == 3 * 16 * 64 and resumed["dataloader.samples"] == 3 * 16
    assert jobs.largest_difference(resumed, unbroken) < 1e-3


def test_a_loader_of_the_users_own_resumes_in_its_layout_and_is_refused_in_another(tmp_path):
    flags = f"{SMALL} --experimental.custom_import tests.integration.training.own_loader --model.name counting"
    jobs.train(tmp_path, f"{flags} --training.steps 1")
    jobs.train(tmp_path, f"{flags} --training.steps 2")
    assert jobs.read_checkpoint(jobs.step_folder(tmp_path, 2))["per_rank.0.dataloader.batches"] == 2
    two_replicas = f"{flags} --training.steps 3 --training.local_batch_size 4"
    assert "see its data again" in jobs.train(tmp_path, two_replicas, status=2, NGPU=2)


@pytest.mark.parametrize("how", ["", f"{ONE_RANK} --optimizer.early_step_in_backward"], ids=["stages", "early steps"])
def test_a_run_that_diverges_stops_within_a_log_interval_and_no_restart_repeats_it(narrow_run, how):
    flags = f"{how} --training.steps 40 --checkpoint.interval 20 --checkpoint.keep_latest_k 1 --metrics.log_freq 2"
    output = jobs.train(narrow_run, f"{jobs.NARROW} {flags} --optimizer.lr 1e30", status=1, PET_MAX_RESTARTS=1)
    assert output.count("the run has diverged") == 1 and "Traceback" not in output
    assert output.count("step: 10 ") == 1 and "step: 12 " not in output and "diverged at step 10" in output
    assert listing(narrow_run) == ["step-4", "step-8"]


def test_after_a_divergence_other_settings_may_start(tmp_path):
    flags = f"{SMALL} --training.steps 3 --checkpoint.no_enable"
    assert "the run has diverged" in jobs.train(tmp_path, f"{flags} --optimizer.lr 1e30", status=1)
    assert "Training completed at step 3" in jobs.train(tmp_path, flags)
