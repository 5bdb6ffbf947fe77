"""The guide's program runs, on a tiny model under SmolLM2's name, and three lines set it apart from the stock one."""

import contextlib
import difflib
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.integration.hf_trainer import jobs

ROOT = Path(__file__).parents[3]
EXAMPLE = (ROOT / "examples" / "finetune_with_trl.py").read_text()
STOCK = (
    EXAMPLE.replace("stagewise.integrations.trl", "trl").replace("PipelineSFT", "SFT").replace("    pp_degree=2,\n", "")
)


def run_script(script, folder):
    with jobs.as_under_torchrun(), contextlib.chdir(folder):
        names = {}
        exec(script, names)
        return jobs.Result(names["trainer"].state.log_history, jobs.read_weights(Path("outputs/sft")), None, None)


@pytest.mark.nightly
def test_the_example_trains_the_adapter_of_the_stock_script(ranks, models, tmp_path):
    shown, merging = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "trainer.md").read_text(), re.DOTALL)
    assert shown == EXAMPLE
    assert sum(line.startswith("+") for line in difflib.ndiff(STOCK.splitlines(), EXAMPLE.splitlines())) == 3
    shutil.copytree(models / "llama", tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    stock = ranks(1).run(run_script, STOCK, tmp_path)[0]
    shutil.rmtree(tmp_path / "outputs")
    jobs.assert_same_run(ranks(2).run(run_script, EXAMPLE + merging, tmp_path)[0], stock)
    with contextlib.chdir(tmp_path):
        assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained("outputs/sft"), peft.PeftModelForCausalLM)
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained("outputs/sft").merge_and_unload()
        merged = transformers.AutoModelForCausalLM.from_pretrained("outputs/merged")
    torch.testing.assert_close(merged.state_dict(), adapted.state_dict())
