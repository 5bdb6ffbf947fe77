"""Collectives on Python objects, and blocks of code that end the same way on every rank."""

import contextlib
import resource
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from stagewise.errors import ConfigError, LostRankError, StagewiseError
from stagewise.names import fold_numbers

T = TypeVar("T")

EXCHANGE_TAG, REQUEST_TAG, REPLY_TAG, FIRST_FREE_TAG = range(1, 5)
_UNUSED_TAG = 2**31 - 1
_gloo_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


class RankTraceback(Exception):
    """The traceback of the rank that failed. On the other ranks it is the error's ``__cause__``."""


class _Failure(NamedTuple):
    error: StagewiseError
    traceback: str


class Collectives:
    """The ranks of a process group, or this process alone. Every rank makes the same calls in the same order.

    A rank that dies or comes too late is a ``LostRankError`` on the others.

    Args:
        group: By default all ranks, over gloo: NCCL would pickle through GPU memory and wait for kernels.
            In a job without gloo, the first construction creates such a group, and so is collective.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if distributed else 0
        self.size = dist.get_world_size(group) if distributed else 1
        self.is_coordinator = self.rank == 0
        self.is_disconnected = False
        self.group = _world_on_gloo() if self.size > 1 and group in (None, dist.group.WORLD) else group
        if self.size > 1 and group is not None and self.group is group and not _takes_host_tensors(group):
            raise ConfigError(
                f"process_group has the backend {dist.get_backend(group)}, which cannot send host memory. Pass a "
                "group of the same ranks from dist.new_group(ranks, backend='gloo'), or none for all ranks."
            )

    @contextlib.contextmanager
    def all_or_none(self, what: str) -> Iterator[None]:
        """If the block fails on any rank, every rank raises the same ``StagewiseError``, with that rank's traceback.

        The block must hold no collective. ``what`` names it in the traceback. A process alone raises its own error.
        """
        with self._ending_alike(what, name_ranks=True):
            yield

    @contextlib.contextmanager
    def coordinator_decides(self, what: str) -> Iterator[None]:
        """As ``all_or_none``, for a block in which the coordinator acts for all: its error names no rank."""
        with self._ending_alike(what, name_ranks=False):
            yield

    def on_coordinator(self, what: str, action: Callable[[], T]) -> T:
        """Run ``action`` on the coordinator once all ranks have arrived. All get its result, or its error."""
        self.max(0)
        result: Any = None
        with self.coordinator_decides(what):
            if self.is_coordinator:
                result = action()
        return self.broadcast(result)

    def max(self, number: int) -> int:
        """The highest of the ranks' numbers. It is cheap enough for every training step."""
        if self.size == 1:
            return number
        shared = torch.tensor([int(number)], device="cpu")
        with lost_contact_as_error(self):
            dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.group)
        return int(shared)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on the coordinator. The other ranks get an empty list."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_coordinator else []
        with lost_contact_as_error(self):
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return self.broadcast(self.gather(value))

    def broadcast(self, value: T) -> T:
        """The coordinator's value."""
        values = [value]
        if self.size > 1:
            with lost_contact_as_error(self):
                dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def scatter(self, values: Sequence[T]) -> T:
        """This rank's entry of the coordinator's list."""
        if self.size == 1:
            return values[0]
        received: list[Any] = [None]
        with lost_contact_as_error(self):
            dist.scatter_object_list(
                received, list(values) if self.is_coordinator else None, group=self.group, group_src=0
            )
        return received[0]

    def exchange(self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]) -> None:
        """Send host tensors to some ranks and fill others from some, all at once. Only those ranks take part."""
        with lost_contact_as_error(self):
            works = [dist.irecv(t, group=self.group, group_src=rank, tag=EXCHANGE_TAG) for rank, t in receives.items()]
            works += [dist.isend(t, group=self.group, group_dst=rank, tag=EXCHANGE_TAG) for rank, t in sends.items()]
            for work in filter(None, works):
                work.wait()

    def disconnect(self) -> None:
        """Close this rank's connections, so that the ranks which wait for it fail now and not at their timeout."""
        self.is_disconnected = True
        with contextlib.suppress(RuntimeError, ValueError):  # The group may be destroyed by now.
            if "cpu:gloo" not in dist.get_backend_config(self.group):
                return
            # gloo ignores abort(), but closes all of a rank's connections when one of its receives times out.
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    if work := dist.irecv(nothing, group=self.group, group_src=peer, tag=_UNUSED_TAG):
                        work.wait(timedelta(milliseconds=1))

    @contextlib.contextmanager
    def _ending_alike(self, what: str, name_ranks: bool) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        own_error: Exception | None = None
        try:
            yield
        except Exception as error:
            own_error = error
        if not self.max(own_error is not None):
            return

        own = None
        if own_error is not None:
            lines = traceback.format_exception(own_error)
            own = _Failure(_as_ours(own_error), f"rank {self.rank} failed in {what}:\n{''.join(lines)}")
        failures = {rank: failure for rank, failure in enumerate(self.gather(own)) if failure}
        first: Any = None
        if failures:
            rank = min(failures)
            errors = {rank: failure.error for rank, failure in failures.items()}
            shared = _one_error(errors, self.size) if name_ranks else errors[rank]
            first = rank, _Failure(shared, failures[rank].traceback)
        rank, failure = self.broadcast(first)
        if rank != self.rank or own_error is None:
            raise failure.error from RankTraceback(failure.traceback)
        if isinstance(own_error, StagewiseError):
            raise failure.error.with_traceback(own_error.__traceback__) from own_error.__cause__
        raise failure.error from own_error


