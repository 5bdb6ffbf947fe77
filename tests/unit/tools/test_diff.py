import pytest
import torch

from stagewise.checkpoint.format.builder import build_checkpoint
from stagewise.checkpoint.format.index import Role
from stagewise.errors import ConfigError, CorruptCheckpointError
from stagewise.tools import tensors
from stagewise.tools.diff import Tolerance, diff_checkpoints
from tests.unit.tools.samples import Toy, flip_a_bit_of, stock_save, trained


def sharded(path, tensor, dim, sizes):
    with build_checkpoint(path) as builder:
        for number, shard in enumerate(tensor.split(sizes, dim)):
            offsets = tuple(sum(sizes[:number]) if axis == dim else 0 for axis in range(tensor.ndim))
            builder.add_shard("weight", shard, offsets, tuple(tensor.shape), Role.MODEL)
    return path


def test_one_changed_element_is_found_wherever_the_shards_are_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "SLAB_ELEMENTS", 8)
    weight = torch.arange(35.0).reshape(7, 5)
    by_rows = sharded(tmp_path / "rows", weight, 0, [3, 4])
    assert diff_checkpoints(by_rows, sharded(tmp_path / "columns", weight, 1, [2, 3])).equal
    weight[6, 4] += 0.5
    for other in (sharded(tmp_path / "changed", weight, 1, [2, 3]), stock_save({"weight": weight}, tmp_path / "stock")):
        for pair in ((by_rows, other), (other, by_rows)):
            (difference,) = diff_checkpoints(*pair).different
            assert (difference.name, difference.elements, difference.max_abs) == ("weight", 1, 0.5)


@pytest.mark.parametrize(
    ("a", "b", "tolerance", "equal"),
    [
        (torch.tensor([torch.nan]), torch.tensor([torch.nan]), None, True),
        (torch.tensor([torch.nan]), torch.tensor([1.0]), Tolerance(atol=9), False),
        (torch.tensor(0.0), torch.tensor(-0.0), None, False),
        (torch.tensor([100.0]), torch.tensor([101.0]), Tolerance(rtol=0.02), True),
        (torch.tensor([100.0]), torch.tensor([101.0]), Tolerance(atol=0.5), False),
        (torch.tensor([2**62]), torch.tensor([2**62 + 1]), Tolerance(rtol=0.1), False),
        (torch.ones(2), torch.ones(2, dtype=torch.bfloat16), None, False),
        (torch.ones(2), torch.ones(2, dtype=torch.bfloat16), Tolerance(), True),
        (torch.ones(2, 3), torch.ones(3, 2), Tolerance(), False),
        (torch.ones(0, 3), torch.ones(0, 3), None, True),
        ((0.9, 0.95), (0.9, 0.99), None, False),
    ],
)
def test_equal_means_the_same_bits_or_within_the_tolerance(tmp_path, a, b, tolerance, equal):
    paths = stock_save({"x": a}, tmp_path / "a"), stock_save({"x": b}, tmp_path / "b")
    assert diff_checkpoints(*paths, tolerance=tolerance).equal == equal


def test_names_on_one_side_are_listed_and_nesting_is_seen_through(save, tmp_path):
    model, _ = trained()
    half = {name: tensor for name, tensor in model.state_dict().items() if "layers.3." not in name}
    result = diff_checkpoints(save(model, tmp_path / "a"), stock_save({"model": half, "step": 1}, tmp_path / "b"))
    assert (result.equal, result.different, result.compared) == (False, [], 9)
    assert (result.only_in_a, result.only_in_b) == (["layers.3.mix.weight", "layers.3.norm.weight"], ["step"])


def test_only_narrows_the_comparison_and_refuses_a_typo(save, tmp_path):
    a, b = save(Toy(), tmp_path / "a"), save(Toy(), tmp_path / "b")
    assert diff_checkpoints(a, b, only=["*norm*"]).equal
    assert [found.name for found in diff_checkpoints(a, b, only=["layers.1"]).different] == ["layers.1.mix.weight"]
    with pytest.raises(ConfigError, match="matches nothing"):
        diff_checkpoints(a, b, only=["norm", "layer.1"])


def test_two_equally_damaged_copies_are_not_called_equal(save, tmp_path):
    model, _ = trained()
    flip_a_bit_of(model.head.weight, save(model, tmp_path))
    with pytest.raises(CorruptCheckpointError, match=r"head\.weight"):
        diff_checkpoints(tmp_path, tmp_path)
