"""Sending each rank's snapshot files to its peer on another node, over the job's gloo connections."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.tensor_bytes import host_bytes
from stagewise.checkpoint.run.local_tier.folder import SnapshotFile, SnapshotFolder
from stagewise.errors import StorageError

_MESSAGE_BYTES = 8 << 20


def copy_to_peers(
    collectives: Collectives,
    peer_of: Callable[[int], int | None],
    folder: SnapshotFolder,
    files: Sequence[SnapshotFile],
) -> None:
    """Send the ``files`` that the peer lacks, and store what others send. A disk's failure is raised on all ranks."""
    peer = peer_of(collectives.rank)
    if peer is None:
        return
    arrivals: list[dict[int, Sequence[SnapshotFile]]] = [{} for _ in range(collectives.size)]
    for rank, offered in enumerate(collectives.gather(files)):
        arrivals[peer_of(rank) or 0][rank] = offered
    wanted: dict[int, list[SnapshotFile]] = {}
    for source, offered in collectives.scatter(arrivals).items():
        wanted[source] = [file for file in offered if not folder.link_from_earlier(file)]
    answers = collectives.gather(wanted)
    to_send = collectives.scatter([answers[peer_of(rank) or 0][rank] for rank in range(len(answers))])
    failures: list[Exception] = []
    outgoing = {peer: _read(folder, to_send, failures)}
    incoming = {source: _store(folder, theirs, failures) for source, theirs in wanted.items()}

    # In each round, one message is on its way in each stream. So no rank waits for one that waits for it.
    while any(due := (_next_messages(outgoing), _next_messages(incoming))):
        collectives.exchange(*due)
    with collectives.all_or_none("copying the snapshot to the peers"):
        if failures:
            raise StorageError(f"cannot keep a peer's copy in {folder}: {failures[0]}.") from failures[0]


def _next_messages(streams: Mapping[int, Iterator[torch.Tensor]]) -> dict[int, torch.Tensor]:
    return {rank: message for rank, stream in streams.items() if (message := next(stream, None)) is not None}


def _messages(file: SnapshotFile) -> Iterator[tuple[int, torch.Tensor]]:
    buffer = torch.empty(min(file.size, _MESSAGE_BYTES), dtype=torch.uint8, device="cpu")
    for offset in range(0, file.size, _MESSAGE_BYTES):
        yield offset, buffer[: file.size - offset]


def _read(folder: SnapshotFolder, files: Sequence[SnapshotFile], failures: list[Exception]) -> Iterator[torch.Tensor]:
    """The messages to send. After a failure they still go, as the peer expects them."""
    for file in files:
        for offset, message in _messages(file):
            try:
                with contextlib.closing(folder.open(file.name)) as source:
                    source.read_into(host_bytes(message), offset)
            except OSError as error:
                failures.append(error)
            yield message


def _store(folder: SnapshotFolder, files: Sequence[SnapshotFile], failures: list[Exception]) -> Iterator[torch.Tensor]:
    """The buffers to receive into. Each is written when the next is asked for."""
    for file in files:
        messages = _messages(file)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            with folder.create(file.name, file.size) as sink:
                for _, message in messages:
                    yield message
                    sink.write(host_bytes(message))
            if folder.written[file.name] != file:
                raise OSError(f"{file.name} changed on its way")
        except OSError as error:
            failures.append(error)
            yield from (message for _, message in messages)
