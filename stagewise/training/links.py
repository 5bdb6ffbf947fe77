"""Messages between the ranks of one pipeline. Each brings its own shapes, so no two need be alike."""

import contextlib
import pickle
import queue
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from stagewise._torch import is_pending_collective, timeout_of_job
from stagewise.checkpoint.collectives import lost_contact_as_error
from stagewise.errors import LostRankError
from stagewise.pipeline.autoforward.replay.tape import dumps, loads
from stagewise.training.ranks import Ranks

_HEADER_TAG, _REST_OF_HEADER_TAG, _FIRST_TENSOR_TAG = range(3)
# Each transfer is a round trip, and gloo receives into a buffer that is too long. So a header begins with its length.
_LENGTH_BYTES, _FIRST_BYTES = 8, 2**16
_FOREVER = timedelta(days=20)


class Message(NamedTuple):
    note: Any = None
    tensors: Sequence[torch.Tensor | None] = ()
    is_failure: bool = False
    """The sender has nothing to send, because a stage failed. It goes through its actions so that no rank hangs."""

    @classmethod
    def of(cls, item: Any) -> "Message":
        """Any object with tensors in it."""
        tensors: list[torch.Tensor] = []

        def refer(entry: Any) -> int | None:
            if not isinstance(entry, torch.Tensor):
                return None
            tensors.append(entry.detach())
            return len(tensors) - 1

        return cls(dumps(item, refer), tensors)

    def item(self) -> Any:
        return loads(self.note, self.tensors.__getitem__)


