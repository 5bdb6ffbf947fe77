import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from stagewise import CorruptCheckpointError, load, save
from tests.unit.checkpoint.models import Net, assert_same, tensors_of, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def fine_tune(folder, between=lambda model, step: None, **options):
    """Save three steps of a model whose layers are frozen, and return the weights of each."""
    model = Net(width=32, hidden=256)
    model.layers.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    weights = []
    for step in range(3):
        train(model, optimizer, [step])
        between(model, step)
        save(folder / str(step), model=model, optimizer=optimizer, **options)
        weights.append(tensors_of(model))
    return weights


def largest_files(folder):
    return [max(step.iterdir(), key=lambda file: file.stat().st_size) for step in sorted(folder.iterdir())]


def inodes(folder):
    return [file.stat().st_ino for file in largest_files(folder)]


def assert_holds(path, expected):
    model = Net(seed=1, width=32, hidden=256)
    load(path, model=model)
    assert_same(tensors_of(model), expected)
    stock = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(stock, checkpoint_id=path)
    assert_same(stock, expected)


@pytest.mark.parametrize(("link", "copies"), [(True, 1), (False, 3)])
def test_frozen_weights_are_on_disk_once(tmp_path, link, copies):
    fine_tune(tmp_path, link_frozen=link)
    assert len(set(inodes(tmp_path))) == copies


@pytest.mark.parametrize("kept", range(3))
def test_each_step_outlives_the_others(tmp_path, kept):
    weights = fine_tune(tmp_path)
    for step in {0, 1, 2} - {kept}:
        shutil.rmtree(tmp_path / str(step))
    assert_holds(tmp_path / str(kept), weights[kept])


def test_a_frozen_tensor_that_changed_unseen_by_autograd_is_written_again(tmp_path):
    def flip_one_bit(model, step):
        model.layers[3].up.weight.numpy().view("int32")[5, 5] ^= step == 1

    weights = fine_tune(tmp_path, flip_one_bit)
    first, second, third = inodes(tmp_path)
    assert first != second == third
    for step in range(3):
        assert_holds(tmp_path / str(step), weights[step])


def test_a_save_does_not_need_the_step_before_it(tmp_path):
    weights = fine_tune(tmp_path, lambda _, step: step and shutil.rmtree(tmp_path / str(step - 1)))
    assert_holds(tmp_path / "2", weights[2])


def test_what_was_trained_survives_damage_to_the_file_that_all_steps_share(tmp_path):
    weights = fine_tune(tmp_path)
    largest_files(tmp_path)[0].write_bytes(b"")
    base = Net(width=32, hidden=256)
    with pytest.raises(CorruptCheckpointError):
        load(tmp_path / "2", model=base)
    base = Net(width=32, hidden=256)
    load(tmp_path / "2", model=base, exclude=["layers"])
    assert_same(tensors_of(base), weights[2])
