import re

import pytest

from tests import fork_server
from tests.integration.training.jobs import ROOT


@pytest.mark.nightly
def test_each_ranks_estimated_peak_is_within_15_percent_of_what_the_job_allocates():
    done = fork_server.run(ROOT / "benchmarks/memory.py", "--parallelism.pipeline_parallel_schedule", "LoopedBFS")
    peaks = re.findall(r"measured +([0-9.]+) MB +estimated +([0-9.]+) MB", done.stdout)
    assert len(peaks) == 2, done.stdout + done.stderr
    for measured, estimated in peaks:
        assert abs(float(estimated) / float(measured) - 1) < 0.15, peaks
