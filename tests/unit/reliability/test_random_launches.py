import pytest

from tests.cases import case
from tests.unit.reliability.random_launches import run_launches


@pytest.mark.parametrize("seed", [0, case(1, in_ci=False)])
def test_no_launch_loses_a_reported_step_or_a_milestone(tmp_path, seed):
    counts = run_launches(tmp_path, seed, launches=20)
    assert counts["kills"] and counts["saved"] and counts["snapshot"]
