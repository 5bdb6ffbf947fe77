"""Reading an object with many ranged requests in flight, and with no byte that was not asked for."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from stagewise.checkpoint.storage.store import REQUESTS_IN_FLIGHT, Source

REQUEST_BYTES = 4 << 20
_LONGEST_GAP = 16 << 10
"""A shorter gap between two ranges is read too, which costs less than another request."""

Fetch = Callable[[range], Future[bytes]]


class RangedSource(Source):
    """It holds at most ``REQUESTS_IN_FLIGHT`` answers for the expected reads, and as many for any other."""

    def __init__(self, fetch: Fetch, size: int) -> None:
        self._size = size
        self._expected, self._unexpected = _Requests(fetch), _Requests(fetch)

    def expect(self, ranges: Sequence[range]) -> None:
        self._expected.plan([range(each.start, min(each.stop, self._size)) for each in ranges])

    def read_into(self, view: memoryview, offset: int) -> int:
        position, end = offset, min(offset + len(view), self._size)
        while position < end:
            found = self._expected.answer_at(position) or self._unexpected.answer_at(position)
            if found is None:
                self._unexpected.plan([range(position, end)])
                continue
            if not found:  # The object is shorter than it was.
                break
            count = min(len(found), end - position)
            view[position - offset : position - offset + count] = found[:count]
            position += count
        return position - offset

    def close(self) -> None:
        self._expected.plan([])
        self._unexpected.plan([])


class _Requests:
    """Ranges that will be read in order. The next few are always on their way."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._sent: deque[tuple[range, Future[bytes]]] = deque()
        self._unsent: deque[range] = deque()

    def plan(self, ranges: Sequence[range]) -> None:
        while self._sent:
            self._sent.popleft()[1].cancel()
        self._unsent = deque(as_requests(ranges))

    def answer_at(self, position: int) -> memoryview | None:
        """The bytes from ``position`` to the end of the first request that has it. Earlier requests are dropped."""
        if not any(position in span for span, _ in self._sent) and not any(position in span for span in self._unsent):
            return None
        while self._sent and position not in self._sent[0][0]:
            self._sent.popleft()[1].cancel()
        while not self._sent and position not in self._unsent[0]:
            self._unsent.popleft()
        while self._unsent and len(self._sent) < REQUESTS_IN_FLIGHT:
            span = self._unsent.popleft()
            self._sent.append((span, self._fetch(span)))
        span, answer = self._sent[0]
        return memoryview(answer.result())[position - span.start :]


def as_requests(ranges: Sequence[range]) -> list[range]:
    """Cut long ranges and join short neighbours. One of up to ``REQUEST_BYTES`` is never cut."""
    requests: list[range] = []
    for wanted in ranges:
        for start in range(wanted.start, wanted.stop, REQUEST_BYTES):
            stop = min(start + REQUEST_BYTES, wanted.stop)
            last = requests[-1] if requests else None
            if last and last.start <= start <= last.stop + _LONGEST_GAP and stop - last.start <= REQUEST_BYTES:
                requests[-1] = range(last.start, max(last.stop, stop))
            else:
                requests.append(range(start, stop))
    return requests
