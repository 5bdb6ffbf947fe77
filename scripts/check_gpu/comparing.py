"""Comparing tensors with an oracle's."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from stagewise import StagewiseError

TOLERANCE = 1e-4
"""Of a tensor's largest value. Microbatches and replicas add in another order than the unsplit model does."""


class CheckError(StagewiseError):
    """The library did not do what it promises."""


def require_same_bits(actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], what: str) -> None:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu().contiguous().reshape(-1).view(torch.uint8)

    wrong = [name for name in expected if not torch.equal(bits(actual[name]), bits(expected[name]))]
    if wrong:
        raise CheckError(f"{what}: {len(wrong)} of {len(expected)} tensors differ, first {wrong[0]}")


def require_close(actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], what: str) -> None:
    for name, oracle in expected.items():
        difference = float((actual[name].cpu() - oracle.cpu()).abs().max())
        if not difference <= TOLERANCE * float(oracle.abs().max()):
            raise CheckError(f"{what}: {name} differs from the unsplit model's by {difference:.2g}")


def read_with_stock_dcp(path: Path, like: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    stored = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in like.items()}
    dcp.load(stored, checkpoint_id=path, no_dist=True)
    return stored


def require_saved(path: Path, expected: Mapping[str, torch.Tensor]) -> None:
    require_same_bits(read_with_stock_dcp(path, expected), expected, f"{path.name}, as stock DCP reads it")
