import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from stagewise import CorruptCheckpointError, load, save
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def fine_tune(folder, between=lambda model, step: None, **options):
    """Save four steps of a model whose layers are frozen, and return the weights of each."""
    model = Net(width=32, hidden=256)
    model.layers.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    weights = []
    for step in range(4):
        train(model, optimizer, [step])
        between(model, step)
        save(folder / f"step-{step}", model=model, optimizer=optimizer, **options)
        weights.append(tensors_of(model))
    return weights


def frozen_files(folder):
    """One path for each distinct file of frozen weights, which are most of the model."""
    return list(
        {file.stat().st_ino: file for file in sorted(folder.glob("*/*")) if file.stat().st_size > 200_000}.values()
    )


def assert_holds(path, expected):
    model = Net(seed=1, width=32, hidden=256)
    load(path, model=model)
    assert_same(tensors_of(model), expected)
    stock = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(stock, checkpoint_id=path)
    assert_same(stock, expected)


@pytest.mark.parametrize(("link", "copies"), [(True, 2), (False, 4)])
def test_frozen_weights_are_on_disk_twice_however_many_steps_there_are(tmp_path, link, copies):
    fine_tune(tmp_path, link_frozen=link)
    assert len(frozen_files(tmp_path)) == copies


@pytest.mark.parametrize("kept", range(4))
def test_each_step_outlives_the_others(tmp_path, kept):
    weights = fine_tune(tmp_path)
    for step in {0, 1, 2, 3} - {kept}:
        shutil.rmtree(tmp_path / f"step-{step}")
    assert_holds(tmp_path / f"step-{kept}", weights[kept])


def test_a_frozen_tensor_that_changed_unseen_by_autograd_is_written_again(tmp_path):
    def flip_one_bit(model, step):
        model.layers[3].up.weight.numpy().view("int32")[5, 5] ^= step == 1

    weights = fine_tune(tmp_path, flip_one_bit)
    assert len(frozen_files(tmp_path)) == 3
    for step in range(4):
        assert_holds(tmp_path / f"step-{step}", weights[step])


def test_a_save_does_not_need_the_step_before_it(tmp_path):
    weights = fine_tune(tmp_path, lambda _, step: step and shutil.rmtree(tmp_path / f"step-{step - 1}"))
    assert_holds(tmp_path / "step-3", weights[3])


def overwrite_a_few_bytes(path):
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")


@pytest.mark.parametrize("harm", [overwrite_a_few_bytes, lambda path: path.write_bytes(b"")], ids=["changed", "cut"])
@pytest.mark.parametrize("which", [0, -1])
def test_one_damaged_file_costs_at_most_one_step(tmp_path, harm, which):
    weights = fine_tune(tmp_path)
    harm(frozen_files(tmp_path)[which])
    for step in (1, 2, 3):
        model = Net(seed=1, width=32, hidden=256)
        load(tmp_path / f"step-{step}", model=model)
        assert_same(tensors_of(model), weights[step])


def test_what_was_trained_survives_damage_to_both_copies(tmp_path):
    weights = fine_tune(tmp_path)
    for path in frozen_files(tmp_path):
        overwrite_a_few_bytes(path)
    with pytest.raises(CorruptCheckpointError):
        load(tmp_path / "step-3", model=Net(width=32, hidden=256))
    base = Net(width=32, hidden=256)
    load(tmp_path / "step-3", model=base, exclude=["layers"])
    assert_same(tensors_of(base), weights[3])


@pytest.mark.parametrize("paths", [("original", "backup"), ("a/step-1", "b/step-2"), ("run/step-1", "run/best")])
def test_saves_that_are_not_steps_of_one_run_share_no_file(tmp_path, paths):
    model = Net().requires_grad_(False)
    for path in paths * 2:
        save(tmp_path / path, model=model)
    assert {file.stat().st_nlink for file in tmp_path.rglob("*.distcp")} == {1}
