"""What only a fresh process shows: its imports, its threads, its output, and downloads."""

import json
import os
import subprocess
import sys

import pytest

from tests.unit.trainer.data.jobs import job, sentences, word_tokenizer
from torchtitan.stagewise.data import build_tokenizer

LAUNCHER = """
import multiprocessing, sys
import psutil
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.data import build_dataloader, build_tokenizer, prepare_data

def threads():
    return {thread.id for thread in psutil.Process().threads()}

def rank(config):
    prepare_data(config, 2048)
    tokenizer = build_tokenizer(config)
    loader = build_dataloader(1, 0, tokenizer, config)
    batches = iter(loader)
    next(batches)
    assert ("datasets" in sys.modules) == (config.training.dataset_mode == "stream")
    tokenizer.encode_documents(["hello world"] * 1000)

before = threads()
jobs = [("pydoc", "auto", ""), ("a.jsonl", "cache", "words.json"), ("a.jsonl", "stream", "words.json")]
for dataset, mode, assets in jobs:
    config = JobConfig()
    config.training.dataset, config.training.dataset_mode, config.model.hf_assets_path = dataset, mode, assets
    config.training.seq_len, config.training.dataloader.num_workers = 16, 1
    prepare_data(config, 2048)
    assert threads() <= before
    assert not {"datasets", "pyarrow", "pandas"} & set(sys.modules)
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(".lock")]
    process = multiprocessing.get_context("fork").Process(target=rank, args=(config,), daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
"""


def test_preparing_is_silent_and_leaves_a_launcher_that_can_fork_its_ranks(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in sentences(3000)))
    word_tokenizer().save(str(tmp_path / "words.json"))
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", ""])
def test_transformers_reads_the_same_tokens_from_the_files_that_an_export_copies(name, tmp_path, monkeypatch):
    import huggingface_hub.constants
    from transformers import AutoTokenizer

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    config = job(assets=name, cache_folder=str(tmp_path / "cache"))
    build_tokenizer(config)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    ours = build_tokenizer(config)
    for file in ours.files:
        (tmp_path / file.name).write_bytes(file.read_bytes())
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    text = "Größe 12345, 日本語.\n    def f(x): pass"
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert (ours.bos_id, ours.eos_id, ours.get_vocab_size()) == (theirs.bos_token_id, theirs.eos_token_id, len(theirs))
