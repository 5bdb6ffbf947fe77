"""A job that trains an adapter on chats. The judge is transformers, on each conversation alone."""

import shutil

import pytest
import torch
import transformers

from tests.integration.commands.running import stagewise
from tests.integration.training import jobs
from tests.tiny_causal_lms import job_flags, save_tiny
from tests.unit.trainer.data.chats import save_tokenizer, turns, write_records

# They are equally long, with answers of different lengths. Two fill a sample, so every step takes all eight once.
CHATS = [turns("abcdefghi"[:cut], "<tool>" + "abcdefghi"[cut:]) for cut in range(1, 9)]


def loss_of(model, tokenizer):
    total, count = 0, 0
    for messages in CHATS:
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(messages[1]["content"] + "<close>", add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


def test_an_adapter_trains_on_two_stages_resumes_under_fsdp_and_is_merged_after_its_source_has_gone(tmp_path):
    original = save_tiny(tmp_path / "source", "llama", tie_word_embeddings=True)
    tokenizer = save_tokenizer(tmp_path / "source")
    chats = write_records([{"messages": messages} for messages in CHATS], tmp_path / "chats.jsonl")
    flags = (
        f"{job_flags(tmp_path / 'source')} --lora.rank 4 --model.added_tokens '<tool>' --optimizer.lr 0.01 "
        f"--training.dataset {chats} --training.seq_len 64 --parallelism.pipeline_parallel_microbatch_size 1 "
        f"--validation.enable --validation.dataset {chats} --validation.freq 1 --validation.steps 1 "
        "--activation_checkpoint.mode full --checkpoint.interval 1 --lr_scheduler.decay_ratio 0"
    )
    output = jobs.train(tmp_path, f"{flags} --training.steps 2 --training.local_batch_size 4")
    sharded = "--parallelism.data_parallel_shard_degree 2 --training.local_batch_size 2"
    assert "resumed as PP=2 x FSDP=2" in jobs.train(tmp_path, f"{flags} --training.steps 4 {sharded}")
    shutil.rmtree(tmp_path / "source")
    stagewise("export", jobs.step_folder(tmp_path, 3), tmp_path / "merged", "--merge")

    assert "of which 7,456 train" in output
    tokenizer.add_tokens(["<tool>"])
    original.resize_token_embeddings(len(tokenizer))
    losses = dict(jobs.curve(tmp_path))
    assert losses[1] == pytest.approx(loss_of(original, tokenizer), rel=1e-5)
    assert losses[1] > losses[2] > losses[3] > losses[4]
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    expected = loss_of(merged, transformers.AutoTokenizer.from_pretrained(tmp_path / "merged"))
    assert losses[4] == pytest.approx(expected, rel=1e-5)
    assert dict(jobs.curve(tmp_path, "validation_metrics/loss"))[3] == pytest.approx(expected, rel=1e-5)
    change = (merged.lm_head.weight - original.lm_head.weight).abs().amax(dim=1)
    assert change[:-1].max() == 0 and change[-1] > 1e-3
