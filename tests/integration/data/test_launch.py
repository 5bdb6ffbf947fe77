"""What only a fresh process shows: its threads, its output, and downloads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.unit.trainer.data.jobs import job, sentences, word_tokenizer
from torchtitan.stagewise.data import build_tokenizer

LAUNCHER = """
import gc, multiprocessing, pathlib, sys
gc.disable()  # As run_llama_train.sh does.
import torchtitan.stagewise.launch.agent
pathlib.Path("imported").write_text(" ".join(sys.modules))

import psutil
from tests.unit.trainer.data.jobs import job, sentences, take, windows_of
from torchtitan.stagewise.data import build_dataloader, build_tokenizer, prepare_data

def threads():
    return {thread.id for thread in psutil.Process().threads()}

def rank(config):
    prepare_data(config, 2048)
    tokenizer = build_tokenizer(config)
    assert take(build_dataloader(1, 0, tokenizer, config), 1) == windows_of(sentences(20), tokenizer)[:2]
    list(tokenizer.encode_documents(sentences(1000)))  # This hangs in a fork of a process with a thread pool.

before = threads()
for mode, assets in [("auto", ""), ("cache", "words.json"), ("stream", "words.json")]:
    config = job("a.jsonl", assets=assets, dataset_mode=mode, shuffle=False)
    config.training.dataloader.num_workers = 1
    prepare_data(config, 2048)
    assert threads() <= before
    process = multiprocessing.get_context("fork").Process(target=rank, args=(config,), daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
"""


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    """How that program ended in a fresh interpreter, and the modules that the launcher's import brought."""
    tmp_path = tmp_path_factory.mktemp("launcher")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in sentences(3000)))
    word_tokenizer(["<unk>", "<s>", "</s>", "sheep", *map(str, range(9))]).save(str(tmp_path / "words.json"))
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    return done, (tmp_path / "imported").read_text().split()


def test_preparing_is_silent_and_leaves_a_launcher_that_can_fork_its_ranks(launcher):
    done, _ = launcher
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


def test_the_launcher_leaves_transformers_to_the_jobs_that_use_it(launcher):
    _, imported = launcher
    assert "torchtitan.train" in imported and "transformers.modeling_utils" not in imported
