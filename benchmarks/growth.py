"""How a save and a load grow with the number of parameter groups, and with the size of a dict in `extra`.

Times are this process's CPU time, so a busy machine changes them little.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from stagewise import load, save


def cpu_seconds(action: Callable[[], object]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started


def one_group_each(groups: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Each parameter has a learning rate of its own, so that no two groups share their settings."""
    model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(groups))
    settings = [{"params": [each], "lr": 1 / (2 + number)} for number, each in enumerate(model.parameters())]
    return model, torch.optim.AdamW(settings)


def load_with_stock_dcp(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Into an optimizer that already has its state, by position: the least that stock DCP can do."""
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.load(state, checkpoint_id=path)
    optimizer.load_state_dict(state["optimizer"])


def time_groups(groups: int, folder: Path) -> str:
    model, optimizer = one_group_each(groups)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    fresh_model, fresh_optimizer = one_group_each(groups)
    seconds = [
        cpu_seconds(lambda: save(folder / "ours", model=model, optimizer=optimizer)),
        cpu_seconds(lambda: dcp.save(state, checkpoint_id=folder / "stock")),
        cpu_seconds(lambda: load(folder / "ours", model=fresh_model, optimizer=fresh_optimizer)),
        cpu_seconds(lambda: load_with_stock_dcp(folder / "stock", model, optimizer)),
    ]
    return f"| {groups:,} | " + " | ".join(f"{each:.2f}" for each in seconds) + " |"


def time_extra(label: str, extra: dict[str, object], folder: Path) -> str:
    model = nn.Linear(2, 2)
    saving = cpu_seconds(lambda: save(folder, model=model, extra=extra))
    loading = cpu_seconds(lambda: load(folder, model=model))
    megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    return f"| {label} | {saving:.2f} | {loading:.2f} | {megabytes:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, nargs="*", default=[2500, 10_000])
    parser.add_argument("--keys", type=int, default=50_000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        time_groups(2, Path(scratch, "warm-up"))
        table = {f"document {number}": number / 2 for number in range(arguments.keys)}
        print("| `extra` | Save, s | Load, s | Folder, MB |\n|---|---|---|---|")
        print(time_extra(f"A dict of {arguments.keys:,} keys", {"seen": table}, Path(scratch, "nested")))
        print(time_extra(f"{arguments.keys:,} keys of its own", dict(table), Path(scratch, "flat")))
        print("\n| Parameter groups | Save, s | Stock DCP | Load, s | Stock DCP |\n|---|---|---|---|---|")
        for groups in arguments.groups:
            print(time_groups(groups, Path(scratch, str(groups))), flush=True)


if __name__ == "__main__":
    main()
