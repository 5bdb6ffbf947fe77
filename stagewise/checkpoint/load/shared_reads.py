"""Reading remote storage once: ranks that need the same rows each fetch a share, and pass it on to the others.

Such ranks are replicas, or take different columns of a stored chunk. Columns cannot be fetched by themselves: they
would take a request for each row, and a checksum covers whole rows.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import xxhash

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.box_read import BoxRead
from stagewise.checkpoint.format.chunk_reader import ChunkReader
from stagewise.checkpoint.format.index import STATE_PREFIX

_MESSAGE_BYTES = 16 << 20
_ALIGNMENT = 16
_LARGEST_RING = 128
"""A message takes a hop for each rank, and step counts are needed by every rank of the job."""


def read_together(collectives: Collectives, chunks: ChunkReader, reads: Sequence[BoxRead]) -> None:
    """Do ``reads``, which are in the order of the files. It is collective."""
    alone: list[BoxRead] = []
    kinds: dict[tuple[bool, ...], list[BoxRead]] = {}
    for read in reads:
        (kinds.setdefault(_kind(read), []) if _can_be_sent(read) else alone).append(read)
    by_digest = {_digest(kind, alike): alike for kind, alike in kinds.items()}
    rings = collectives.scatter(_rings(collectives.gather(list(by_digest))))

    failures: list[Exception] = []
    for digest in sorted(by_digest):  # All ranks take their rings in one order, so none waits in a circle.
        if len(rings[digest]) == 1:
            alone += by_digest[digest]
        else:
            _pass_round(collectives, rings[digest], chunks, by_digest[digest], failures)
    with collectives.all_or_none("reading"):
        if failures:
            raise failures[0]
        chunks.read_boxes(sorted(alone, key=BoxRead.place))


def _can_be_sent(read: BoxRead) -> bool:
    """A tensor subclass may be stored as a pickle, which only its own ``copy_`` takes apart."""
    return type(read.target) is torch.Tensor


def _kind(read: BoxRead) -> tuple[bool, ...]:
    """Tensors of one kind tend to be needed by the same ranks: ZeRO splits only optimizer state, TP only some ways."""
    whole_rows = read.target.shape[1:] == read.chunk.sizes[1:]
    return read.name.startswith(STATE_PREFIX), whole_rows, read.splits_rows, read.target.ndim > 1


def _digest(kind: tuple[bool, ...], reads: Sequence[BoxRead]) -> bytes:
    rows = [(read.chunk.file, read.chunk.offset, read.rows.start, read.rows.stop) for read in reads]
    return xxhash.xxh3_128_digest(repr((kind, rows)).encode(errors="surrogateescape"))


def _rings(digests: Sequence[Sequence[bytes]]) -> list[dict[bytes, list[int]]]:
    """For each rank, and each of its digests, the ranks with which it shares those reads."""
    open_rings: dict[bytes, list[int]] = {}
    rings: list[dict[bytes, list[int]]] = [{} for _ in digests]
    for rank, own in enumerate(digests):
        for digest in own:
            if digest not in open_rings or len(open_rings[digest]) == _LARGEST_RING:
                open_rings[digest] = []
            open_rings[digest].append(rank)
            rings[rank][digest] = open_rings[digest]
    return rings


def _pass_round(
    collectives: Collectives, ring: list[int], chunks: ChunkReader, reads: list[BoxRead], failures: list[Exception]
) -> None:
    """Each rank fetches a message, and all of them go round the ring. After a failure they still do, unread."""
    shares = [list(_messages(share)) for share in _shares(reads, len(ring))]
    place = ring.index(collectives.rank)
    following, preceding = ring[(place + 1) % len(ring)], ring[place - 1]
    chunks.expect([piece for message in shares[place] for piece in message])
    for turn in range(max(map(len, shares))):
        messages = [share[turn] if turn < len(share) else [] for share in shares]
        buffer = _buffer_for(messages[place])
        for hop in range(len(ring)):
            message = messages[place - hop]
            if hop:
                sent, buffer = buffer, _buffer_for(message)
                collectives.exchange({following: sent}, {preceding: buffer})
            try:
                for piece, rows in _rows_in(buffer, message) if not failures else ():
                    if not hop:
                        chunks.read_box(piece.name, piece.chunk, piece.dtype, _first_column(piece), rows)
                    _copy_columns(rows, piece)
            except Exception as error:
                failures.append(error)


def _shares(reads: Sequence[BoxRead], count: int) -> list[list[BoxRead]]:
    """Runs of about equal size. Each is one stretch of the files, so few blocks are fetched by two ranks."""
    total, done = sum(len(read.byte_range) for read in reads), 0
    shares: list[list[BoxRead]] = [[] for _ in range(count)]
    for read in reads:
        for piece in _pieces(read):
            size = len(piece.byte_range)
            shares[min(count - 1, (done + size // 2) * count // max(1, total))].append(piece)
            done += size
    return shares


def _pieces(read: BoxRead) -> Iterator[BoxRead]:
    step = max(1, _MESSAGE_BYTES * len(read.rows) // max(1, len(read.byte_range)))
    if read.chunk.payload is None or len(read.rows) <= step:  # An archive from elsewhere can only be read whole.
        yield read
        return
    for row in range(0, len(read.rows), step):
        yield read._replace(start=(read.start[0] + row, *read.start[1:]), target=read.target[row : row + step])


def _messages(share: Sequence[BoxRead]) -> Iterator[list[BoxRead]]:
    message: list[BoxRead] = []
    size = 0
    for piece in share:
        if message and size + _room(piece) > _MESSAGE_BYTES:
            yield message
            message, size = [], 0
        message.append(piece)
        size += _room(piece)
    if message:
        yield message


def _room(piece: BoxRead) -> int:
    return math.ceil(len(piece.byte_range) / _ALIGNMENT) * _ALIGNMENT


def _buffer_for(message: Sequence[BoxRead]) -> torch.Tensor:
    return torch.empty(max(1, sum(map(_room, message))), dtype=torch.uint8, device="cpu")


def _rows_in(buffer: torch.Tensor, message: Sequence[BoxRead]) -> Iterator[tuple[BoxRead, torch.Tensor]]:
    start = 0
    for piece in message:
        shape = (len(piece.rows), *piece.chunk.sizes[1:]) if piece.start else ()
        yield piece, buffer[start : start + len(piece.byte_range)].view(piece.dtype).view(shape)
        start += _room(piece)


def _first_column(piece: BoxRead) -> tuple[int, ...]:
    return (*piece.start[:1], *[0] * len(piece.start[1:]))


def _copy_columns(rows: torch.Tensor, piece: BoxRead) -> None:
    for dimension in range(1, rows.ndim):
        rows = rows.narrow(dimension, piece.start[dimension], piece.target.shape[dimension])
    piece.target.copy_(rows)
