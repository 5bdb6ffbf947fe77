from pathlib import Path

import pytest
import torch
import transformers

from stagewise.cli import main
from tests import fork_server
from tests.integration.huggingface.models import LLAMA, assert_identical, loaded, make_source, stored_tensors

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune_pretrained.py"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def small_stand_in(source):
    """A folder of the same name wins over the Hub. The real model's steps take 1.6 GB each."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = make_source(source, **LLAMA | {"vocab_size": len(tokenizer), "num_hidden_layers": 3}).train()
    tokenizer.save_pretrained(source)
    return model, tokenizer


def run_on_two_ranks(example, folder):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = fork_server.run(*launch, example, cwd=folder)
    assert result.returncode == 0, result.stderr


def test_the_readmes_loop_trains_as_transformers_does_in_one_process(tmp_path):
    expected, tokenizer = small_stand_in(tmp_path / SMOLLM2)
    run_on_two_ranks(EXAMPLE.with_name("own_loop.py"), tmp_path)

    optimizer = torch.optim.AdamW(expected.parameters(), lr=1e-4)
    for texts in [["Stages keep their names.", "Any batch."], ["They train as one model does."]]:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        expected(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    trained = loaded(tmp_path / "outputs" / "model")
    torch.testing.assert_close(trained.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


def test_the_example_run_twice_trains_as_transformers_does_in_six_steps(tmp_path):
    source = tmp_path / SMOLLM2
    expected, tokenizer = small_stand_in(source)
    for _ in range(2):
        run_on_two_ranks(EXAMPLE, tmp_path)

    tokens = tokenizer(["Stages keep their names."], return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(expected.parameters(), lr=1e-4)
    for _ in range(6):
        expected(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    out = tmp_path / "outputs"
    # A step moves a weight by about 1e-4.
    torch.testing.assert_close(loaded(out / "model").state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(out / "model").chat_template == tokenizer.chat_template
    assert len(EXAMPLE.read_text().splitlines()) <= 25

    source.rename(tmp_path / "moved")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(out / "steps" / "step-6"), str(out / "exported")])
    assert_identical(stored_tensors(out / "exported"), stored_tensors(out / "model"))
    assert (out / "exported" / "tokenizer.json").read_bytes() == (tmp_path / "moved" / "tokenizer.json").read_bytes()
