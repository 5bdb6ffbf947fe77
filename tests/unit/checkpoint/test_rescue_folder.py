import pytest
import torch

from stagewise import IncompleteCheckpointError, KeyCollisionError, load, save
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from tests.unit.checkpoint.models import Net, assert_same, tensors_of
from tests.unit.checkpoint.test_audit import sliced


def refuse(path, **state):
    halves = [sliced(Net(), 0, 2), sliced(Net(), 2, 4)]
    with pytest.raises(KeyCollisionError) as refusal:
        save(path, model=halves, **state)
    return halves, str(refusal.value)


def rescued(folder, part):
    with StoredCheckpoint(folder / f"rank-0.part-{part}") as stored:
        return {name: stored.read(name) for name in stored.contents.entries}


def test_a_refusal_keeps_the_old_checkpoint_and_both_new_copies(tmp_path):
    save(tmp_path / "latest", model=Net(seed=5))
    halves, message = refuse(tmp_path / "latest")
    (folder,) = tmp_path.glob("*rescue*")
    assert str(folder) in message
    for part, half in enumerate(halves):
        assert_same(rescued(folder, part), tensors_of(half))
    model = Net()
    load(tmp_path / "latest", model=model)
    assert_same(tensors_of(model), tensors_of(Net(seed=5)))


def test_a_second_refusal_leaves_the_first_rescue_alone(tmp_path):
    for step in range(2):
        refuse(tmp_path / "latest", extra={"step": step})
    assert {rescued(folder, 0)["step"] for folder in tmp_path.iterdir()} == {0, 1}


def test_a_value_that_cannot_be_saved_does_not_cost_the_weights(tmp_path):
    halves, message = refuse(tmp_path / "latest", extra={"callback": print})
    assert "without callback" in message
    assert_same(rescued(next(tmp_path.iterdir()), 0), tensors_of(halves[0]))


@pytest.mark.parametrize("first", [1, torch.ones(1, 1), torch.ones(2)], ids=repr)
def test_values_that_collide_within_one_part_are_all_kept(tmp_path, first):
    refuse(tmp_path / "latest", extra={"a.b": first, "a": {"b": torch.zeros(2)}})
    found = rescued(next(tmp_path.iterdir()), 0)
    assert repr((found["a.b"], found["a.b~again"])) == repr((first, torch.zeros(2)))


def test_no_rescue_is_promised_when_there_was_nothing_to_save(tmp_path):
    with pytest.raises(IncompleteCheckpointError, match="anything to save") as refusal:
        save(tmp_path / "latest", model=torch.nn.ReLU())
    assert "own copy" not in str(refusal.value)
