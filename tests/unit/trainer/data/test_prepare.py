import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import datasets
import pytest

from stagewise import ConfigError
from tests.unit.trainer.data.jobs import job, sentences, take, windows_of, word_tokenizer, write_shards, write_tiktoken
from torchtitan.stagewise.data import Tokenizer, build_dataloader, builders, child_process, hub, prepare_data


def test_after_preparing_no_rank_tokenizes_or_forks_whatever_its_seq_len(tokenizer, monkeypatch):
    texts = write_shards("data")
    prepare_data(job("data"), 2048)
    monkeypatch.delattr(Tokenizer, "encode_documents")
    monkeypatch.delattr(builders, "run_in_child")
    monkeypatch.delattr(child_process, "run_in_child")
    config = job("data", shuffle=False, seq_len=9)
    prepare_data(config, 2048)
    assert take(build_dataloader(1, 0, tokenizer, config), 1) == windows_of(texts, tokenizer, seq_len=9)[:2]


def test_a_stream_is_tried_once_and_outside_the_launcher(register, tmp_path):
    opened_here = []

    def loader(path):
        opened_here.append(path)
        with open("opened.log", "a") as log:
            log.write("opened\n")
        return datasets.Dataset.from_dict({"text": sentences(9)}).to_iterable_dataset()

    register("mine", loader)
    for _ in range(2):
        prepare_data(job("mine", dataset_path=str(tmp_path)), 2048)
    assert (opened_here, Path("opened.log").read_text()) == ([], "opened\n")


def test_a_vocabulary_larger_than_the_models_is_refused():
    with pytest.raises(ConfigError, match=r"has 2,048 tokens, but the vocabulary of llama3 debugmodel has only 2,047"):
        prepare_data(job(), 2047)


def test_pretrained_weights_are_not_given_llama_3s_rules_for_another_tiktoken_file():
    config = job("pydoc_validation", assets=write_tiktoken("tokenizer.model"))
    prepare_data(config, 2048)
    config.checkpoint.initial_load_in_hf = True
    with pytest.raises(ConfigError, match=r"not Llama 3's tiktoken file.*tokenizer\.json"):
        prepare_data(config, 2048)


def test_a_tokenizer_that_cannot_mark_the_end_of_a_document_gets_a_warning(caplog):
    word_tokenizer(["<unk>", "sheep"]).save("tokenizer.json")
    write_shards("data")
    prepare_data(job("data", assets="tokenizer.json"), 2)
    assert "documents run into each other" in caplog.text


@pytest.mark.parametrize("mode", ["cache", "stream"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('\n{"text": " "}\n', "é.jsonl holds no text"),
        ('{"text": "the"}', "é.jsonl holds 3 tokens"),
        ('{"text": "the"}\n{', "é.jsonl, line 2 is not valid JSON"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused_in_one_line(mode, content, message):
    Path("é.jsonl").write_text(content)
    with pytest.raises(ConfigError, match=message) as refusal:
        prepare_data(job("é.jsonl", dataset_mode=mode), 2048)
    assert "\n" not in str(refusal.value)


def test_validation_data_is_checked_only_when_validation_is_on():
    config = job("pydoc_validation")
    config.validation.dataset = "c4_test"
    prepare_data(config, 2048)
    config.validation.enable = True
    with pytest.raises(ConfigError, match=r"Pass --validation\.dataset pydoc_validation"):
        prepare_data(config, 2048)


@pytest.mark.parametrize("config", [job("c4"), job("owner/corpus"), job(assets="owner/model")])
def test_an_unreachable_hub_is_reported_within_seconds(config, point_hub_at):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_hub_at(closed.getsockname()[1])
        started = time.monotonic()
        with pytest.raises(ConfigError, match=r"cannot be fetched from the Hugging Face Hub .*refused"):
            prepare_data(config, 2048)
    assert time.monotonic() - started < 10


def test_offline_mode_is_named_as_the_cause():
    with pytest.raises(ConfigError, match=r"allenai/c4.*offline mode"):
        prepare_data(job("c4"), 2048)


@pytest.mark.parametrize(("code", "message"), [("RepoNotFound", "neither a local path nor"), ("GatedRepo", "is gated")])
def test_the_hubs_refusal_is_explained(code, message, point_hub_at):
    class Refusal(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_hub_at(server.server_port)
        with pytest.raises(ConfigError, match=f"owner/model.*{message}"):
            prepare_data(job(assets="owner/model"), 2048)
        server.shutdown()


def test_the_hubs_rate_limit_is_waited_out(point_hub_at):
    statuses = [429, 200]

    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b'{"sha": "1"}')

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_hub_at(server.server_port)
        hub.require_dataset("owner/corpus")
        server.shutdown()
    assert statuses == []
