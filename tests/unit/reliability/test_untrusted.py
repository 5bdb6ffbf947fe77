"""Other people's checkpoints are data."""

import io
import json
import os
import pickle
import random
import shutil
import tracemalloc
from operator import setitem
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash

import stagewise
from stagewise import ConfigError, CorruptCheckpointError, StagewiseError, UnsupportedCheckpointError
from stagewise.checkpoint.format import dcp_metadata as metadata
from stagewise.checkpoint.format import manifest, values
from tests.unit.reliability.runs import Run, flipped
from tests.unit.test_released_formats import FORMAT_1, Tiny

ESCAPES = ["../outside.distcp", "/outside.distcp", "a/../../outside.distcp", "..\\outside.distcp", "file://outside"]


class Call:
    """Unpickles as ``function(*arguments)``, with ``state`` set on the result."""

    def __init__(self, function, *arguments, state=None):
        self.recipe = function, arguments, state

    def __reduce__(self):
        return self.recipe


@pytest.fixture
def model():
    return Run([0]).model


@pytest.fixture
def stock(tmp_path, model):
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "stock", no_dist=True)
    return tmp_path / "stock"


@pytest.fixture
def ours(tmp_path, model):
    stagewise.save(tmp_path / "ours", model=model, extra={"step": 1})
    return tmp_path / "ours"


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "format-1")


def rewrite_manifest(folder, change):
    """Change a manifest, and give it a checksum that holds."""
    body = json.loads((folder / "stagewise.json").read_bytes())
    version, _ = body.pop("format_version"), body.pop("checksum")
    change(body)
    head, rest = f'{{"format_version":{version},', json.dumps(body, separators=(",", ":"))[1:]
    checksum = xxhash.xxh3_64_hexdigest((rest if version == 1 else head + rest).encode())
    (folder / "stagewise.json").write_text(f'{head}"checksum":"{checksum}",{rest}')


def rewrite_index(folder, change):
    """Change the parts of a small index as docs/format.md lays them out, and give each a checksum that holds."""
    (index_file,), (data_file,) = folder.glob("__index.*"), folder.glob("*.distcp")
    page, keys, files = map(json.loads, index_file.read_bytes().splitlines())
    footer = json.loads(data_file.read_bytes()[files[0][1][0] :])
    change(SimpleNamespace(page=page, keys=keys["keys"], files=files, footer=footer))

    def append(path, part):
        offset, raw = path.stat().st_size, json.dumps(part).encode()
        path.write_bytes(path.read_bytes() + raw)
        return [offset, len(raw), xxhash.xxh3_64_hexdigest(raw)]

    files[0][1], keys["pages"] = append(data_file, footer), [append(index_file, page)]
    root = {"keys": append(index_file, keys), "files": append(index_file, files)}
    rewrite_manifest(folder, lambda body: body.update(index=root))


