"""Jobs that train transformers' own classes. The judge is transformers, in one process."""

import shutil

import pytest
import torch
import transformers

from tests.integration.commands.running import stagewise
from tests.integration.training import jobs
from tests.tiny_causal_lms import job_flags, save_tiny

SMALL = "--training.seq_len 32 --training.local_batch_size 6 --checkpoint.interval 1"
PROBE = "--experimental.custom_import tests.integration.commands.probe"
PP = "--parallelism.pipeline_parallel_degree"


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def loss_and_norm(model, batch):
    loss = torch.nn.functional.cross_entropy(model(batch["tokens"]).logits.flatten(0, 1), batch["labels"].flatten())
    loss.backward()
    return loss.item(), torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


def logged(folder, step):
    return dict(jobs.curve(folder))[step], dict(jobs.curve(folder, "grad_norm"))[step]


def test_a_tied_model_trains_on_two_stages_resumes_on_three_and_is_exported_after_its_source_has_gone(tmp_path):
    original = save_tiny(tmp_path / "source", "gemma2")
    flags = f"{job_flags(tmp_path / 'source')} {SMALL} {PROBE} --activation_checkpoint.mode full"
    jobs.train(tmp_path, f"{flags} --training.steps 1")
    jobs.train(tmp_path, f"{flags} --training.steps 2 {PP} 3")
    shutil.rmtree(tmp_path / "source")
    stagewise("export", jobs.step_folder(tmp_path, 1), tmp_path / "exported")

    assert original.state_dict().keys() <= jobs.read_checkpoint(jobs.step_folder(tmp_path, 2)).keys()
    for step, model in ((1, original), (2, loaded(tmp_path / "exported"))):
        expected = loss_and_norm(model, torch.load(tmp_path / f"batch-{step}.pt"))
        assert logged(tmp_path, step) == pytest.approx(expected, rel=1e-5)
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")("A stage", return_tensors="pt")
    assert model.generate(prompt.input_ids, min_new_tokens=3, max_new_tokens=3).shape[1] == len("A stage") + 3
    assert model.config.use_cache


def test_experts_train_alike_under_stages_with_fsdp_and_in_one_process(tmp_path):
    save_tiny(tmp_path / "source", "mixtral", tie_word_embeddings=True)
    flags = f"{job_flags(tmp_path / 'source')} {SMALL} --training.global_batch_size 12 --training.steps 2"
    validation = "--validation.enable --validation.freq 2 --validation.steps 1"
    last = "--checkpoint.last_save_in_hf --checkpoint.last_save_model_only"
    sharded = "--parallelism.data_parallel_shard_degree 2 --activation_checkpoint.mode selective"
    jobs.train(tmp_path / "split", f"{flags} {sharded} {last}")
    jobs.train(tmp_path / "whole", f"{flags} {PP} 1 {validation}")

    for step in (1, 2):
        assert logged(tmp_path / "split", step) == pytest.approx(logged(tmp_path / "whole", step), rel=1e-5)
    exported = loaded(jobs.step_folder(tmp_path / "split", 2)).state_dict()
    whole = jobs.read_checkpoint(jobs.step_folder(tmp_path / "whole", 2))
    assert jobs.largest_difference(exported, {name: whole[name] for name in exported}) < 1e-4


def test_experts_train_with_the_balancing_loss_that_their_config_asks_for(tmp_path):
    original = save_tiny(tmp_path / "source", "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    # With an eps far above the gradients, Adam's first update is the gradient itself, and not only its sign.
    plain_step = "--optimizer.lr 1000 --optimizer.eps 1000 --optimizer.weight_decay 0 --training.max_norm inf"
    flags = f"{job_flags(tmp_path / 'source')} {SMALL} {PROBE} {plain_step} --lr_scheduler.warmup_steps 1"
    jobs.train(tmp_path, f"{flags} --training.steps 1")
    stagewise("export", jobs.step_folder(tmp_path, 1), tmp_path / "exported")

    batch, loss = torch.load(tmp_path / "batch-1.pt"), 0
    for tokens, labels in zip(batch["tokens"].split(2), batch["labels"].split(2), strict=True):
        output = original(tokens, labels=tokens, shift_labels=labels.contiguous())
        assert output.aux_loss > 1
        loss += output.loss / 3
    loss.backward()
    torch.optim.AdamW(original.parameters(), lr=1000, eps=1000, weight_decay=0).step()
    exported = loaded(tmp_path / "exported")
    assert logged(tmp_path, 1)[0] == pytest.approx(loss.item(), rel=1e-5)
    assert all(layer.mlp.gate.weight.grad.abs().max() > 1e-3 for layer in original.model.layers)
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=1e-5)
    assert exported.config.output_router_logits


def test_stages_compute_in_bfloat16_keep_float32_state_and_resume_bit_for_bit(tmp_path):
    original = save_tiny(tmp_path / "source", "llama", attention_dropout=0.0)
    flags = f"{job_flags(tmp_path / 'source')} {SMALL} --training.mixed_precision_param bfloat16 --training.steps 3"
    jobs.train(tmp_path, f"{flags} {PROBE}")
    batch, unbroken = torch.load(tmp_path / "batch-1.pt"), jobs.read_checkpoint(jobs.step_folder(tmp_path, 3))
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.cat([original(microbatch).logits for microbatch in batch["tokens"].split(2)])
    torch.testing.assert_close(batch["logits"], expected, rtol=0, atol=0)
    assert {tensor.dtype for tensor in jobs.trained_tensors(unbroken).values()} == {torch.float32}

    jobs.train(tmp_path, f"{flags} --checkpoint.load_step 1")
    jobs.assert_identical(jobs.read_checkpoint(jobs.step_folder(tmp_path, 3)), unbroken)
