"""Downloads from a stand-in for the Hub, on this machine, that counts its requests."""

import hashlib
import json
import os
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import torch.distributed as dist
from huggingface_hub import constants

import stagewise
from tests.integration.huggingface.models import empty_stages, make_source

NAME = "owner/model"


@pytest.fixture
def hub(tmp_path):
    """Serves a model. The first request of all is turned away as over the rate limit."""
    original = make_source(tmp_path / "source")
    files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    requests = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            limited, name = not requests, self.path.rpartition("/")[2]
            requests[self.command, name] += 1
            body = files.get(name, json.dumps({"siblings": [{"rfilename": each} for each in files]}).encode())
            self.send_response(429 if limited else 200)
            headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40}
            for key, value in (headers | {"Retry-After": 0}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests, original
        server.shutdown()


def load_on_two_nodes(url, folder, shared_cache):
    node = dist.get_rank() // 2
    parts, layout = empty_stages(folder / "source", 2, [node])
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(folder / f"cache{0 if shared_cache else node}"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    with (
        mock.patch.multiple(constants, **settings),
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
        mock.patch("socket.gethostname", return_value=f"node{node}"),
        mock.patch("os.fork", side_effect=AssertionError("forked with live process groups")),
    ):
        stagewise.load_pretrained(NAME, model=parts, layout=layout)
    return {name: tensor.numpy() for name, tensor in parts[0].state_dict().items()}


@pytest.mark.parametrize("shared_cache", [False, True])
def test_each_cache_is_filled_once_past_a_rate_limit_and_then_costs_no_request(ranks, hub, tmp_path, shared_cache):
    url, requests, original = hub
    for held in ranks(4).run(load_on_two_nodes, url, tmp_path, shared_cache):
        assert all((original.state_dict()[name].numpy() == value).all() for name, value in held.items())
    per_file = {count for (_, name), count in requests.items() if name != "model"}
    assert per_file == {1 if shared_cache else 2} and requests["GET", "tokenizer.json"]
    total = requests.total()
    ranks(4).run(load_on_two_nodes, url, tmp_path, shared_cache)
    assert requests.total() == total
