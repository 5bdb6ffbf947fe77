import re
from pathlib import Path

import pytest

import stagewise
from tests.unit.checkpoint.models import assert_same, tensors_of

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "library.md").read_text()


def run_examples(page=PAGE):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    return names


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint")
def test_the_examples_train_and_then_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = run_examples(), run_examples()
    assert sorted(step.name for step in tmp_path.glob("out/run/step-*")) == ["step-20", "step-30"]
    assert (first["resumed"], second["resumed"].step) == (None, 30)
    assert_same(tensors_of(second["model"], second["optimizer"]), tensors_of(first["model"], first["optimizer"]))


def test_the_examples_on_living_with_a_run_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples((DOCS / "runs.md").read_text())
    assert names["renamed"]["encoder"].weight.equal(names["model"]["backbone"].weight)


def test_the_page_explains_every_error():
    errors = {name for name in stagewise.__all__ if name.endswith("Error")}
    assert errors == set(re.findall(r"`(\w+Error)`", PAGE))
