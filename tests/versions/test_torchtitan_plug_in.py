"""The plug-in beside stock torchtitan 0.4. `scripts/test_versions.sh` builds the environment for it."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from stagewise import open_checkpoint

pytestmark = pytest.mark.skipif(not metadata.version("torchtitan").startswith("0.4."), reason="needs torchtitan 0.4")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchtitan")
    texts = [" ".join(text.split()) for text in list(topics.values())[:20]]
    (data := folder / "tests/assets/c4_test").mkdir(parents=True)
    (data / "data.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(texts, trainers.WordLevelTrainer(vocab_size=2000, special_tokens=["<unk>", "</s>"]))
    (folder / "assets").mkdir()
    tokenizer.save(str(folder / "assets" / "tokenizer.json"))
    (folder / "assets" / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    shutil.copy(Path(__file__).with_name("recipes_on_cpu.py"), folder)
    return folder


def run(work, fails=False, **job):
    """All that the job prints."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={job['pp']}"]
    command = [sys.executable, *launch, "-m", "torchtitan.train", "--module", "recipes_on_cpu", "--config", "job"]
    environment = os.environ | {"JOB": json.dumps(job), "OMP_NUM_THREADS": "1", "HF_HOME": str(work / "cache")}
    done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout[-4000:] + done.stderr[-8000:]
    return done.stdout + done.stderr


def train(work, **job):
    """Each step's loss and gradient norm."""
    results = re.findall(r"RESULT (\S+) (\S+) (\S+)", run(work, **job))
    return {int(step): (float(loss), float(norm)) for step, loss, norm in results}


def tensors(work, folder, step):
    """As stock DCP reads them."""
    dcp_to_torch_save(work / folder / "checkpoint" / f"step-{step}", work / "whole.pt")
    state = torch.load(work / "whole.pt", weights_only=False)
    weights = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return weights | {name: value for name, value in state["optimizer"].items() if name.startswith("state.")}


@pytest.fixture(scope="module")
def stock(work):
    return train(work, stock=True, pp=2, steps=5, folder="stock")


def test_losses_equal_stocks_and_a_signal_saves_and_stops(work, stock):
    job = {"pp": 2, "steps": 5, "folder": "ours", "checkpointer": {"async_mode": "async"}}
    first = train(work, signal_at=3, **job)
    assert list(first) == [1, 2, 3] and first | train(work, **job) == stock and len(stock) == 5
    torch.testing.assert_close(tensors(work, "ours", 5), tensors(work, "stock", 5), rtol=0, atol=0)


def test_it_resumes_a_run_that_stock_saved(work, stock):
    shutil.copytree(work / "stock/checkpoint/step-2", work / "taken over/checkpoint/step-2")
    assert train(work, pp=2, steps=5, folder="taken over") == {step: stock[step] for step in (3, 4, 5)}
    torch.testing.assert_close(tensors(work, "taken over", 5), tensors(work, "stock", 5), rtol=0, atol=0)


def test_a_module_list_with_tied_weights_saves_whole_and_resumes_on_one_stage(work):
    two = train(work, tied_list=True, pp=2, steps=4, folder="tied")
    saved = tensors(work, "tied", 4)
    assert {name.split(".")[1] for name in saved if name.startswith("layers.")} == set("012345")
    assert torch.equal(saved["tok_embeddings.weight"], saved["lm_head.weight"])
    with open_checkpoint(work / "tied/checkpoint") as checkpoint:
        assert len(checkpoint.layout.stages) == 2 and len(checkpoint.layout.ties) == 1

    # On one stage the tie is upstream's own single tensor, so this is the oracle for the sum and the clipping.
    shutil.copytree(work / "tied/checkpoint/step-2", work / "one/checkpoint/step-2")
    one = train(work, tied_list=True, pp=1, steps=4, folder="one")
    torch.testing.assert_close(one, {step: two[step] for step in (3, 4)}, rtol=1e-5, atol=0)
    resumed = tensors(work, "one", 4)
    for name in (name for name in saved if not name.startswith("state.")):
        assert (resumed[name] - saved[name]).norm() < 1e-4 * saved[name].norm(), name


def test_an_exclusion_applies_once_and_a_restart_goes_on_with_the_random_stream(work, stock):
    shutil.copytree(work / "stock/checkpoint/step-2", work / "once/checkpoint/step-2")
    job = {"pp": 1, "steps": 6, "folder": "once", "exclude": ["optimizer", "lr_scheduler"]}
    first, unbroken = run(work, **job), tensors(work, "once", 6)
    assert {int(value) for name, value in unbroken.items() if name.endswith(".step")} == {4}
    shutil.rmtree(work / "once/checkpoint/step-6")
    again = run(work, **job)
    torch.testing.assert_close(tensors(work, "once", 6), unbroken, rtol=0, atol=0)
    drawn, drawn_again = (re.findall(r"RANDOM [56] \S+", output) for output in (first, again))
    assert drawn == drawn_again and len(drawn) == 2


def test_an_excluded_model_is_not_loaded(work, stock):
    shutil.copytree(work / "stock/checkpoint/step-4", work / "fresh/checkpoint/step-4")
    loss, _ = train(work, pp=2, steps=5, folder="fresh", exclude=["model"])[5]
    assert abs(loss - stock[1][0]) < abs(loss - stock[5][0])


def test_weights_that_diverge_are_not_saved_and_a_restart_does_not_repeat_that(work):
    job = {"pp": 2, "steps": 4, "folder": "diverged", "spoil_at": 4, "fails": True}
    assert "the run has diverged" in run(work, **job)
    assert [step.name for step in (work / "diverged/checkpoint").glob("step*")] == ["step-2"]
    again = run(work, **job)
    assert "diverged at step 4" in again and "RESULT" not in again