def archive(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return io.BytesIO(stream.getvalue())


def test_code_in_metadata_is_not_run(stock, model, tmp_path):
    (stock / ".metadata").write_bytes(pickle.dumps(Call(os.mkdir, str(tmp_path / "ran"))))
    with pytest.raises(UnsupportedCheckpointError, match=r"posix\.mkdir"):
        stagewise.load(stock, model=model)
    assert not (tmp_path / "ran").exists()


def test_code_in_a_value_is_not_run(tmp_path, model):
    state = {**model.state_dict(), "note": Call(os.mkdir, str(tmp_path / "ran"))}
    dcp.save(state, checkpoint_id=tmp_path / "stock", no_dist=True)
    with pytest.raises(UnsupportedCheckpointError, match=r"note .* could run code"):
        stagewise.load(tmp_path / "stock", model=model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "value",
    [
        Call(np.ndarray, (1,), "O", bytes(8)),
        Call(np.dtype, "O8", False, True),
        Call(np.dtype, "f8", False, True, state=(3, "<", None, None, None, -1, -1, 63)),
        Call(np.dtype, "f8", False, True, state=(3, "<", None, ("a",), {"a": (np.dtype("f8"), 64)}, -1, -1, 0)),
        Call(np.dtype, [("a", "O")]),
        Call(np.dtype, "<M8[s]", state=(4, "<", None, None, None, -1, -1, 63, (None, (b"s", 1, 1, 1)))),
        Call(np.random.PCG64().__reduce__()[0], np.random.MT19937, state={"state": {"key": [1] * 624, "pos": -9}}),
    ],
    ids=["pointers", "object type", "forged flags", "field out of bounds", "object field", "time flags", "position"],
)
def test_numpy_objects_that_reach_raw_memory_are_refused(value):
    with pytest.raises(UnsupportedCheckpointError, match="NumPy"):
        values.decode(archive(value), "note")


def test_plain_data_comes_back_as_it_was_saved():
    arrays = [np.arange(6).astype(code).reshape(2, 3).T for code in ("?", "u4", ">i8", "f2", "c16", "U3", "S2")]
    plain = [b"", b"\xff", {1, 2}, 1 << 100, np.float32(1.5), np.zeros(0), random.Random(0).getstate()]
    for value in [*arrays, *plain, np.random.RandomState(0).get_state()]:
        found = values.decode(io.BytesIO(values.encode("note", value)), "note")
        assert type(found) is type(value)
        np.testing.assert_equal(found, value)


@pytest.mark.parametrize("value", [Call(os.getpid), np.array([None]), 1 << 3000], ids=["call", "objects", "huge"])
def test_a_value_that_could_not_be_loaded_is_refused_at_the_save(tmp_path, model, value):
    with pytest.raises(ConfigError, match="note holds"):
        stagewise.save(tmp_path / "step", model=model, extra={"note": value})
    assert not (tmp_path / "step").exists()


@pytest.mark.parametrize("file", ESCAPES)
def test_a_file_name_cannot_leave_the_folder(stock, ours, format_1, model, file):
    found = dcp.FileSystemReader(stock).read_metadata()
    next(iter(found.storage_data.values())).relative_path = file
    (stock / ".metadata").write_bytes(pickle.dumps(found))
    rewrite_manifest(format_1, lambda body: body["entries"]["blocks.0.weight"]["chunks"][0].update(file=file))
    rewrite_index(ours, lambda index: setitem(index.files[0], 0, file))
    for folder in (stock, ours, format_1):
        with pytest.raises(UnsupportedCheckpointError, match="outside the checkpoint's folder"):
            stagewise.load(folder, model=model)


@pytest.mark.parametrize("version", [4, 17, 99])
def test_a_newer_manifest_stops_the_job_and_is_not_taken_for_damage(tmp_path, version):
    Run().save_steps(tmp_path, 1, 2)
    path = tmp_path / "step-2/stagewise.json"
    raw = path.read_text()
    for newer in (raw.replace(":2,", f":{version},", 1), json.dumps(json.loads(raw) | {"format_version": version})):
        path.write_text(newer)
        with pytest.raises(UnsupportedCheckpointError, match=f"format version {version}.*Upgrade"):
            Run().resume(tmp_path)


def test_an_oversized_index_is_refused_unread(stock, ours, model):
    for path in (stock / ".metadata", ours / "stagewise.json"):
        os.truncate(path, 100 * manifest.MAX_BYTES)
        with pytest.raises(UnsupportedCheckpointError, match="the limit is"):
            stagewise.load(path.parent, model=model)


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body["entries"]["step"].update(chunks=[]),
        lambda body: body["entries"]["blocks.0.weight"].update(shape=["8", 8]),
        lambda body: body["entries"]["blocks.0.weight"].update(dtype="object"),
        lambda body: body["entries"]["blocks.0.weight"]["chunks"][0].update(payload="1"),
        lambda body: body["entries"]["blocks.0.weight"]["chunks"][0].update(offset=0.5),
        lambda body: body["entries"]["blocks.0.weight"]["chunks"][0].update(length=1 << 60),
        lambda body: body["entries"]["blocks.0.weight"]["chunks"][0].update(sizes=[1, 2]),
        lambda body: body["entries"].pop("embed.weight"),
        lambda body: body.update(world_size=float("inf")),
    ],
)
def test_a_manifest_that_makes_no_sense_is_called_corrupt(format_1, change):
    rewrite_manifest(format_1, change)
    with pytest.raises(CorruptCheckpointError):
        stagewise.load(format_1, model=Tiny())


@pytest.mark.parametrize(
    "change",
    [
        lambda index: setitem(index.keys["step"], 4, 0),
        lambda index: setitem(index.keys["0.weight"], 1, "object"),
        lambda index: setitem(index.keys["0.weight"], 2, ["8", 8]),
        lambda index: setitem(index.keys["0.weight"], 4, 2),
        lambda index: setitem(index.keys["0.weight"], 5, 7),
        lambda index: index.keys.pop("0.weight"),
        lambda index: setitem(index.page[0][0], 1, [4, 8]),
        lambda index: setitem(index.page[1], 0, -1),
        lambda index: setitem(index.footer[0], 3, 0.5),
        lambda index: setitem(index.footer[0], 4, 1 << 60),
        lambda index: index.footer.pop(0),
    ],
)
def test_an_index_that_makes_no_sense_is_called_corrupt(ours, model, change):
    untouched = shutil.copytree(ours, ours.with_name("untouched"))
    rewrite_index(untouched, lambda index: None)
    assert stagewise.load(untouched, model=model).extra == {"step": 1}
    rewrite_index(ours, change)
    with pytest.raises(CorruptCheckpointError):
        stagewise.load(ours, model=model)


@pytest.mark.parametrize(
    "raw", [b"\x80\x04Nr" + (1 << 24).to_bytes(4, "little") + b".", b"\x80\x05\x96" + (1 << 28).to_bytes(8, "little")]
)
def test_a_few_bytes_of_metadata_cannot_claim_much_memory(raw):
    tracemalloc.start()
    try:
        with pytest.raises(CorruptCheckpointError):
            metadata.decode(raw, ".metadata")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_cut_stock_metadata_gives_an_error_that_names_the_file(stock):
    raw = (stock / ".metadata").read_bytes()
    for length in range(0, len(raw), 11):
        with pytest.raises(StagewiseError, match=r"stock/\.metadata"):
            metadata.decode(raw[:length], "stock/.metadata")


def test_a_flipped_bit_in_a_stock_tensor_is_noticed(stock, model):
    path = next(stock.glob("*.distcp"))
    raw = path.read_bytes()
    path.write_bytes(flipped(raw, 8 * raw.index(model["0"].weight.detach().numpy().tobytes())))
    with pytest.raises(CorruptCheckpointError, match="fails its CRC"):
        stagewise.load(stock, model=model)