class _Description(NamedTuple):
    """What the receiver must know of a tensor beforehand."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_host: bool
    requires_grad: bool
    sharding: tuple[Any, ...] | None


class Links:
    """A message's header goes over gloo, and its tensors over the device's backend. Messages of one sender keep order.

    A send returns at once. A thread for each sender receives as soon as there is something, so that transfers overlap
    the computation and no send waits on the receiver's schedule.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sending: dict[int, list[tuple[Any, torch.Tensor]]] = {}
        self._arrived: dict[Hashable, Message] = {}
        self._inbox: queue.SimpleQueue[tuple[Hashable, Message] | BaseException] = queue.SimpleQueue()
        peers = range(ranks.pp_degree) if ranks.device.type != "cpu" else ()
        self._streams = {peer: torch.Stream(ranks.device) for peer in peers}
        # A communicator takes calls from one thread at a time.
        self._upward, self._downward = (ranks.upward, threading.Lock()), (ranks.downward, threading.Lock())

    @contextlib.contextmanager
    def receiving(self, counts: Mapping[int, int]) -> Iterator[None]:
        """Expect this many messages from each pipeline rank while the block runs."""
        threads = [threading.Thread(target=self._listen, args=sender, daemon=True) for sender in counts.items()]
        for thread in threads:
            thread.start()
        try:
            yield
            self.flush()
        except BaseException:  # The messages that are under way can no longer be told apart.
            self._ranks.disconnect()
            raise
        for thread in threads:
            thread.join()

    def send(self, peer: int, key: Hashable, message: Message) -> None:
        if peer == self._ranks.pp_rank:
            self._arrived[key] = message._replace(tensors=[_as_leaf(tensor) for tensor in message.tensors])
            return
        described = [None if tensor is None else _describe(tensor) for tensor in message.tensors]
        pickled = pickle.dumps((key, message._replace(tensors=()), described))
        header = torch.frombuffer(bytearray(len(pickled).to_bytes(_LENGTH_BYTES) + pickled), dtype=torch.uint8)
        local = [_local(tensor).to(self._ranks.device) for tensor in message.tensors if tensor is not None]
        group, lock = self._upward if peer > self._ranks.pp_rank else self._downward
        self.flush(peer)
        sending = self._sending[peer] = []
        with lost_contact_as_error():
            for tag, tensor in ((_HEADER_TAG, header[:_FIRST_BYTES]), (_REST_OF_HEADER_TAG, header[_FIRST_BYTES:])):
                if tensor.numel():
                    sending.append((dist.isend(tensor, group=self._ranks.control, group_dst=peer, tag=tag), tensor))
            for tag, tensor in enumerate(map(_as_bytes, local), _FIRST_TENSOR_TAG):
                if tensor.numel():
                    with lock:
                        sending.append((dist.isend(tensor, group=group, group_dst=peer, tag=tag), tensor))

    def receive(self, peer: int, key: Hashable) -> Message:
        """One of the messages that ``receiving`` expects, or one from a stage on this rank."""
        while key not in self._arrived:
            try:
                arrival = self._inbox.get(timeout=timeout_of_job().total_seconds())
            except queue.Empty:
                ranks = self._ranks
                raise LostRankError(
                    f"rank {int(ranks.grid[ranks.dp_rank, ranks.tp_rank, peer])} has sent nothing for "
                    f"{timeout_of_job().total_seconds():.0f} s, the process group's timeout: it is stuck, or waits for "
                    "a rank that is. Committed checkpoints are intact; launch again to resume."
                ) from None
            if isinstance(arrival, BaseException):
                raise arrival
            self._arrived[arrival[0]] = arrival[1]
            for tensor in arrival[1].tensors:
                if tensor is not None and not tensor.is_cpu:  # Its memory belongs to the listener's stream.
                    _local(tensor).record_stream(torch.accelerator.current_stream())
        return self._arrived.pop(key)

    def read(self, peer: int, timeout: timedelta | None = None) -> tuple[Hashable, Message]:
        """Wait for the next message of ``peer``, outside ``receiving``."""
        first = self._read_bytes(peer, _HEADER_TAG, _FIRST_BYTES, timeout)
        rest = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES]) - _FIRST_BYTES
        header = first + self._read_bytes(peer, _REST_OF_HEADER_TAG, rest) if rest > 0 else first
        key, message, described = pickle.loads(header[_LENGTH_BYTES:])
        group, lock = self._upward if peer < self._ranks.pp_rank else self._downward
        tags = iter(range(_FIRST_TENSOR_TAG, _FIRST_TENSOR_TAG + len(described)))
        tensors = []
        for description in described:
            tensor = None
            if description is not None:
                tensor, tag = (
                    torch.empty(description.shape, dtype=description.dtype, device=self._ranks.device),
                    next(tags),
                )
                if tensor.numel():
                    with lost_contact_as_error():
                        with lock:
                            work = dist.irecv(_as_bytes(tensor), group=group, group_src=peer, tag=tag)
                        _wait(work, tensor)
                tensor = self._as_described(tensor, description)
            tensors.append(tensor)
        return key, message._replace(tensors=tensors)

    def share(self, item: Any, source: int) -> Any:
        """Give every rank of the pipeline the ``item`` of rank ``source``."""
        if self._ranks.pp_rank != source:
            return self.read(source)[1].item()
        for peer in set(range(self._ranks.pp_degree)) - {source}:
            self.send(peer, None, Message.of(item))
        self.flush()
        return item

    def flush(self, peer: int | None = None) -> None:
        """Wait for what was sent to ``peer``, or to all, and let go of its memory."""
        with lost_contact_as_error():
            for each in list(self._sending) if peer is None else [peer]:
                for work, tensor in self._sending.pop(each, ()):
                    _wait(work, tensor)

    def _read_bytes(self, peer: int, tag: int, most: int, timeout: timedelta | None = None) -> bytearray:
        buffer = torch.frombuffer(received := bytearray(most), dtype=torch.uint8)
        with lost_contact_as_error():
            _wait(dist.irecv(buffer, group=self._ranks.control, group_src=peer, tag=tag), buffer, timeout)
        return received

    def _listen(self, peer: int, count: int) -> None:
        try:
            # On the computing stream, a receive would hold up this rank's own send, which its sender may wait for.
            stream = self._streams.get(peer)
            if stream is not None:
                torch.accelerator.set_device_index(self._ranks.device.index)
                torch.accelerator.set_stream(stream)
            for _ in range(count):
                arrival = self.read(peer, _FOREVER)  # Time counts only while ``receive`` waits.
                if stream is not None:
                    stream.synchronize()
                self._inbox.put(arrival)
        except BaseException as error:
            self._inbox.put(error)

    def _as_described(self, tensor: torch.Tensor, description: _Description) -> torch.Tensor:
        if description.is_on_host:
            tensor = tensor.cpu()
        if description.sharding is not None and self._ranks.mesh is not None:
            dimensions, placements, shape, stride = description.sharding
            tensor = DTensor.from_local(tensor, self._ranks.mesh[dimensions], placements, shape=shape, stride=stride)
        return tensor.detach().requires_grad_(description.requires_grad)


def _wait(work: Any, tensor: torch.Tensor, timeout: timedelta | None = None) -> None:
    """On a device it only orders the streams. The header before it is what waits for a rank that is late or gone."""
    if tensor.is_cpu:
        work.wait(timeout or timeout_of_job())
    else:
        work.wait()


def _describe(tensor: torch.Tensor) -> _Description:
    sharding, local = None, tensor
    if isinstance(tensor, DTensor):
        stride = torch.empty(tensor.shape, device="meta").stride()
        sharding, local = (tensor.device_mesh.mesh_dim_names, tensor.placements, tensor.shape, stride), _local(tensor)
    return _Description(tuple(local.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad, sharding)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    local: Any = tensor.detach()
    local = local.to_local() if isinstance(local, DTensor) else local
    return local.wait() if is_pending_collective(local) else local


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Not every backend sends every dtype."""
    flat = tensor.resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _as_leaf(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().requires_grad_(tensor.requires_grad)
