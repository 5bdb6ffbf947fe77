import pytest

from tests.integration.training.scenarios import LAYOUTS, SCENARIOS, Suite


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return Suite(tmp_path_factory.mktemp("layouts"))


def test_a_run_handed_through_nine_layouts_follows_one_process(suite):
    suite.check_chain()


@pytest.mark.parametrize("scenario", [scenario for scenario in SCENARIOS if scenario.in_ci], ids=str)
def test_a_resume_is_exact_in_the_same_layout_and_close_in_another(suite, scenario):
    suite.check(scenario)


def test_the_full_table_saves_and_resumes_in_every_layout():
    assert {scenario.save for scenario in SCENARIOS} == {scenario.resume for scenario in SCENARIOS} == set(LAYOUTS)
