import json
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.integration.training import jobs
from tests.integration.training.scenarios import live_state

SETTINGS = (
    "--training.dataset c4_test --training.dataset_path data --model.hf_assets_path assets --training.seq_len 32 "
    "--training.mixed_precision_param float32 --lr_scheduler.warmup_steps 5 --lr_scheduler.total_steps 8 "
    "--checkpoint.enable --checkpoint.interval 2 --checkpoint.no_last_save_model_only"
)


def run_upstream(folder, flags):
    launch = "--standalone --local-addr 127.0.0.1 -m tests.integration.training.upstream_job"
    jobs.finish(jobs.start_torchrun(folder, f"{launch} {SETTINGS} {flags}"))


@pytest.fixture
def folder(tmp_path):
    texts = [" ".join(text.split()) for text in list(topics.values())[:20]]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(texts, trainers.WordLevelTrainer(vocab_size=2000, special_tokens=["<unk>", "</s>"]))
    (tmp_path / "assets").mkdir()
    tokenizer.save(str(tmp_path / "assets" / "tokenizer.json"))
    (tmp_path / "assets" / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return tmp_path


def test_upstreams_checkpoint_resumes_here_on_two_stages_and_upstream_starts_from_ours(folder):
    run_upstream(folder, "--training.steps 4")
    theirs = jobs.read_checkpoint(jobs.step_folder(folder, 4))

    ours = "--checkpoint.load_step 2 --training.steps 4 --training.no_shuffle --lr_scheduler.decay_ratio None"
    output = jobs.train(folder, f"{SETTINGS} {ours} --experimental.custom_import tests.integration.training.probe")
    assert "Resumed step 2 " in output
    jobs.assert_identical(
        live_state(folder, 2), jobs.trained_tensors(jobs.read_checkpoint(jobs.step_folder(folder, 2)))
    )
    resumed = jobs.read_checkpoint(jobs.step_folder(folder, 4))
    assert jobs.largest_difference(resumed, theirs) < 1e-4
    for name in ("train_state.step", "train_state.ntokens_seen", "lr_scheduler.last_epoch", "lr_scheduler._last_lr"):
        assert resumed[name] == theirs[name]

    whole = "--checkpoint.no_initial_load_model_only --checkpoint.exclude_from_loading dataloader"
    start = f"--checkpoint.initial_load_path {jobs.step_folder(folder, 4)} --job.dump_folder other {whole}"
    run_upstream(folder, f"--training.steps 5 {start}")
    jobs.assert_identical(live_state(folder, 4), jobs.trained_tensors(resumed))
