"""From the meta device through stages on live ranks, and back. The judge is transformers."""

import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import stagewise
from stagewise.huggingface import build_on_meta, model_folder
from stagewise.tools import export_pretrained
from tests.integration.huggingface.models import (
    TOKENS,
    assert_identical,
    built,
    bytes_moved,
    empty_stages,
    loaded,
    make_source,
    on_meta,
    state_of,
    stored_tensors,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM")


def through_both_stages(part):
    """The logits, on the second rank."""
    if dist.get_rank() == 0:
        dist.send_object_list([part(TOKENS)], dst=1)
        return None
    dist.recv_object_list(received := [None], src=0)
    return part(*received[0]) if isinstance(received[0], tuple) else part(received[0])


@torch.no_grad()
def there_and_back(source, out):
    (part,), layout = empty_stages(source, 2, [dist.get_rank()])
    stagewise.load_pretrained(source, model=[part], layout=layout)
    stagewise.save_pretrained(out, model=[part], layout=layout)
    logits = through_both_stages(part)
    if logits is not None:  # Compared here, as the last bits depend on the number of threads.
        assert torch.equal(logits, loaded(source)(TOKENS).logits)


@pytest.mark.parametrize("family", [SMOLLM2, "llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe"])
def test_two_stages_compute_transformers_logits_and_export_the_sources_tensors(ranks, tmp_path, family):
    source = SMOLLM2 if family == SMOLLM2 else tmp_path / "source"
    original = loaded(source) if family == SMOLLM2 else make_source(source, family)
    ranks(2).run(there_and_back, source, tmp_path / "out")
    assert_identical(stored_tensors(tmp_path / "out"), stored_tensors(Path(str(model_folder(source)))))
    exported = loaded(tmp_path / "out")
    assert_identical(exported.state_dict(), original.state_dict())
    assert exported.generation_config.to_diff_dict() == original.generation_config.to_diff_dict()
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(place) for place in (tmp_path / "out", source))
    assert (ours.get_vocab(), ours.chat_template) == (theirs.get_vocab(), theirs.chat_template)


def sharded_there_and_back(source, out, pp_degree, dim):
    mesh = init_device_mesh("cpu", (pp_degree, dist.get_world_size() // pp_degree), mesh_dim_names=("pp", "dp"))
    model = on_meta(source)
    layout = stagewise.plan_stages(model, pp_degree)
    (part,) = stagewise.split_model(model, layout, mesh["pp"].get_local_rank())
    for number, layer in enumerate(part.model.layers):
        part.model.layers[number] = layer and checkpoint_wrapper(layer)
    fully_shard(part, mesh=mesh["dp"], shard_placement_fn=lambda weight: Shard(min(dim, weight.ndim - 1)))
    stagewise.materialize([part], "cpu")
    for _ in range(2):  # The first round also imports modules.
        before = bytes_moved()
        stagewise.load_pretrained(source, model=[part], layout=layout)
        stagewise.save_pretrained(out, model=[part], layout=layout, shard_bytes=50_000)
        read, written = (bytes_moved() - before).tolist()
    held = sum(weight.to_local().nbytes for weight in part.parameters())
    whole = {name: tensor.full_tensor().numpy() for name, tensor in part.state_dict().items()}
    return whole, read / held, written / held


@pytest.mark.parametrize(("world_size", "pp_degree", "dim"), [(4, 2, 0), (2, 1, 1), (2, 1, 2)])
def test_sharded_experts_are_read_and_written_by_their_holders(ranks, tmp_path, world_size, pp_degree, dim):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 256, "num_experts": 6, "tie_word_embeddings": True}
    original = make_source(tmp_path / "source", "qwen3_moe", **sizes).state_dict()
    results = ranks(world_size).run(sharded_there_and_back, tmp_path / "source", tmp_path / "out", pp_degree, dim)
    for whole, read, written in results:
        assert_identical({n: torch.from_numpy(t) for n, t in whole.items()}, {name: original[name] for name in whole})
        if dim == 0:  # Narrow columns are read with their rows, and gloo's sends count as writes.
            assert read < 1.1 and 0.8 < written < 1.2
    assert_identical(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "source"))
    assert loaded(tmp_path / "out").config.architectures == ["Qwen3MoeForCausalLM"]


