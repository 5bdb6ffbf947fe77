"""The recipes for loops that call DCP themselves."""

from pathlib import Path

import pytest
import torch
from torch import nn

from stagewise import open_checkpoint
from tests import fork_server

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("recipe", ["fsdp2_loop.py", "accelerate_loop.py"])
def test_a_recipe_run_on_two_ranks_and_then_on_one_trains_as_plain_torch_does(recipe, tmp_path):
    for ranks in (2, 1):
        launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
        done = fork_server.run(*launch, EXAMPLES / recipe, cwd=tmp_path)
        assert done.returncode == 0, done.stderr

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(1, 7):
        model(torch.randn(8, 8, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with open_checkpoint(tmp_path / "outputs" / "latest") as saved:
        assert saved["step"] == 6
        for name, weight in model.named_parameters():
            torch.testing.assert_close(saved[f"model.{name}"], weight.detach())
            torch.testing.assert_close(saved[f"optimizer.state.{name}.exp_avg"], optimizer.state[weight]["exp_avg"])
