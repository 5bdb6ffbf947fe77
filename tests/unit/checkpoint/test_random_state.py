"""The first cases of the nightly sweep over random training loops."""

import pytest

from scripts.nightly.sweep_state import check_case


@pytest.mark.parametrize("seed", range(25))
def test_a_random_loop_resumes_as_if_it_had_never_stopped(tmp_path, seed):
    check_case(seed, tmp_path)
