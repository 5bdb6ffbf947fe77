"""Checkpoints on a real S3 server."""

import os
import signal
from fnmatch import fnmatch
from functools import partial

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from stagewise import FolderInUseError, StagewiseError, StorageError, cli
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.data_file import DataFile
from stagewise.checkpoint.storage import store
from stagewise.checkpoint.storage.remote import RemoteStore
from tests.cases import case
from tests.integration.faults.jobs import assert_all_raised, before, die, hold_folder, own_stage, resume, save_steps
from tests.ranks import RankDied
from tests.s3 import SECRET, Prefix, environment_set, running_server, with_environment
from tests.unit.reliability.runs import DAMAGES, FILE_PATTERNS, Run, flipped, harmed


@pytest.mark.parametrize("background", [False, True], ids=["sync", "background"])
def test_a_run_saves_retires_and_resumes_on_another_layout(ranks, s3, background):
    s3.write("step-1/notes.txt", b"mine")
    options = {"keep": 2, "background": background}
    ranks(2).run(with_environment, s3.environment, save_steps, s3.url, [8, 9, 10, 10], options)
    assert s3.folders() == ["step-1", "step-10", "step-9"]
    assert len(s3.files()) == 1 + 2 * 5
    assert not any(SECRET.encode() in s3.read(file) for file in s3.files())
    assert ranks(2).run(with_environment, s3.environment, resume, s3.url) == [(10, 10)] * 2
    assert Run().resume(s3.url, 9) == (9, 9)
    assert s3.folders() == ["step-1", "step-10", "step-9"] and "step-10/.set-aside" in s3.files()


def test_a_file_of_several_upload_parts_comes_back_whole(s3):
    run = Run([0], width=2200)
    run.save_steps(s3.url, 1)
    assert run.go_to(0).resume(s3.url) == (1, 1)


def test_stock_dcp_reads_it_from_the_bucket(s3):
    run = Run()
    run.save_steps(s3.url, 1)
    found = {"0.weight": torch.zeros(8, 8)}
    dcp.load(found, checkpoint_id=f"{s3.url}/step-1", no_dist=True)
    assert torch.equal(found["0.weight"], run.model["0"].weight)


IN_CI = [("data", "flip"), ("index", "delete"), ("manifest", "cut")]


@pytest.mark.parametrize(("file", "harm"), [case(*damage, in_ci=damage in IN_CI) for damage in DAMAGES])
def test_a_damaged_step_is_set_aside_and_the_one_before_resumes(s3, file, harm):
    Run().save_steps(s3.url, 1, 2)
    key = next(key for key in s3.files() if fnmatch(key, f"step-2/{FILE_PATTERNS[file]}"))
    raw = s3.read(key)
    s3.delete(key) if harm == "delete" else s3.write(key, harmed(raw, harm))
    remains = [s3.read(key) for key in s3.files() if key.startswith("step-2/")]
    assert Run().resume(s3.url) == (1, 1)
    assert Run().resume(s3.url) == (1, 1) and s3.read("step-2/.set-aside") == b"step_2.damaged"
    Run().save_steps(s3.url, 2)
    assert [s3.read(key) for key in s3.files() if key.startswith("step_2")] == remains


def test_the_commands_work_on_a_bucket(s3, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The command sets it, and it must not outlast this test.

    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main(arguments)
        return ended.value.code, "".join(capsys.readouterr())

    Run().save_steps(s3.url, 1, 2)
    first, second = f"{s3.url}/step-1", f"{s3.url}/step-2"
    status, text = command("inspect", first, "--keys")
    assert status == 0 and "optimizer.state.1.weight.exp_avg" in text
    assert command("inspect", s3.url)[0] == command("verify", s3.url)[0] == command("diff", first, first)[0] == 0
    status, text = command("diff", first, second)
    assert status == 1 and "weight" in text
    key = next(key for key in s3.files() if key.startswith("step-2/__0"))
    s3.write(key, flipped(s3.read(key), 800))
    status, text = command("verify", second, "--json")
    assert status == 1 and key.removeprefix("step-2/") in text


def test_a_misspelt_bucket_is_an_error_and_is_not_created(s3):
    with pytest.raises(StorageError, match="folder or bucket exists"):
        Run().resume("s3://no-such-bucket/run", read_only=True)
    assert [bucket["Name"] for bucket in s3.server.client.list_buckets()["Buckets"]] == ["runs"]


def test_a_second_job_is_refused_until_the_first_has_died(job, ranks, s3):
    first = job(2)
    first.run(with_environment, s3.environment, hold_folder, s3.url)
    outcomes = ranks(2).outcomes(with_environment, s3.environment, resume, s3.url)
    assert_all_raised(outcomes, FolderInUseError, f"process {first.processes[0].pid} on")
    first.close()
    assert ranks(2).run(with_environment, s3.environment, resume, s3.url) == [(1, 1)] * 2


def overwrite_and_die(url):
    before(RemoteStore, "put", die, lambda _, name, __: name == commit.MANIFEST)
    run = own_stage()
    with run.checkpointer(url) as checkpointer:
        checkpointer.resume()
        run.save(checkpointer, 1, state=9)


def test_an_overwrite_killed_just_before_its_commit_leaves_the_old_step(job, s3):
    Run().save_steps(s3.url, 1)
    kept = {file: s3.read(file) for file in s3.files()}
    died, survived = job(2).outcomes(with_environment, s3.environment, overwrite_and_die, s3.url)
    assert isinstance(died, RankDied) and isinstance(survived, StagewiseError)
    assert Run().resume(s3.url) == (1, 1)
    assert {file: s3.read(file) for file in s3.files()} == kept


def signal_the_server_in_a_save(url, server, number, read_timeout):
    fsspec.config.conf["s3"] = {"config_kwargs": {"read_timeout": read_timeout}}
    run = own_stage()
    with run.checkpointer(url, keep=1, background=True) as checkpointer:
        run.save(checkpointer, 1)
        checkpointer.wait()
        store.RETRY_DELAYS = (0,)
        if dist.get_rank() == 1:
            once = [True]
            before(DataFile, "add_tensor", partial(os.kill, server, number), lambda *_: once and once.pop())
        run.save(checkpointer, 2)


@pytest.mark.nightly
def test_a_server_that_freezes_or_dies_in_a_save_is_an_error_on_every_rank(job, tmp_path):
    with running_server(tmp_path) as server, environment_set(server.environment):
        s3, pid = Prefix(server, "run"), server.process.pid
        call = with_environment, s3.environment, signal_the_server_in_a_save, s3.url, pid
        assert_all_raised(job(2).outcomes(*call, signal.SIGSTOP, 2, timeout=90), StorageError, f"{s3.url}/step-2")
        server.process.send_signal(signal.SIGCONT)
        assert Run().resume(s3.url, read_only=True) == (1, 1)
        call = with_environment, s3.environment, signal_the_server_in_a_save, f"{s3.url}-2", pid
        assert_all_raised(job(2).outcomes(*call, signal.SIGKILL, 15, timeout=90), StorageError, "Check the storage")
