"""What goes over the wire to an object store: how many requests at once, how many bytes, and when some fail."""

import asyncio
import itertools
import os
from collections import Counter

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from stagewise import CorruptCheckpointError, StorageError, load, open_checkpoint, save
from stagewise.checkpoint.format.index import BLOCK_BYTES
from stagewise.checkpoint.load import shared_reads
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.storage import open_store, store
from stagewise.checkpoint.storage.s3 import BoundedS3, _Upload, part_bytes
from stagewise.tools.inspect import inspect_run
from tests.integration.faults.jobs import assert_all_raised, before, die
from tests.s3 import BUCKET, environment_set, with_environment
from tests.s3_proxy import running_proxy
from tests.unit.reliability.runs import Run, flipped

WIDTH = 1500
"""One layer with its optimizer state then takes 27 MB, or four parts."""


@pytest.fixture
def proxy(s3, monkeypatch):
    monkeypatch.setattr(store, "RETRY_DELAYS", (0.0,))
    with running_proxy(s3.server.endpoint) as proxy, environment_set(proxy.environment(s3.environment)):
        yield proxy


def open_uploads(s3):
    return s3.server.client.list_multipart_uploads(Bucket=BUCKET, Prefix=s3.key).get("Uploads", [])


def is_part(request):
    return "partNumber" in request.path


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.path


def is_data_read(request):
    return request.method == "GET" and request.path.endswith(".distcp")


def test_parts_and_ranges_travel_side_by_side(s3, proxy):
    run, proxy.latency = Run([0], WIDTH).go_to(1), 0.05
    save(s3.url, model=run.model, optimizer=run.optimizer)
    assert sum(map(is_part, proxy.requests)) == 4 and proxy.most_in_flight >= 3
    proxy.forget()
    load(s3.url, model=run.go_to(0).model, optimizer=run.optimizer)
    run.assert_at(1)
    assert proxy.most_in_flight >= 6 and proxy.bytes_fetched() < 1.01 * 12 * WIDTH**2


def test_many_small_tensors_take_few_requests(s3, proxy):
    run = Run(range(100)).go_to(1)
    save(s3.url, model=run.model, optimizer=run.optimizer)
    proxy.forget()
    load(s3.url, model=run.go_to(0).model, optimizer=run.optimizer)
    run.assert_at(1)
    assert sum(map(is_data_read, proxy.requests)) < 20


def test_one_tensor_is_fetched_without_its_neighbours(s3, proxy):
    run = Run([0, 1], 512).go_to(1)
    save(s3.url, model=run.model, optimizer=run.optimizer)
    proxy.forget()
    with open_checkpoint(s3.url) as checkpoint:
        assert torch.equal(checkpoint["1.weight"], run.model["1"].weight)
    assert proxy.bytes_fetched() < 1.05 * 4 * 512**2


@pytest.mark.parametrize("size", [0, 10**9, 10**12, 5 * 2**40])
def test_no_object_nears_the_cap_on_parts(size):
    assert size / part_bytes(size) <= 5000 and 5 << 20 <= part_bytes(size) <= 5 << 30


@pytest.mark.parametrize("fault", [503, "drop", "cut"])
def test_requests_that_are_throttled_or_dropped_are_sent_again(s3, proxy, fault):
    run, parts, reads, failed = Run([0], WIDTH), itertools.count(), itertools.count(), []

    def second_part_and_late_read(request):
        if (is_part(request) and next(parts) == 1) or (is_data_read(request) and next(reads) == 14):
            failed.append(request.method)
            return fault
        return None

    proxy.fault = second_part_and_late_read
    run.save_steps(s3.url, 1)
    assert run.go_to(0).resume(s3.url) == (1, 1)
    assert failed == ["PUT", "GET"] and not open_uploads(s3)


