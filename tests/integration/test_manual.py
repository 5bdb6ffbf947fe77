"""Runs the `bash` blocks of the README and the manual. Those marked `sh` need a cluster, or are the tests."""

import gzip
import json
import re
import shlex
import subprocess
import sys
from glob import glob
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagewise.cli import main
from tests.integration.huggingface.test_example import SMOLLM2, small_stand_in
from tests.integration.training import jobs

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]


def commands(page):
    return "".join(re.findall(r"^```bash\n(.*?)^```", (jobs.ROOT / page).read_text(), re.MULTILINE | re.DOTALL))


def follow(page, folder):
    for name in ("run_llama_train.sh", "train_configs", "examples"):
        (folder / name).symlink_to(jobs.ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    environment = jobs.environment()
    done = subprocess.run(["bash", "-ec", commands(page)], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.nightly
def test_the_readme_trains_resumes_and_exports_and_the_commands_page_works_on_that_run(tmp_path, monkeypatch):
    # A folder of the same name wins over the Hub. The real model's steps take 1.6 GB each.
    source, tokenizer = small_stand_in(tmp_path / SMOLLM2)
    output = follow("README.md", tmp_path)
    assert "saved as PP=2, resumed as PP=3" in output and output.count("Training completed at step 20") == 2
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "my-smollm2").state_dict()
    trained = jobs.read_checkpoint(tmp_path / "outputs/lora_smollm2_135m/checkpoint/step-20")
    for name, weight in source.state_dict().items():
        layer = f"base_model.model.{name.removesuffix('.weight')}"
        if name.endswith("_proj.weight"):  # At the default alpha, which is twice the rank.
            update = 2 * trained[f"{layer}.lora_B.default.weight"] @ trained[f"{layer}.lora_A.default.weight"]
            assert update.abs().max() > 1e-4
            weight = weight + update
        torch.testing.assert_close(exported[name], weight, rtol=0, atol=1e-6)
    assert AutoTokenizer.from_pretrained(tmp_path / "my-smollm2").chat_template == tokenizer.chat_template
    monkeypatch.chdir(tmp_path)
    for line in commands("docs/commands.md").splitlines():
        with pytest.raises(SystemExit) as stopped:
            main([each for word in shlex.split(line, comments=True)[1:] for each in sorted(glob(word)) or [word]])
        assert stopped.value.code == 0, line
    assert (tmp_path / "my-model" / "config.json").exists() and (tmp_path / "weights.pt").exists()


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("training", "Training completed at step 6"),
        ("configuration", "checkpoint/step-2"),
        ("resuming", "saved as PP=2, resumed as TP=2"),
        ("data", "Training completed at step 4"),
    ],
)
def test_a_pages_commands_run_as_written(page, expected, tmp_path):
    (tmp_path / "corpus").mkdir()
    lines = "".join(json.dumps({"content": text}) + "\n" for text in list(topics.values())[:10])
    (tmp_path / "corpus" / "part.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    assert expected in follow(f"docs/{page}.md", tmp_path)


def test_the_readmes_loop_is_the_example_that_its_own_test_runs():
    example = (jobs.ROOT / "examples" / "own_loop.py").read_text()
    assert len(example.splitlines()) <= 15 and "rank" not in example
    assert f"```python\n{example}```" in PAGES[0].read_text()


def test_every_page_with_commands_is_run_and_every_link_leads_somewhere():
    assert {page.stem for page in PAGES if commands(page)} == {
        "README",
        "commands",
        "training",
        "configuration",
        "resuming",
        "data",
    }
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
    assert set(PAGES[1:]) <= {jobs.ROOT / link for page, link in links if page == PAGES[0]}
