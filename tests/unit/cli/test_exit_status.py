"""A failure of storage exits 1 with one line, wherever it strikes. Only wrong use exits 2."""

import errno
import json
import os
import sys

import pytest
import transformers

from stagewise.checkpoint.storage import local
from tests.unit.tools.samples import Toy, stages_of, stock_save, trained, with_prefixes


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("command", ["export", "repair", "import"])
def test_a_full_disk_exits_1_and_leaves_nothing(run, tmp_path, monkeypatch, command):
    source, out = tmp_path / "in", tmp_path / ("out.pt" if command == "export" else "out")
    if command == "import":
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(source)
    else:
        stock_save(with_prefixes(stages_of(*trained(), [[0, 1], [2, 3]])), source)
    monkeypatch.setattr(local._LocalSink, "write", failing(errno.ENOSPC))
    result = run(command, source, out, "--json")
    assert (result.status, json.loads(result.out)["error"], out.exists()) == (1, "StorageError", False)


def test_a_file_that_may_not_be_read_exits_1_and_is_not_called_damaged(run, tmp_path, monkeypatch):
    stock_save(Toy().state_dict(), tmp_path)
    monkeypatch.setattr(local._LocalSource, "read_into", failing(errno.EACCES))
    result = run("verify", tmp_path)
    assert (result.status, result.out) == (1, "") and "Permission denied" in result.err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("form", [(), ("--json",)], ids=["text", "json"])
def test_a_report_that_does_not_fit_on_the_disk_exits_1(run, tmp_path, monkeypatch, form):
    stock_save(Toy().state_dict(), tmp_path)
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        result = run("verify", tmp_path, *form)
    assert (result.status, result.err.count("\n")) == (1, 1) and "No space left" in result.err