@torch.no_grad()
def lora_run(source, folder, out):
    (part,), layout = empty_stages(source, 2, [dist.get_rank()], LORA)
    stagewise.load_pretrained(source, model=[part], layout=layout)
    with stagewise.Checkpointer(folder, model=[part], layout=layout) as checkpoints:
        before = through_both_stages(part)
        if not checkpoints.resume():
            for weight in part.parameters():
                weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
            checkpoints.save(1)
    stagewise.save_pretrained(out, model=[part], layout=layout)
    after = through_both_stages(part)
    return None if after is None else (before.numpy(), after.numpy())


def test_a_lora_model_starts_as_its_base_resumes_and_exports_an_adapter(ranks, tmp_path):
    source, run = tmp_path / "source", tmp_path / "run"
    base = make_source(source)(TOKENS).logits.detach()
    _, (before, trained) = ranks(2).run(lora_run, source, run, tmp_path / "first")
    _, (_, resumed) = ranks(2).run(lora_run, source, run, tmp_path / "second")
    export_pretrained(run / "step-1", tmp_path / "third")
    assert torch.equal(torch.from_numpy(before), base) and (trained == resumed).all() and (trained != before).any()
    for out in ("first", "second", "third"):
        adapted = peft.PeftModel.from_pretrained(loaded(source), tmp_path / out)
        assert torch.equal(adapted(TOKENS).logits, torch.from_numpy(trained))
    adapted.save_pretrained(tmp_path / "theirs")
    assert_identical(stored_tensors(tmp_path / "first"), stored_tensors(tmp_path / "theirs"))


@torch.no_grad()
def unfreeze_the_last_norm(source, folder):
    (part,), layout = empty_stages(source, 2, [dist.get_rank()], peft.LoraConfig(target_modules=["q_proj"]))
    stagewise.load_pretrained(source, model=[part], layout=layout)
    if dist.get_rank() == 1:
        part.base_model.model.model.norm.weight.requires_grad_().mul_(2)
    stagewise.save(folder / "alone", model=[part], layout=layout)
    with stagewise.Checkpointer(folder, model=[part], layout=layout) as checkpoints:
        checkpoints.save(1)


def test_an_adapters_export_has_the_base_weights_that_a_later_stage_trained_with_no_optimizer_state(ranks, tmp_path):
    norm = make_source(tmp_path / "source").model.norm.weight
    ranks(2).run(unfreeze_the_last_norm, tmp_path / "source", tmp_path / "run")
    for step in ("alone", "step-1"):
        export_pretrained(tmp_path / "run" / step, tmp_path / step)
        adapted = peft.PeftModel.from_pretrained(loaded(tmp_path / "source"), tmp_path / step)
        assert torch.equal(adapted.base_model.model.model.norm.weight, 2 * norm), step


