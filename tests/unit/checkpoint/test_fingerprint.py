import dataclasses

import numpy as np
import pytest
import torch

from stagewise.checkpoint.state.fingerprint import fingerprint

both_methods = pytest.mark.parametrize("on_host", [True, False], ids=["hash", "weighted sums"])


@dataclasses.dataclass
class Cursor:
    order: torch.Tensor
    seen: set


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@both_methods
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.complex64])
def test_every_single_bit_changes_the_fingerprint(on_host, dtype):
    tensor = (noise(5) * 50).to(dtype)
    seen = {fingerprint(tensor, on_host)}
    for bit in range(tensor.nbytes * 8):
        changed = tensor.clone()
        changed.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        seen.add(fingerprint(changed, on_host))
    assert len(seen) == tensor.nbytes * 8 + 1


@both_methods
@pytest.mark.parametrize("shape", [(2, 1), (4, 3), (2, 1 << 20)])
def test_permuted_rows_change_the_fingerprint(on_host, shape):
    tensor = noise(*shape)
    assert fingerprint(tensor, on_host) != fingerprint(tensor.flip(0), on_host)


@both_methods
def test_flipping_any_two_signs_changes_the_fingerprint(on_host):
    tensor = noise(12).double()
    for pair in torch.combinations(torch.arange(12)):
        assert fingerprint(tensor.index_put((pair,), -tensor[pair]), on_host) != fingerprint(tensor, on_host)


@both_methods
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda: torch.tensor([1.0, float("nan")]), id="nan"),
        pytest.param(lambda: noise(3, 4).t(), id="transposed"),
        pytest.param(lambda: noise(1, 4)[:, 0], id="one strided element"),
        pytest.param(lambda: noise(4, 4)[:0, 0], id="empty and strided"),
        pytest.param(lambda: noise(1).expand(5), id="expanded"),
        pytest.param(lambda: noise(9).to(torch.int8)[1:], id="unaligned"),
        pytest.param(lambda: noise(3, 2).view(torch.complex64).conj(), id="conjugate"),
        pytest.param(lambda: noise(3) > 0, id="bool"),
        pytest.param(lambda: noise(), id="0-dim"),
        pytest.param(lambda: torch.nn.Parameter(noise(3)), id="parameter"),
    ],
)
def test_equal_tensors_agree_however_they_lie_in_memory(on_host, view):
    tensor = view()
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    assert fingerprint(tensor, on_host) == fingerprint(plain, on_host)


def test_equal_values_agree_however_they_were_built():
    row = [1, 2]
    assert fingerprint({"a": row, "b": row}) == fingerprint({"b": [1, 2], "a": [1, 2]})
    assert fingerprint([float("nan"), {8, 0}]) == fingerprint([float("nan"), {0, 8}])
    one, other = Cursor(noise(3), {8, 0}), Cursor(noise(3), {0, 8})
    assert fingerprint(one) == fingerprint(other)


def test_different_values_disagree():
    values = [1, 1.0, True, "1", b"1", None, (1,), [1], {1}, {1: 1}, [[1]], [], (), {}, 0.0, -0.0, [1, 2], [2, 1]]
    values += [np.zeros(2), np.zeros((1, 2)), np.zeros(2, "int64"), [torch.zeros(2)], [torch.zeros(1, 2)]]
    values += [torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse(), (torch.eye(2) * 2).to_sparse()]
    values += [Cursor(noise(3), set()), Cursor(-noise(3), set()), Cursor(noise(3), {1})]
    assert len({fingerprint(value) for value in values}) == len(values)
