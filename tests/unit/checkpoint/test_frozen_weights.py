import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from stagewise import Checkpointer, CorruptCheckpointError, load, save
from stagewise.tools.verify import verify_checkpoint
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


def launch(folder, steps):
    """Each is a snapshot, and every third a save. Returns the weights, and the most copies that the node had."""
    model, most = Net(width=32, hidden=256), 0
    model.layers.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(folder / "run", model=model, optimizer=optimizer, local_folder=folder / "nvme") as checkpoints:
        checkpoints.resume()
        for step in steps:
            train(model, optimizer, [step])
            (checkpoints.snapshot if step % 3 else checkpoints.save)(step)
            most = max(most, len(frozen_files(*(folder / "nvme").iterdir())))
    return tensors_of(model), most


def test_nor_do_more_launches_or_snapshots_add_a_copy(tmp_path):
    for steps in (range(1, 5), range(5, 8), range(8, 14), range(14, 19)):
        weights, on_the_node = launch(tmp_path, steps)
        assert on_the_node == 1
    assert len(frozen_files(tmp_path / "run")) == 2
    assert_holds(tmp_path / "run/step-18", weights)


def test_nor_does_a_snapshot_that_is_copied_to_the_shared_folder(tmp_path):
    weights, _ = launch(tmp_path, range(1, 8))
    with Checkpointer(tmp_path / "run", model=Net(width=32, hidden=256), local_folder=tmp_path / "nvme") as script:
        script.resume()
        script.snapshot(8)
    assert len(frozen_files(tmp_path / "run")) == 2
    assert_holds(tmp_path / "run/step-7", weights)


def test_a_later_launch_links_no_copy_that_has_been_damaged_since(tmp_path):
    launch(tmp_path, range(1, 8))
    for path in [frozen_files(tmp_path / "run")[-1], *frozen_files(*(tmp_path / "nvme").iterdir())]:
        overwrite_a_few_bytes(path)
    weights, _ = launch(tmp_path, range(7, 11))
    assert verify_checkpoint(tmp_path / "run/step-9").findings == []
    model = Net(seed=1, width=32, hidden=256)
    with Checkpointer(tmp_path / "run", model=model, local_folder=tmp_path / "nvme", read_only=True) as reader:
        assert reader.resume().step == 10
    assert_same(tensors_of(model), weights)
