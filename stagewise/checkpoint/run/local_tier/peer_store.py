"""A snapshot as one store: a file is read from this node if it has an intact copy, and else from a rank that has."""

import contextlib
import errno
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stagewise.checkpoint.collectives import REPLY_TAG, REQUEST_TAG, Collectives, lost_contact_as_error
from stagewise.checkpoint.format.tensor_bytes import host_bytes
from stagewise.checkpoint.run.local_tier.folder import SnapshotFile
from stagewise.checkpoint.run.local_tier.nodes import Nodes
from stagewise.checkpoint.storage import LocalStore
from stagewise.checkpoint.storage.store import Source
from stagewise.errors import LostRankError

_STOP = -1
_NO_LIMIT = timedelta(days=30)  # A rank may be asked nothing for as long as the load takes.


class _Located(NamedTuple):
    number: int
    file: SnapshotFile
    ranks: list[int]


class PeerStore(LocalStore):
    """``intact`` has, for each rank, the files that it found intact on its node. It is only for reading."""

    def __init__(
        self, location: str, collectives: Collectives, nodes: Nodes, intact: Sequence[Sequence[SnapshotFile]]
    ) -> None:
        super().__init__(location)
        self._collectives, self._nodes = collectives, nodes
        self._asking = threading.Lock()
        self._checked_here = intact[collectives.rank]
        self._files: dict[str, _Located] = {}
        for rank, files in enumerate(intact):
            for file in files:
                located = self._files.setdefault(file.name, _Located(len(self._files), file, []))
                if located.file == file:
                    located.ranks.extend(nodes.ranks_beside(rank))

    def file(self, name: str) -> SnapshotFile:
        return self._files[name].file

    def holder_of(self, name: str) -> int:
        """One rank that has the file on its node. The files are spread over all such ranks."""
        located = self._files[name]
        return located.ranks[located.number % len(located.ranks)]

    def files_with_no_second_copy(self) -> list[SnapshotFile]:
        """Those that are on one node only, and that this rank has checked."""
        alone = []
        for file in self._checked_here:
            if len({self._nodes.first_ranks[rank] for rank in self._files[file.name].ranks}) == 1:
                alone.append(file)
        return alone

    def names(self) -> list[str]:
        return list(self._files)

    def size(self, name: str) -> int | None:
        return self._files[name].file.size if name in self._files else None

    def read(self, name: str) -> bytes | None:
        def read_whole() -> bytes:
            view = memoryview(bytearray(self._files[name].file.size))
            with contextlib.closing(self.open(name)) as source:
                return bytes(view[: source.read_into(view, 0)])

        return self.attempt("read", name, read_whole) if name in self._files else None

    def open(self, name: str) -> Source:
        if name not in self._files:
            raise FileNotFoundError(errno.ENOENT, "no node has an intact copy")
        located, rank = self._files[name], self._collectives.rank
        if rank in located.ranks:
            return super().open(name)
        return _PeerSource(self._collectives, self._asking, located, located.ranks[rank % len(located.ranks)])

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Answer the other ranks' reads meanwhile. The block must end with a collective, as a load does."""
        collectives = self._collectives
        if collectives.size == 1:
            yield
            return
        names = {located.number: name for name, located in self._files.items()}
        server = threading.Thread(target=self._serve, args=(names,), name="stagewise-snapshot-server", daemon=True)
        server.start()
        try:
            yield
        except LostRankError:
            collectives.disconnect()  # That ends the server, and the reads that wait for it.
            raise
        except Exception:
            self._stop(server)
            raise
        self._stop(server)

    def _stop(self, server: threading.Thread) -> None:
        """gloo cannot send to its own rank, so each stops the next one's server."""
        collectives = self._collectives
        with lost_contact_as_error(collectives):
            _send(collectives, _numbers(_STOP, 0, 0, 0), (collectives.rank + 1) % collectives.size, REQUEST_TAG)
        collectives.max(0)
        server.join()

    def _serve(self, names: Mapping[int, str]) -> None:
        collectives, request = self._collectives, _numbers(0, 0, 0, 0)
        with contextlib.suppress(RuntimeError):  # A rank was lost, which the load itself reports.
            while True:
                arrival: Any = dist.irecv(request, group=collectives.group, tag=REQUEST_TAG)
                arrival.wait(_NO_LIMIT)
                number, offset, length, asker = request.tolist()
                if number == _STOP:
                    return
                reply, count = torch.empty(length, dtype=torch.uint8, device="cpu"), 0
                with contextlib.suppress(OSError), contextlib.closing(super().open(names[number])) as source:
                    count = source.read_into(host_bytes(reply), offset)
                reply[count:] = 0  # The asker's checksums will refuse it.
                _send(collectives, reply, asker, REPLY_TAG)


class _PeerSource(Source):
    def __init__(self, collectives: Collectives, asking: threading.Lock, located: _Located, holder: int) -> None:
        self._collectives, self._asking, self._located, self._holder = collectives, asking, located, holder

    def read_into(self, view: memoryview, offset: int) -> int:
        collectives, length = self._collectives, min(len(view), self._located.file.size - offset)
        if length <= 0:
            return 0
        request = _numbers(self._located.number, offset, length, collectives.rank)
        with self._asking, lost_contact_as_error(collectives):
            _send(collectives, request, self._holder, REQUEST_TAG)
            target = torch.frombuffer(view[:length], dtype=torch.uint8)
            dist.recv(target, group=collectives.group, group_src=self._holder, tag=REPLY_TAG)
        return length

    def close(self) -> None:
        """Nothing is open here."""


def _numbers(*numbers: int) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _send(collectives: Collectives, message: torch.Tensor, rank: int, tag: int) -> None:
    dist.send(message, group=collectives.group, group_dst=rank, tag=tag)
