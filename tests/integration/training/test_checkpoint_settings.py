import pytest
import torch

from stagewise import follow
from tests.integration.training import jobs
from tests.integration.training.scenarios import live_state

PROBE = "--experimental.custom_import tests.integration.training.probe"
PROBED_NARROW = f"{PROBE} --model.flavor narrow"


def listing(folder):
    return sorted(path.name for path in (folder / "outputs" / "checkpoint").glob("[!.]*"))


def test_a_changed_lr_and_layout_take_effect_and_the_log_says_so(narrow_run):
    changes = "--optimizer.lr 2e-4 --parallelism.pipeline_parallel_schedule Interleaved1F1B"
    decay = "--lr_scheduler.decay_ratio 0.5 --validation.enable --validation.steps 2"
    output = jobs.train(narrow_run, f"{jobs.NARROW} --training.steps 10 {changes} {decay}")
    assert "optimizer.lr changed from 0.0008 to 0.0002" in output
    assert "saved as PP=2, resumed as PP=2 (4 stages)" in output
    assert "training.steps was 8 and is 10" in output
    # The last 5 of 10 steps decay linearly to zero, which steps 9 and 10 reach two fifths and one fifth of.
    rates = dict(jobs.curve(narrow_run, "lr"))
    assert [rates[step] for step in (8, 9, 10)] == pytest.approx([8e-4, 2e-4 * 2 / 5, 2e-4 / 5])
    assert jobs.curve(narrow_run, "n_tokens_seen") == [(step, step * 8 * 64) for step in range(1, 11)]
    [(step, loss)] = jobs.curve(narrow_run, "validation_metrics/loss")
    assert step == 10 and 5 < loss < 8


def test_the_best_and_the_periodic_steps_are_kept_with_the_losses_that_were_logged(tmp_path):
    keep = "--checkpoint.keep_latest_k 1 --checkpoint.keep_every 3 --checkpoint.keep_best 1"
    validation = "--checkpoint.keep_best_by val_loss --validation.enable --validation.steps 1 --validation.freq 2"
    batches = "--parallelism.data_parallel_shard_degree 2 --training.local_batch_size 4 --training.global_batch_size 16"
    jobs.train(tmp_path, f"{jobs.NARROW} --training.steps 7 --checkpoint.interval 1 {keep} {validation} {batches}")
    losses, validated = dict(jobs.curve(tmp_path)), jobs.curve(tmp_path, "validation_metrics/loss")
    assert [step for step, _ in validated] == [1, 2, 4, 6]
    best, _ = min(validated, key=lambda pair: pair[1])
    steps = {checkpoint.step: checkpoint.metrics for checkpoint in follow(tmp_path / "outputs", timeout=0)}
    assert set(steps) == {3, 6, 7, best}
    for step, metrics in steps.items():
        logged = {"loss": losses[step]} | ({"val_loss": dict(validated)[step]} if step in dict(validated) else {})
        assert metrics == pytest.approx(logged, rel=1e-6)


def test_a_rollback_sets_later_steps_aside_and_a_weights_only_end_goes_on_only_if_asked_to(narrow_run, narrow_steps):
    weights_only = "--checkpoint.last_save_model_only --checkpoint.export_dtype bfloat16"
    jobs.train(narrow_run, f"{jobs.NARROW} --checkpoint.load_step 4 --training.steps 6 {weights_only}")
    assert listing(narrow_run) == ["step-4", "step-6", "step_8.abandoned"]
    assert jobs.curve(narrow_run) == jobs.curve(narrow_steps.folder)[:6]
    saved = jobs.read_checkpoint(jobs.step_folder(narrow_run, 6))
    assert len(saved) == 57 and {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}

    # The setting is still there, as at an automatic restart.
    extended = f"--checkpoint.load_step 4 --training.steps 7 --checkpoint.keep_latest_k 1 {PROBED_NARROW}"
    assert "holds weights only" in jobs.train(narrow_run, extended, status=2)
    output = jobs.train(narrow_run, f"{extended} --checkpoint.exclude_from_loading optimizer")
    assert "Resumed step 6, weights only," in output and "already rolled back to step 4" in output
    jobs.assert_identical(live_state(narrow_run, 6), {name: tensor.float() for name, tensor in saved.items()})
    assert dict(jobs.curve(narrow_run))[7] == pytest.approx(dict(jobs.curve(narrow_steps.folder))[7], rel=1e-2)
    assert listing(narrow_run) == ["step-7", "step_8.abandoned"]


