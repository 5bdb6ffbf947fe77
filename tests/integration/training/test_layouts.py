import pytest

from tests.integration.training.scenarios import LAYOUTS, SCENARIOS, Layout, Suite


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return Suite(tmp_path_factory.mktemp("layouts"))


@pytest.mark.nightly
def test_a_run_handed_through_nine_layouts_follows_one_process(suite):
    suite.check_chain()


@pytest.mark.parametrize("scenario", [scenario for scenario in SCENARIOS if scenario.in_ci], ids=str)
def test_a_resume_is_exact_in_the_same_layout_and_close_in_another(suite, scenario):
    suite.check(scenario)


@pytest.mark.nightly
def test_a_scenario_fails_if_the_resumed_job_differs(suite, monkeypatch):
    """The comparisons are sharp enough to notice Adam's beta2 of 0.949 for 0.95, over two steps."""
    monkeypatch.setitem(LAYOUTS, "off", Layout(extra="--optimizer.beta2 0.949"))
    with pytest.raises(AssertionError, match="tensors differ"):
        suite.check_chain(["one process", "off"])
