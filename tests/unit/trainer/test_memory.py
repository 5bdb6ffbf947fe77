import copy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import transformers
from torchtitan.protocols.train_spec import get_train_spec

from stagewise import Pipeline
from stagewise.training.logits import cross_entropy
from tests.integration.stepping.oracle import assert_close, assert_same_gradients
from torchtitan.stagewise.config import load_config
from torchtitan.stagewise.launch.preflight import check_job
from torchtitan.stagewise.models.llama import Llama, LlamaArgs
from torchtitan.stagewise.parallel.estimate import estimate_job
from torchtitan.stagewise.parallel.loss import JobLoss, build_loss

CONFIGS = Path(__file__).parents[3] / "train_configs"
GIB = 2**30


def test_torchtitans_llama_3_8b_fits_two_gpus():
    for rank in estimate_job(str(CONFIGS / "llama3_8b.toml"), world_size=2).ranks:
        assert rank.total_bytes + 4 * GIB < rank.peak_bytes <= 72 * GIB


def test_transformers_llama_3_8b_fits_two_gpus(tmp_path):
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, max_position_embeddings=8192, dtype="bfloat16").save_pretrained(tmp_path)
    plan = estimate_job(str(CONFIGS / "transformers_llama3_8b.toml"), ["--model.hf_assets_path", str(tmp_path)], 2)
    assert plan.parameters == 8_030_261_248 and plan.dtype == "float32"
    for rank in plan.ranks:
        assert rank.total_bytes + 2 * GIB < rank.peak_bytes <= 72 * GIB


@pytest.mark.nightly
def test_llama_3_70b_fits_four_gpus_with_lora(tmp_path):
    sizes = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, **heads, max_position_embeddings=8192, dtype="bfloat16").save_pretrained(tmp_path)
    plan = estimate_job(str(CONFIGS / "lora_llama3_70b.toml"), ["--model.hf_assets_path", str(tmp_path)], 4)
    base, adapter = 70_553_706_496, 80 * 16 * (2 * (8192 + 8192) + 2 * (8192 + 1024) + 3 * (8192 + 28672))
    assert (plan.parameters, plan.trained_parameters) == (base + adapter, adapter)
    assert (plan.frozen_dtype, plan.dtype) == ("bfloat16", "float32")
    assert sum(rank.total_bytes for rank in plan.ranks) == 2 * base + 16 * adapter
    assert plan.disk_bytes == 2 * 2 * base + 3 * 12 * adapter
    for rank in plan.ranks:
        assert rank.total_bytes + 4 * GIB < rank.peak_bytes <= 72 * GIB


def test_the_schedule_decides_how_many_microbatches_are_kept():
    default = str(CONFIGS / "debug_model.toml")
    one_by_one = estimate_job(default).ranks
    all_at_once = estimate_job(default, ["--parallelism.pipeline_parallel_schedule", "GPipe"]).ranks
    assert [rank.microbatches_in_flight for rank in (*one_by_one, *all_at_once)] == [2, 1, 4, 4]
    assert all_at_once[0].activation_bytes == pytest.approx(2 * one_by_one[0].activation_bytes, rel=0.1)


@pytest.mark.parametrize(("megabytes", "warns"), [(110, True), (200, False)])
def test_the_launcher_warns_when_the_activations_do_not_fit_beside_the_state(monkeypatch, caplog, megabytes, warns):
    """Each of the default job's two ranks has 49 MB of state and over 10 MB of activations."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=megabytes * 10**6))
    check_job(load_config([]), 2, 2, estimate_memory=True)
    assert ("will not fit: pipeline rank 0" in caplog.text) == warns


@pytest.mark.parametrize("flags", [[], ["--compile.enable"]])
def test_the_loss_in_chunks_has_the_gradient_of_the_whole_loss(flags):
    model = Llama(LlamaArgs(dim=16, n_layers=1, n_heads=2, vocab_size=50, max_seq_len=9))
    tokens, labels = torch.randint(50, (2, 2, 9))
    labels[0, :5] = -100
    loss = JobLoss(build_loss(get_train_spec("llama3"), load_config(flags)), model)
    pipe = Pipeline(copy.deepcopy(model), loss=loss, count=loss.count, forward="own")
    whole = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
    whole.backward()
    with mock.patch.object(cross_entropy, "positions_in_a_chunk", return_value=4) as chunking:
        assert_close(pipe.forward_backward(**loss.microbatch(tokens, labels, {})), whole.detach())
    assert chunking.called
    assert_same_gradients(pipe, model)


def test_the_plan_gives_each_stages_share_of_the_time_and_the_bubble():
    default = str(CONFIGS / "debug_model.toml")
    balanced, lopsided = (
        estimate_job(default),
        estimate_job(default, ["--parallelism.pipeline_parallel_split_points", "layers.1"]),
    )
    assert [stage.time_share for stage in balanced.stages] == pytest.approx([0.5, 0.5], abs=0.06)
    assert lopsided.stages[0].time_share < 0.2 and 0.2 <= balanced.bubble < lopsided.bubble