def test_initial_load_path_gives_weights_only_and_the_first_step_can_be_saved(narrow_steps, tmp_path):
    source = jobs.step_folder(narrow_steps.folder, 8)
    first = "--checkpoint.enable_first_step_checkpoint --checkpoint.folder checkpoint"
    flags = f"{PROBED_NARROW} --checkpoint.initial_load_path '{source}' --training.steps 2 {first}"
    output = jobs.train(tmp_path, flags)
    assert "WARNING" not in output
    weights = {k: v for k, v in jobs.trained_tensors(jobs.read_checkpoint(source)).items() if "optimizer" not in k}
    jobs.assert_identical(live_state(tmp_path, 0), weights)
    assert listing(tmp_path) == ["step-1", "step-2"]


def test_load_only_writes_nothing_and_excluded_state_starts_afresh(narrow_run):
    flags = "--checkpoint.load_only --checkpoint.load_step 4 --checkpoint.exclude_from_loading optimizer,lr_scheduler"
    jobs.train(narrow_run, f"{flags} --training.steps 5 {PROBED_NARROW}")
    assert listing(narrow_run) == ["step-4", "step-8"]
    assert not [name for name in live_state(narrow_run, 4) if name.startswith("optimizer")]
    assert dict(jobs.curve(narrow_run, "lr"))[5] == pytest.approx(4e-4)  # The first step of the warm-up.


def test_a_damaged_newest_step_is_set_aside_and_the_run_ends_as_if_it_never_was(narrow_run, narrow_steps):
    file = next(jobs.step_folder(narrow_run, 8).glob("__1_*"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    output = jobs.train(narrow_run, f"{jobs.NARROW} --training.steps 8")
    assert "Step 8 is DAMAGED" in output and "Resumed step 4 " in output
    assert listing(narrow_run) == ["step-4", "step-8", "step_8.damaged"]
    jobs.assert_identical(*(jobs.read_checkpoint(jobs.step_folder(r, 8)) for r in (narrow_run, narrow_steps.folder)))


def test_a_job_in_the_spelling_of_2024_trains_on_two_stages_and_resumes(tmp_path):
    (tmp_path / "old.toml").write_text(
        "[training]\nbatch_size = 2\nseq_len = 32\nwarmup_steps = 1\nsteps = 2\n"
        '[experimental]\npipeline_parallel_degree = 2\npipeline_parallel_split_points = ["layers.2"]\n'
        "[checkpoint]\nenable_checkpoint = true\n"
    )
    output = jobs.train(tmp_path, CONFIG_FILE="old.toml")
    assert "layers.{2..5}, norm, output" in output and output.count("training.batch_size") == 1
    assert "Resumed step 2 " in jobs.train(tmp_path, "--training.steps 3", CONFIG_FILE="old.toml")
    assert jobs.read_checkpoint(jobs.step_folder(tmp_path, 3))["train_state.ntokens_seen"] == 3 * 2 * 32


@pytest.mark.nightly
def test_a_job_saves_resumes_and_retires_steps_in_an_object_store(s3, tmp_path, eight_steps):
    flags = f"--checkpoint.folder {s3.url} --checkpoint.keep_latest_k 1 --checkpoint.async_mode async"
    jobs.train(tmp_path, f"{flags} --training.steps 2")
    assert f"Resumed step 2 from {s3.url}/step-2 " in jobs.train(tmp_path, f"{flags} --training.steps 3")
    assert s3.folders() == ["step-3"]
    assert jobs.curve(tmp_path) == jobs.curve(eight_steps.folder)[:3]
