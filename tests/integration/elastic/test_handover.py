import shutil

import torch
import torch.distributed as dist

from stagewise import Checkpointer, Pipeline
from stagewise.checkpoint import hand_over_snapshots


def model_from(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))


def take_snapshot(folder):
    pipe = Pipeline(model_from(0))
    with Checkpointer(folder / "run", model=pipe, local_folder=folder / f"node-{dist.get_rank()}") as run:
        run.snapshot(1)


def hand_over(folder, nodes):
    hand_over_snapshots(folder / "run", folder / f"node-{nodes[dist.get_rank()]}", staying_ranks=1)


def test_one_node_can_go_on_alone_once_the_others_have_handed_their_snapshots_over(ranks, tmp_path):
    def resumed():
        with Checkpointer(tmp_path / "run", model=model, local_folder=tmp_path / "node-0", read_only=True) as run:
            return run.resume()

    model = model_from(1)
    ranks(4).run(take_snapshot, tmp_path)
    shutil.rmtree(tmp_path / "node-2")
    assert resumed() is None
    ranks(3).run(hand_over, tmp_path, (0, 1, 3))
    assert resumed().step == 1
    torch.testing.assert_close(model.state_dict(), model_from(0).state_dict(), rtol=0, atol=0)
