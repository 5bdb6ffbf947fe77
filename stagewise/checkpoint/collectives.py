"""Collective steps that end the same way on every rank: all get a result, or all raise one error."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from stagewise.errors import LostRankError, StagewiseError
from stagewise.names import fold_numbers

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class _Failure:
    error: StagewiseError


class Collectives:
    """The ranks of a process group, or this process alone. The first rank takes the decisions."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if distributed else 0
        self.size = dist.get_world_size(group) if distributed else 1

    @classmethod
    @contextlib.contextmanager
    def on_new_group(cls, timeout: timedelta) -> Iterator["Collectives"]:
        """All ranks, on a gloo group of their own, which never waits for a GPU."""
        group = dist.new_group(backend="gloo", timeout=timeout) if cls().size > 1 else None
        try:
            yield cls(group)
        finally:
            if group is not None and dist.is_initialized():
                dist.destroy_process_group(group)

    def highest(self, number: int) -> int:
        """The highest of the ranks' numbers. On a gloo group, it is cheap enough for every step."""
        if self.size == 1:
            return number
        shared = torch.tensor([number], device="cpu")
        with lost_contact_as_error():
            dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.group)
        return int(shared)

    def scatter(self, report: Callable[[], T], decide: Callable[[list[T]], list[R]]) -> R:
        """Every rank reports; the first decides from all the reports, with an answer for each rank."""
        if self.size == 1:
            return decide([report()])[0]
        mine, cause = self._guarded(report)
        with lost_contact_as_error():
            reports = self._gather(mine)

        answers: Any = None
        if reports is not None:
            failures = {rank: found.error for rank, found in enumerate(reports) if isinstance(found, _Failure)}
            if failures:
                answers = _Failure(one_error(failures, self.size))
            else:
                answers, cause = self._guarded(lambda: decide(reports))
            if isinstance(answers, _Failure):
                answers = [answers] * self.size
        with lost_contact_as_error():
            answer = self._scatter(answers)
        if isinstance(answer, _Failure):
            raise answer.error from cause
        return answer

    def agree(self, report: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """As ``scatter``, with one answer for all."""
        return self.scatter(report, lambda reports: [decide(reports)] * self.size)

    def on_first(self, action: Callable[[], R]) -> R:
        """Run ``action`` on the first rank, once all have arrived. All get its result."""
        return self.agree(lambda: None, lambda _: action())

    def each(self, action: Callable[[], T]) -> T:
        """Run ``action`` on every rank and return this rank's result. If it fails on one, it fails on all."""
        result: list[T] = []
        self.agree(lambda: result.append(action()), lambda _: None)
        return result[0]

    def _gather(self, report: Any) -> list[Any] | None:
        reports: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(report, reports, group=self.group, group_dst=0)
        return reports

    def _scatter(self, answers: list[Any] | None) -> Any:
        received: list[Any] = [None]
        dist.scatter_object_list(received, answers, group=self.group, group_src=0)
        return received[0]

    def _guarded(self, action: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        try:
            return action(), None
        except StagewiseError as error:
            return _Failure(error), error.__cause__
        except Exception as error:
            return _Failure(_as_ours(error)), error


def one_error(failures: Mapping[int, BaseException], size: int) -> StagewiseError:
    """The error that all ranks raise: the lowest failed rank's, with where it happened."""
    error = _as_ours(failures[min(failures)])
    if len(failures) == size:
        return error
    return type(error)(f"{error} (on rank{'s' * (len(failures) > 1)} {fold_numbers(failures)})")


@contextlib.contextmanager
def calling_dcp(world_size: int) -> Iterator[None]:
    """Turn DCP's report of failed ranks, which is not even an ``Exception``, into the error that caused it."""
    # Working alone is no accident here. A context would do, but catch_warnings is not safe across threads.
    warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")
    try:
        with lost_contact_as_error():
            yield
    except CheckpointException as report:
        failures = {rank: error for rank, (error, _) in report.failures.items()}
        if interrupts := [error for error in failures.values() if not isinstance(error, Exception)]:
            raise interrupts[0] from None
        raise one_error(failures, world_size) from (
            None if isinstance(failures[min(failures)], StagewiseError) else report
        )


@contextlib.contextmanager
def lost_contact_as_error() -> Iterator[None]:
    """Process groups report a dead or late peer as a bare ``RuntimeError``."""
    try:
        yield
    except RuntimeError as error:
        raise LostRankError(
            "lost contact with another rank: it died, or did not make the same call in time. "
            f"Committed checkpoints are intact; launch again to resume. ({str(error).splitlines()[0]})"
        ) from error


def _as_ours(error: BaseException) -> StagewiseError:
    return error if isinstance(error, StagewiseError) else StagewiseError(f"{type(error).__name__}: {error}")
