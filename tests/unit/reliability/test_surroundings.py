"""Stand-ins for what clusters and clouds do, and a workstation does not."""

import contextlib
import errno
import fcntl
import json
import os
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from stagewise import FolderInUseError, StagewiseError, plan_stages
from stagewise.checkpoint import open_store, without_secrets
from stagewise.checkpoint.run import lock
from stagewise.checkpoint.save import staging
from stagewise.checkpoint.storage import visibility
from stagewise.checkpoint.storage.direct_io import huge_pages
from stagewise.pipeline import ties
from tests.unit.reliability.runs import Run


def test_a_forked_worker_gets_no_copy_of_the_staging_memory():
    pages = huge_pages(1 << 21)
    pages[0] = 7
    if not (child := os.fork()):
        os._exit(pages[0])
    assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), pages[0]) == (0, 7)


def test_an_azure_url_keeps_its_container_and_loses_its_secrets():
    url = "abfss://runs@account.dfs.core.windows.net/a"
    assert without_secrets(f"cannot read {url}?sig=secret") == f"cannot read {url}"
    assert without_secrets("abfss://user:secret@account/a sftp://user@host/a") == "abfss://account/a sftp://host/a"


def test_an_empty_bucket_is_never_removed(monkeypatch):
    removed = []
    monkeypatch.setattr(
        MemoryFileSystem, "_strip_protocol", classmethod(lambda _, url: url.split("://")[-1])
    )  # As gcsfs.
    monkeypatch.setattr(MemoryFileSystem, "rmdir", lambda _, path: removed.append(path))
    for url in ("memory://bucket", "memory://bucket/run"):
        open_store(url).remove_if_empty()
    assert removed == ["bucket/run"]


def test_a_miss_that_an_nfs_client_has_cached_does_not_hide_a_new_folder(tmp_path, monkeypatch):
    store, stat, scandir, opened = open_store(tmp_path / "new/run"), os.stat, os.scandir, []
    store.make()
    store.put("probe", b"1")

    def cached_stat(path, **options):
        if "/new/" in str(path) and tmp_path not in opened:
            raise FileNotFoundError(errno.ENOENT, "cached")
        return stat(path, **options)

    monkeypatch.setattr(visibility, "_VISIBILITY_SECONDS", 1)
    monkeypatch.setattr(os, "stat", cached_stat)
    monkeypatch.setattr(os, "scandir", lambda path: (opened.append(path), scandir(path))[1])
    assert visibility.wait_for_file(store, "probe", bool) == b"1"


def test_a_dead_nodes_lock_on_nfs_3_runs_out_and_a_live_jobs_does_not(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs"), SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)
    with open(tmp_path / lock.LOCK_FILE, "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        print(json.dumps({"host": "a dead node", "pid": 1, "token": "0"}), file=held, flush=True)
        monkeypatch.setattr(lock, "LEASE_SECONDS", 0.1)
        with Run().checkpointer(tmp_path), pytest.raises(FolderInUseError):
            monkeypatch.setattr(lock, "LEASE_SECONDS", 30)
            Run().checkpointer(tmp_path)


def test_a_failure_to_pin_the_staging_memory_is_not_left_for_the_next_kernel(monkeypatch):
    pending = []

    def register(*_):
        pending.append("out of memory")
        return 2

    def launch_kernel(*_, device):
        assert device == torch.device("cuda")
        raise RuntimeError(pending.pop())

    runtime = SimpleNamespace(cudaHostRegister=register, cudaGetErrorString=lambda _: "out of memory")
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "ones", launch_kernel)
    with pytest.raises(StagewiseError, match=r"cudaHostRegister: out of memory.*save in the foreground"):
        staging._Arena(4096, torch.device("cuda"))
    assert not pending


@pytest.mark.parametrize("first", [nn.Linear(2, 2, device="meta"), nn.Identity()], ids=["no gradient", "no parameter"])
def test_a_stage_with_nothing_to_clip_sends_its_share_of_the_norm_from_the_accelerator(monkeypatch, first):
    """The meta device stands in for a GPU: NCCL refuses a tensor on the host."""
    layout, sent = plan_stages(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 2), []
    monkeypatch.setattr(ties, "_pipeline_rank", lambda *_: 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("meta"))
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: sent.append(tensor.device.type))
    ties.TiedWeights([first], layout).clip_grad_norm_(1.0)
    assert sent == ["meta"]
