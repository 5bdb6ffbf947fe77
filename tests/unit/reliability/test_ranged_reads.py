"""Ranged requests, against plain slices of the object."""

import random
from concurrent.futures import Future

from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import MonkeyPatch

from stagewise.checkpoint.storage import ranged_reads
from stagewise.checkpoint.storage.store import REQUESTS_IN_FLIGHT

OBJECT = random.Random(0).randbytes(3000)
RANGES = st.lists(st.builds(lambda start, size: range(start, start + size), st.integers(0, 3100), st.integers(0, 900)))


@settings(max_examples=200)
@given(RANGES, RANGES)
def test_any_reads_after_any_plan_give_the_objects_bytes_with_few_answers_held(expected, others):
    asked = []

    def fetch(span):
        asked.append(span)
        answer = Future()
        answer.set_result(OBJECT[span.start : span.stop])
        return answer

    with MonkeyPatch.context() as patch:
        patch.setattr(ranged_reads, "REQUEST_BYTES", 50)
        patch.setattr(ranged_reads, "_LONGEST_GAP", 4)
        source = ranged_reads.RangedSource(fetch, len(OBJECT))
        source.expect(expected)
        source.read_into(memoryview(bytearray(1)), expected[0].start if expected else 0)
        assert len(asked) <= REQUESTS_IN_FLIGHT
        for span in [*expected[::2], *others, *expected[1::2]]:
            buffer = bytearray(len(span))
            assert buffer[: source.read_into(memoryview(buffer), span.start)] == OBJECT[span.start : span.stop]
        assert all(0 < len(span) <= 50 and span.stop <= len(OBJECT) for span in asked)