@torch.no_grad()
def sharded_adapter_run(source, out, config):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    torch.manual_seed(5 + dist.get_rank())
    model = build_on_meta(source, peft_config=config, vocab_size=64, tokenizer=source)
    layout = stagewise.plan_stages(model, 2)
    (part,) = stagewise.split_model(model, layout, mesh["pp"].get_local_rank())
    stagewise.materialize(fully_shard(part, mesh=mesh["dp"]), "cpu")
    pipeline = SimpleNamespace(parts=[part], layout=layout)
    stagewise.load_pretrained(source, model=pipeline)
    first = {name: tensor.full_tensor().numpy().copy() for name, tensor in part.state_dict().items()}
    for weight in part.parameters():
        weight += 0.1 * weight.requires_grad
    stagewise.save_pretrained(out, model=pipeline, merge=True)
    return first


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"target_modules": ["down_proj"], "use_dora": True, "trainable_token_indices": [63, 1, 61]},
    ],
)
def test_sharded_stages_start_an_adapter_as_one_process_does_and_merge_it(ranks, tmp_path, settings):
    source, config = tmp_path / "source", peft.LoraConfig(r=3, **settings)
    base = make_source(source)
    results = ranks(4).run(sharded_adapter_run, source, tmp_path / "out", config)
    torch.manual_seed(5)
    expected = state_of(built(source, peft_config=config, vocab_size=64)[0])
    for first in results:
        assert_identical({n: torch.from_numpy(t) for n, t in first.items()}, {name: expected[name] for name in first})
    base.resize_token_embeddings(64)
    model = peft.get_peft_model(base, config)
    trainable = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad}
    model.load_state_dict({name: tensor + 0.1 * (name in trainable) for name, tensor in expected.items()})
    torch.testing.assert_close(loaded(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-4)


def seven_steps(source, out):
    config = peft.LoraConfig(r=4, target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)
    pipe = stagewise.Pipeline.from_pretrained(source, peft_config=config)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.02)
    first = pipe.evaluate(input_ids=TOKENS, labels=TOKENS).item()
    for _ in range(7):
        pipe.forward_backward(input_ids=TOKENS, labels=TOKENS)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
    pipe.save_pretrained(out / "adapter")
    pipe.save_pretrained(out / "merged", merge=True)
    return first, pipe.evaluate(input_ids=TOKENS, labels=TOKENS).item()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_pipeline_exports_the_tied_adapter_that_it_trained(ranks, tmp_path):
    base = make_source(tmp_path / "source")
    (first, trained), _ = ranks(2).run(seven_steps, tmp_path / "source", tmp_path)
    shutil.rmtree(tmp_path / "source")
    assert trained < first - 1
    for model in (loaded(tmp_path / "merged"), peft.PeftModel.from_pretrained(base, tmp_path / "adapter")):
        assert model(TOKENS, labels=TOKENS).loss.item() == pytest.approx(trained, rel=1e-5)


def load_stage(source):
    parts, layout = empty_stages(source, 2, [dist.get_rank()])
    stagewise.load_pretrained(source, model=parts, layout=layout)


def test_a_shard_that_one_stage_needs_and_the_source_lacks_is_an_error_on_every_rank(ranks, tmp_path):
    make_source(tmp_path)
    os.remove(max(tmp_path.glob("*.safetensors")))
    (tmp_path / "model.safetensors.index.json").unlink()
    for error in ranks(2).outcomes(load_stage, tmp_path):
        assert isinstance(error, stagewise.IncompleteCheckpointError) and "lacks" in str(error)


def save_on_a_disk_that_is_full_for_the_second_rank(source, out):
    model = fully_shard(loaded(source), mesh=init_device_mesh("cpu", (2,)))
    with torch.no_grad():
        model.model.norm.weight += 1
    full = mock.patch("os.write", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full if dist.get_rank() == 1 else mock.MagicMock():
        stagewise.save_pretrained(out, model=model)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_rank_that_cannot_write_fails_all_and_leaves_the_folder_as_it_was(ranks, tmp_path, earlier):
    source, out = tmp_path / "source", tmp_path / "out"
    make_source(source)
    if earlier:
        shutil.copytree(source, out)
    for error in ranks(2).outcomes(save_on_a_disk_that_is_full_for_the_second_rank, source, out):
        assert isinstance(error, stagewise.StorageError) and "No space" in str(error)
    if earlier:
        assert {f.name: f.read_bytes() for f in out.iterdir()} == {f.name: f.read_bytes() for f in source.iterdir()}
    assert out.exists() == earlier


def save_badly(source, out, mistake):
    parts, layout = empty_stages(source, 2, [0 if mistake == "one stage twice" else dist.get_rank()])
    stagewise.load_pretrained(source, model=parts, layout=layout)
    if mistake == "ties drifted" and dist.get_rank() == 1:
        parts[0].lm_head.weight.data[3, 3] += 1
    if mistake == "a disk for each node":
        out = out.with_name(f"out{dist.get_rank()}")
        out.mkdir()
    stagewise.save_pretrained(out, model=parts, layout=layout)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [("ties drifted", "TiedWeights"), ("one stage twice", "no rank holds"), ("a disk for each node", "nodes share")],
)
def test_an_export_that_would_be_wrong_is_refused_on_every_rank(ranks, tmp_path, mistake, named):
    make_source(tmp_path / "source")
    for error in ranks(2).outcomes(save_badly, tmp_path / "source", tmp_path / "out", mistake):
        assert isinstance(error, stagewise.StagewiseError) and named in str(error)
    assert not list(tmp_path.glob("out*/config.json"))
