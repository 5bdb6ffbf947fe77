"""The first cases of the nightly sweep over random training loops."""

import pytest

from scripts.nightly.sweep_state import check_case
from tests.cases import case


@pytest.mark.parametrize("seed", [case(seed, in_ci=seed < 5) for seed in range(25)])
def test_a_random_loop_resumes_as_if_it_had_never_stopped(tmp_path, seed):
    check_case(seed, tmp_path)
