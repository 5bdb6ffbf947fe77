"""A data set on the Hub changes over time. A new run reads it as it is now, and a resumed run as it was."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import datasets
import huggingface_hub.constants
import pytest
import torch

import stagewise
from stagewise import ConfigError
from tests.unit.trainer.data.jobs import feed, job, sentences, windows_of
from torchtitan.stagewise.data import build_validation_dataloader, prepare_data

both_modes = pytest.mark.parametrize("mode", ["cache", "stream"])
OLD, NEW = sentences(20), sentences(20, start=500)


@pytest.fixture
def history(point_hub_at, monkeypatch):
    """The texts of each commit of `owner/corpus`, on a stand-in for the Hub."""
    commits = {"commit-1": OLD}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"sha": list(commits)[-1]}).encode())

    def load_dataset(path, name, split, streaming, revision=None):
        with open("downloads.log", "a") as log:
            print(revision, file=log)
        return datasets.Dataset.from_dict({"text": commits[revision or list(commits)[-1]]}).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_hub_at(server.server_port)
        yield commits
        server.shutdown()


def hub_job(mode):
    return job("owner/corpus", dataset_mode=mode, shuffle=False, cache_folder="cache")


def launch(config, tokenizer, state=None):
    with mock.patch.dict(os.environ):
        prepare_data(config, 2048)
        return feed(config, tokenizer, ranks=1, samples=4, state=state)


def save_step(config, state):
    config.checkpoint.enable = True
    folder = Path(config.job.dump_folder, config.checkpoint.folder, "step-2")
    stagewise.save(folder, model=torch.nn.Linear(1, 1), extra={"dataloader": state})


@both_modes
def test_a_new_run_reads_the_current_data(mode, history, tokenizer):
    assert launch(hub_job(mode), tokenizer)[0] == windows_of(OLD, tokenizer)[:4]
    history["commit-2"] = NEW
    assert launch(hub_job(mode), tokenizer)[0] == windows_of(NEW, tokenizer)[:4]


@both_modes
def test_a_resumed_run_keeps_its_own_data(mode, history, tokenizer):
    _, state = launch(hub_job(mode), tokenizer)
    history["commit-2"] = NEW
    seen, state = launch(hub_job(mode), tokenizer, state)
    assert seen + launch(hub_job(mode), tokenizer, state)[0] == windows_of(OLD, tokenizer)[4:12]


def test_a_relaunch_fetches_nothing_new_and_validates_on_the_same_data(history, tokenizer):
    config = hub_job("cache")
    config.validation.enable, config.validation.dataset, config.validation.seq_len = True, "owner/held-out", 15
    save_step(config, launch(config, tokenizer)[1])
    history["commit-2"] = NEW
    prepare_data(config, 2048)
    inputs, _ = next(iter(build_validation_dataloader(1, 0, tokenizer, config)))
    assert inputs["input"][0].tolist() == list(windows_of(OLD, tokenizer)[0][:-1])
    assert set(Path("downloads.log").read_text().split()) == {"commit-1"}


def test_only_offline_mode_lets_a_new_run_take_the_cached_copy_unchecked(history, tokenizer, monkeypatch):
    config = hub_job("cache")
    first, state = launch(config, tokenizer)
    history.clear()  # The stand-in now answers with no commit.
    with pytest.raises(ConfigError, match=r"cannot be fetched.*HF_HUB_OFFLINE=1"):
        launch(config, tokenizer)
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert launch(config, tokenizer)[0] == first
    save_step(config, state)
    assert launch(config, tokenizer, state)[0] == windows_of(OLD, tokenizer)[4:8]