def test_bursts_of_throttling_cost_only_the_parts_that_they_hit(s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    attempts = Counter()

    def throttle_each_part_once(request):
        attempts[request.path] += 1
        return 503 if is_part(request) and attempts[request.path] == 1 else None

    proxy.fault = throttle_each_part_once
    Run([0], WIDTH).save_steps(s3.url, 1)
    assert sum(map(is_part, proxy.requests)) == 8 and Run([0], WIDTH).resume(s3.url) == (1, 1)


def test_nor_does_one_that_hits_the_request_which_completes_the_file(s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    faults = [503]
    proxy.fault = lambda request: faults.pop() if faults and is_completion(request) else None
    Run([0], WIDTH).save_steps(s3.url, 1)
    assert not faults and sum(map(is_part, proxy.requests)) == 4 and Run([0], WIDTH).resume(s3.url) == (1, 1)


def test_a_store_that_is_not_amazons_is_sent_no_crc_headers(s3, proxy):
    Run().save_steps(s3.url, 1)
    assert proxy.requests and not any(request.has_crc for request in proxy.requests)


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ("endpoint_url = http://127.0.0.1:1", "when_required"),
        ("services = own\n[services own]\ns3 =\n  endpoint_url = http://127.0.0.1:1", "when_required"),
        ("endpoint_url = http://127.0.0.1:1\nrequest_checksum_calculation = when_supported", None),
        ("region = us-east-1", None),
    ],
)
def test_nor_is_one_that_a_profile_names(tmp_path, profile, expected):
    """The client is only configured, and sends nothing."""
    (tmp_path / "config").write_text(f"[default]\n{profile}\n")
    files = {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    with environment_set(files):
        assert BoundedS3.configured().config_kwargs.get("request_checksum_calculation") == expected


def test_parts_that_share_a_slow_link_are_given_the_time_for_all_of_them(s3, proxy, monkeypatch):
    limits, wait_for = [], asyncio.wait_for
    monkeypatch.setattr(asyncio, "wait_for", lambda call, timeout: (limits.append(timeout), wait_for(call, timeout))[1])
    Run([0], WIDTH).save_steps(s3.url, 1)
    assert max(filter(None, limits)) > 45 + 12 * WIDTH**2 / (256 << 10)


def test_a_part_that_keeps_failing_commits_nothing_and_leaves_no_upload_open(s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    run = Run([0], WIDTH)
    run.save_steps(s3.url, 1)
    proxy.fault = lambda request: 500 if "partNumber=2" in request.path else None
    with pytest.raises(StorageError, match="step-2"):
        run.save_steps(s3.url, 2)
    assert not open_uploads(s3)
    assert run.resume(s3.url) == (1, 1) and s3.folders() == ["step-1"]


def die_before_the_last_part(url):
    before(_Upload, "complete", die)
    Run([0], WIDTH).save_steps(url, 1)


def test_the_next_launch_ends_a_killed_jobs_uploads(job, s3):
    job(1).outcomes(with_environment, s3.environment, die_before_the_last_part, s3.url)
    assert open_uploads(s3)
    assert Run().resume(s3.url) is None and not open_uploads(s3)


def test_setting_a_step_aside_is_one_small_write_and_a_later_save_moves_it(s3, proxy):
    Run().save_steps(s3.url, 1, 2)
    abandoned = {file[7:]: s3.read(file) for file in s3.files() if file.startswith("step-2/")}
    proxy.forget()
    assert Run().resume(s3.url, 1) == (1, 1)
    changes = [request for request in proxy.requests if request.method in ("PUT", "POST", "DELETE")]
    assert [request.path.rpartition("/")[2] for request in changes if "step" in request.path[6:]] == [".set-aside"]
    overview = inspect_run(RunFolder(open_store(s3.url)))
    assert ([row.step for row in overview.steps], overview.set_aside) == ([1], ["step-2"])
    Run().save_steps(s3.url, 3, 4, keep=3)
    assert s3.folders() == ["step-1", "step-2", "step-3", "step-4"]  # The marked step takes no place, and stays.
    assert Run().resume(s3.url, 1) == (1, 1)

    copies = itertools.count()
    proxy.fault = lambda request: 500 if request.is_copy and next(copies) else None
    with pytest.raises(StorageError):
        Run().save_steps(s3.url, 2)
    proxy.fault = lambda request: None
    proxy.forget()
    with (run := Run()).checkpointer(s3.url) as checkpointer:
        checkpointer.resume()
        run.save(checkpointer, 2, state=20)
    assert sum(request.is_copy for request in proxy.requests) == len(abandoned) - 1
    assert {file: s3.read(f"step_2.abandoned/{file}") for file in abandoned} == abandoned
    assert Run().resume(s3.url, 2, read_only=True) == (2, 20)


INDEX_AND_FRAME_BYTES = 16 << 10
"""Each rank reads the index for itself, and the archive's bytes around each tensor."""

PLACEMENTS = {
    "4 replicas": [Replicate(), Replicate()],
    "2 replicas of 2 row shards": [Replicate(), Shard(0)],
    "2 replicas of 2 column shards": [Replicate(), Shard(1)],
    "4 row shards": [Shard(0), Shard(0)],
    "4 column shards": [Shard(1), Shard(1)],
    "rows and columns": [Shard(0), Shard(1)],
}


def weights(seed, scale=1):
    """Only the rows of `b` straddle the blocks that checksums cover."""
    torch.manual_seed(seed)
    shapes = {"a": (2048, 1024), "b": (1536 * scale, 1023), "c": (7, 5, 3), "d": (1024 * scale, 2048)}
    model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
    model.register_buffer("count", torch.tensor(seed))
    return model


def load_sharded(url, placements, dtype=torch.float32, scale=1):
    model, mesh = weights(1, scale).to(dtype), init_device_mesh("cpu", (2, 2))
    for name, weight in model.items():
        model[name] = nn.Parameter(distribute_tensor(weight.data, mesh, placements))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_reads, "_MESSAGE_BYTES", 2 << 20)
        load(url, model=model)
    for name, weight in weights(0, scale).items():
        assert torch.equal(model[name].full_tensor(), weight.to(dtype))
    assert model.count == 0


@pytest.mark.parametrize("placements", PLACEMENTS.values(), ids=PLACEMENTS)
@pytest.mark.parametrize("scale", [1, pytest.param(3, marks=pytest.mark.nightly)])
def test_the_ranks_fetch_a_checkpoint_once_and_one_block_more_for_each_cut(ranks, s3, proxy, placements, scale):
    """Four ranks cut `b` in three places, whatever its size. Both sides of a cut verify the block that it lies in."""
    save(s3.url, model=weights(0, scale))
    size = sum(len(s3.read(file)) for file in s3.files())
    proxy.forget()
    call = load_sharded, s3.url, placements, torch.float32, scale
    ranks(4).run(with_environment, proxy.environment(s3.environment), *call)
    assert 0.99 * size < proxy.bytes_fetched() <= size + 3 * BLOCK_BYTES + 4 * INDEX_AND_FRAME_BYTES


def test_so_they_do_one_of_stock_dcp_into_another_dtype(ranks, s3, proxy):
    dcp.save(weights(0).state_dict(), checkpoint_id=s3.url, no_dist=True)
    size = sum(len(s3.read(file)) for file in s3.files())
    proxy.forget()
    call = load_sharded, s3.url, PLACEMENTS["2 replicas of 2 column shards"], torch.bfloat16
    ranks(4).run(with_environment, proxy.environment(s3.environment), *call)
    assert proxy.bytes_fetched() <= 1.1 * size


def resume_replica(url):
    return Run([0, 1], 700).resume(url)


def test_damage_that_one_replica_finds_is_everyones(ranks, s3):
    Run([0, 1], 700).save_steps(s3.url, 1, 2)
    key = next(key for key in s3.files() if key.startswith("step-2/__0"))
    s3.write(key, flipped(s3.read(key), 8 * 9_000_000))
    outcomes = ranks(4).outcomes(with_environment, s3.environment, load_replica, f"{s3.url}/step-2")
    assert_all_raised(outcomes, CorruptCheckpointError, "fails its checksum")
    assert ranks(4).run(with_environment, s3.environment, resume_replica, s3.url) == [(1, 1)] * 4


def load_replica(url):
    run = Run([0, 1], 700)
    load(url, model=run.model, optimizer=run.optimizer)
