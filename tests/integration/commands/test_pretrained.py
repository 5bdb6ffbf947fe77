"""A real pretrained Llama with tied embeddings, there and back again. The judge is transformers."""

import pytest
import torch
import transformers

from tests.integration.commands.running import stagewise
from tests.integration.training import jobs
from tests.tiny_causal_lms import save_byte_tokenizer, save_tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOB = {"CONFIG_FILE": "train_configs/smollm2_135m.toml"}
SMALL = "--job.dump_folder outputs --training.seq_len 32 --training.local_batch_size 3"
PROBE = "--experimental.custom_import tests.integration.commands.probe"


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(
        model(batch["tokens"]).logits.flatten(0, 1), batch["labels"].flatten()
    ).item()


@pytest.mark.nightly
def test_it_is_imported_trained_on_two_stages_resumed_on_three_and_exported(tmp_path, record_property):
    stagewise("import", MODEL, tmp_path / "imported")
    start = f"--checkpoint.initial_load_in_hf false --checkpoint.initial_load_path {tmp_path / 'imported'}"
    jobs.train(tmp_path, f"{SMALL} {PROBE} {start} --training.steps 1", **JOB)
    original = loaded(MODEL)
    loss_gap = abs(jobs.curve(tmp_path)[0][1] - loss_of(original, torch.load(tmp_path / "batch-1.pt")))

    # Step 3 runs on the weights of step 2, so its logits are the trainer's own for that checkpoint.
    three = "--parallelism.pipeline_parallel_degree 3 --checkpoint.interval 2 --checkpoint.last_save_model_only"
    jobs.train(tmp_path, f"{SMALL} {PROBE} {start} {three} --training.steps 3", **JOB)
    assert [step for step, _ in jobs.curve(tmp_path)] == [1, 2, 3]
    assert [stage["rank"] for stage in stagewise("inspect", jobs.step_folder(tmp_path, 2), "--json")["stages"]] == [
        0,
        1,
        2,
    ]

    stagewise("export", jobs.step_folder(tmp_path, 2), tmp_path / "exported", "--shard-size", "200MB")
    exported, batch = loaded(tmp_path / "exported"), torch.load(tmp_path / "batch-3.pt")
    logit_gap = (exported(batch["tokens"]).logits - batch["logits"]).abs().max().item()
    record_property("gaps", {"loss": loss_gap, "logits": logit_gap})
    assert loss_gap < 1e-4 and logit_gap < 1e-4, (loss_gap, logit_gap)
    assert (original(batch["tokens"]).logits - batch["logits"]).abs().max() > 0.1, "training changed nothing"
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert exported.config.max_position_embeddings == original.config.max_position_embeddings
    chat = [{"role": "user", "content": "What is a stage?"}]
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(place) for place in (tmp_path / "exported", MODEL))
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


@pytest.mark.parametrize(
    "degrees",
    [
        "--parallelism.data_parallel_shard_degree 1",
        "--parallelism.pipeline_parallel_degree 1 "
        + " ".join(f"--parallelism.{kind}_degree 2" for kind in ("tensor_parallel", "data_parallel_shard")),
    ],
    ids=["two stages", "tensor parallel with FSDP"],
)
def test_a_job_loads_and_saves_tied_weights_in_hugging_faces_format(tmp_path, degrees):
    original = save_tiny(
        tmp_path / "small", "llama", tie_word_embeddings=True, intermediate_size=44, num_hidden_layers=2
    )
    last = "--checkpoint.last_save_in_hf --checkpoint.last_save_model_only"
    source = f"--model.hf_assets_path {tmp_path / 'small'} --optimizer.lr 1e-4 --optimizer.weight_decay 0"
    jobs.train(tmp_path, f"{SMALL} {degrees} {source} {last} --training.steps 1", **JOB)

    # One step of Adam moves no weight by more than the learning rate, and a misplaced one would be far off.
    saved = loaded(jobs.step_folder(tmp_path, 1))
    for name, tensor in original.state_dict().items():
        assert 0 < (saved.state_dict()[name] - tensor).abs().max() < 1.01e-4, name
    assert torch.equal(saved.lm_head.weight, jobs.read_checkpoint(jobs.step_folder(tmp_path, 1))["output.weight"])


def test_a_mixture_of_experts_starts_at_transformers_loss_and_an_export_that_was_cut_off_is_made_up(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.2}
    config = transformers.Qwen3MoeConfig(vocab_size=264, num_key_value_heads=2, head_dim=8, **sizes, **experts)
    original = transformers.Qwen3MoeForCausalLM(config)
    original.save_pretrained(tmp_path / "small")
    save_byte_tokenizer(tmp_path / "small")
    last = "--checkpoint.last_save_in_hf --checkpoint.last_save_model_only --training.steps 1"
    flags = f"{SMALL} {PROBE} --model.hf_assets_path {tmp_path / 'small'} {last}"
    jobs.train(tmp_path, flags, **JOB)
    assert jobs.curve(tmp_path)[0][1] == pytest.approx(loss_of(original, torch.load(tmp_path / "batch-1.pt")), abs=1e-4)

    folder = jobs.step_folder(tmp_path, 1)
    exported = {name: tensor.clone() for name, tensor in loaded(folder).state_dict().items()}
    for file in (folder / "config.json", *folder.glob("*.safetensors")):
        file.unlink()
    jobs.train(tmp_path, flags, **JOB)
    jobs.assert_identical(loaded(folder).state_dict(), exported)
