"""A pipeline stands in for ``model`` and ``layout`` together. It is known by what it offers."""

from types import SimpleNamespace

import pytest
from torch import nn

from stagewise import Checkpointer, load, plan_stages, save, split_model
from stagewise.errors import IncompleteCheckpointError, LayoutError
from tests.unit.checkpoint.models import Net, assert_same, tensors_of


def pipeline(seed, ranks=(0, 1)):
    layout = plan_stages(Net(), 2)
    parts = [part for rank in ranks for part in split_model(Net(seed), layout, rank)]
    return SimpleNamespace(parts=parts, layout=layout)


def test_pipeline_is_saved_and_loaded_with_its_own_layout(tmp_path):
    save(tmp_path, model=pipeline(1))
    other = pipeline(2)
    report = load(tmp_path, model=other)
    assert (report.layout, report.degrees) == (other.layout, {"pp": 2})
    assert_same(tensors_of(other.parts), tensors_of(Net(1)))


def test_checkpointer_resumes_a_pipeline(tmp_path):
    with Checkpointer(tmp_path, model=pipeline(1)) as checkpoints:
        checkpoints.save(1)
    other = pipeline(2)
    with Checkpointer(tmp_path, model=other) as checkpoints:
        assert checkpoints.resume().layout == other.layout
    assert_same(tensors_of(other.parts), tensors_of(Net(1)))


def test_pipeline_that_lacks_a_stage_is_refused(tmp_path):
    with pytest.raises(IncompleteCheckpointError):
        save(tmp_path / "step", model=pipeline(1, ranks=[0]))


def test_layout_other_than_the_pipelines_is_refused(tmp_path):
    with pytest.raises(LayoutError, match="has its own"):
        save(tmp_path, model=pipeline(1), layout=plan_stages(Net(), 3))


def test_module_with_children_called_parts_and_layout_is_saved_whole(tmp_path):
    def build():
        return nn.ModuleDict({"parts": nn.ModuleList([nn.Linear(2, 2)]), "layout": nn.Linear(2, 2)})

    model, other = build(), build()
    save(tmp_path, model=model)
    load(tmp_path, model=other)
    assert_same(tensors_of(other), tensors_of(model))