@contextlib.contextmanager
def calling_dcp(collectives: Collectives | None) -> Iterator[None]:
    """Turn DCP's report of failed ranks, which is not even an ``Exception``, into the error that caused it.

    ``collectives`` is ``None`` where each rank calls DCP by itself.
    """
    # Working alone is no accident here. A context would do, but catch_warnings is not safe across threads.
    warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")
    try:
        with lost_contact_as_error(collectives):
            yield
    except CheckpointException as report:
        failures = {rank: error for rank, (error, _) in report.failures.items()}
        if interrupts := [error for error in failures.values() if not isinstance(error, Exception)]:
            raise interrupts[0] from None
        rank = min(failures)
        error, stack = report.failures[rank]
        lines = [*traceback.format_list(stack), *traceback.format_exception_only(error)]
        cause = RankTraceback(f"rank {rank} failed in DCP:\nTraceback (most recent call last):\n{''.join(lines)}")
        raise _one_error(failures, collectives.size if collectives else 1) from cause


def _world_on_gloo() -> dist.ProcessGroup | None:
    world = dist.group.WORLD
    if world is None or "cpu:gloo" in dist.get_backend_config(world):
        return None
    if world not in _gloo_groups:
        _gloo_groups[world] = new_gloo_group()
    return _gloo_groups[world]


def _takes_host_tensors(group: dist.ProcessGroup) -> bool:
    return "cpu:" in dist.get_backend_config(group)


def new_gloo_group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    """A group of all ranks. It takes a socket for each, so the soft limit on open files first grows by as many."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY:
        wanted = soft + dist.get_world_size()
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
            )
    return dist.new_group(backend="gloo", timeout=timeout)


def _one_error(failures: Mapping[int, BaseException], size: int) -> StagewiseError:
    """The error that all ranks raise: the lowest failed rank's, with where it happened."""
    error = _as_ours(failures[min(failures)])
    if len(failures) == size:
        return error
    return type(error)(f"{error} (on rank{'s' * (len(failures) > 1)} {fold_numbers(failures)})")


@contextlib.contextmanager
def lost_contact_as_error(collectives: Collectives | None = None) -> Iterator[None]:
    """Process groups report a dead or late peer as a bare ``RuntimeError``."""
    try:
        yield
    except RuntimeError as error:
        if collectives and collectives.size > 1:  # Only a dead rank's neighbours notice it by themselves.
            collectives.disconnect()
        raise LostRankError(
            "lost contact with another rank: it died, or did not make the same call in time. "
            f"Committed checkpoints are intact; launch again to resume. ({str(error).splitlines()[0]})"
        ) from error


def _as_ours(error: BaseException) -> StagewiseError:
    return error if isinstance(error, StagewiseError) else StagewiseError(f"{type(error).__name__}: {error}")
