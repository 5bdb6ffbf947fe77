"""Files that are written past the page cache."""

import errno
import fcntl
import os
import random

import pytest

from stagewise.checkpoint.storage import LocalStore

SIZES = [1, 4095, 4096, 3 << 20, 7, 9 << 20, 0, 4097]


def write_pieces(folder):
    chance, store = random.Random(0), LocalStore(str(folder))
    pieces = [chance.randbytes(size) for size in SIZES]
    store.uncached = True
    with store.create("file", sum(SIZES)) as sink:
        for piece in pieces:
            sink.write(piece)
    assert (folder / "file").read_bytes() == b"".join(pieces)


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def test_all_but_the_last_page_bypasses_the_cache(tmp_path, monkeypatch):
    try:
        os.close(os.open(tmp_path / "probe", os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder has no O_DIRECT")
    write, cached = os.write, []
    monkeypatch.setattr(
        os, "write", lambda file, data: (is_direct(file) or cached.append(len(data)), write(file, data))[1]
    )
    write_pieces(tmp_path)
    assert cached == [sum(SIZES) % 4096]


@pytest.mark.parametrize("refused_at", [0, 1, 2])
def test_a_file_system_that_refuses_it_gets_the_same_file(tmp_path, monkeypatch, refused_at):
    write, control, calls = os.write, fcntl.fcntl, iter(range(1, 100))

    def refusing_write(file, data):
        if is_direct(file) and next(calls) >= refused_at:
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(file, data[: 1 << 20])

    def refusing_control(file, command, flags=0):
        if not refused_at and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(file, command, flags)

    monkeypatch.setattr(os, "write", refusing_write)
    monkeypatch.setattr(fcntl, "fcntl", refusing_control)
    write_pieces(tmp_path)
