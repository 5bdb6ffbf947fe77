from pathlib import Path

import pytest
import torch
import transformers

from stagewise.cli import main
from tests import fork_server
from tests.integration.huggingface.models import LLAMA, assert_identical, loaded, make_source, stored_tensors

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune_pretrained.py"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_example_run_twice_trains_as_transformers_does_in_six_steps(tmp_path):
    # A folder of the same name wins over the Hub. The real model's steps take 1.6 GB each.
    source = tmp_path / SMOLLM2
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    expected = make_source(source, **LLAMA | {"vocab_size": len(tokenizer)}).train()
    tokenizer.save_pretrained(source)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for _ in range(2):
        result = fork_server.run(*launch, EXAMPLE, cwd=tmp_path)
        assert result.returncode == 0, result.stderr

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
