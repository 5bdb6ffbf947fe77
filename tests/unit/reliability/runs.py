"""A small run whose whole state follows from its step, so that any load can be compared bit for bit."""

import itertools
import os
import zlib
from pathlib import Path

import torch
from torch import nn

from stagewise import Checkpointer

FILE_PATTERNS = {"data": "*.distcp", "index": "__index.*", "manifest": "stagewise.json"}
"""The kinds of file that a load needs. A data file has its footer at the end, and the index its list of files."""
DAMAGES = [
    *itertools.product(FILE_PATTERNS, ("flip", "cut", "delete")),
    ("data", "flip at end"),
    ("index", "flip at end"),
]


class Run:
    """The layers numbered ``layers`` of a model, with their Adam state."""

    def __init__(self, layers=(0, 1), width=8):
        self.model = nn.ModuleDict({str(layer): nn.Linear(width, width, bias=False) for layer in layers})
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def checkpointer(self, folder, **options):
        return Checkpointer(folder, model=self.model, optimizer=self.optimizer, **options)

    @torch.no_grad()
    def go_to(self, step):
        for name, weight in self.model.named_parameters():
            value, state = _state_at(name, weight.shape, step)
            weight.copy_(value)
            self.optimizer.state[weight] = state
        return self

    def assert_at(self, step):
        for name, weight in self.model.named_parameters():
            found = weight.detach(), self.optimizer.state[weight]
            torch.testing.assert_close(found, _state_at(name, weight.shape, step), rtol=0, atol=0)

    def save(self, checkpointer, step, state=None):
        """Save under ``step`` the state of step ``state``, by default the same."""
        state = step if state is None else state
        self.go_to(state)
        return checkpointer.save(step, extra={"state": state})

    def save_steps(self, folder, *steps, **options):
        """One launch, which goes on from what the folder holds."""
        with self.checkpointer(folder, **options) as checkpointer:
            if checkpointer.steps():
                checkpointer.resume()
            for step in steps:
                self.save(checkpointer, step)

    def resume(self, folder, step=None, **options):
        """Launch again. Returns the step and the state that were resumed, having compared every tensor."""
        with self.checkpointer(folder, **options) as checkpointer:
            report = checkpointer.resume(step)
        if report is None:
            return None
        self.assert_at(report.extra["state"])
        return report.step, report.extra["state"]


class Job:
    """A run with both tiers, in one process."""

    def __init__(self, folder):
        self.shared, self.local = folder / "run", folder / "nvme"

    def launch(self, *calls, resume=None, **options):
        """Resume as `resume` says, then take each call, such as `("snapshot", 3)` or `("save", 3, state)`."""
        run, found = Run(), None
        with run.checkpointer(self.shared, **{"local_folder": self.local, **options}) as checkpointer:
            if resume is not None and (report := checkpointer.resume(**resume)):
                run.assert_at(report.extra["state"])
                found = report.step, report.extra["state"], report.tier
            for method, step, *state in calls:
                run.go_to(state[0] if state else step)
                getattr(checkpointer, method)(step, extra={"state": state[0] if state else step})
                run.go_to(-1)
        return found

    def resumed(self, **options):
        return self.launch(resume=options)

    def snapshots(self):
        return sorted(self.local.glob("*/step-*"), key=lambda path: int(path.name[5:].split(".")[0]))


def _state_at(name, shape, step):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
    weight, first, second = (torch.rand(shape, generator=generator) for _ in range(3))
    return weight, {"step": torch.tensor(float(step)), "exp_avg": first, "exp_avg_sq": second}


def damage(step_folder, file, harm):
    """Harm one file of a step, and return its path. ``data`` stands for the last rank's data file."""
    path = max(step_folder.glob(FILE_PATTERNS.get(file, file)))
    if harm == "delete":
        path.unlink()
    else:
        path.write_bytes(harmed(path.read_bytes(), harm))
    return path


def harmed(raw, harm):
    if harm == "cut":
        return raw[: len(raw) // 2]
    return flipped(raw, 8 * (len(raw) - 9 if harm == "flip at end" else len(raw) // 8))


def flipped(raw, bit):
    changed = bytearray(raw)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def tree(folder):
    """Every file below ``folder`` with its bytes, and every folder with ``None``. The job's lock is left out."""
    paths = (path for path in sorted(Path(folder).rglob("*")) if path.name != ".stagewise-claim")
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in paths}


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def assert_tidy(step_folder):
    """The folder has one save's files and nothing else."""
    names = set(os.listdir(step_folder))
    data = {name for name in names if name.endswith(".distcp")}
    (save_id,) = {name.split(".")[1] for name in data}
    is_format_1 = (step_folder / "stagewise.json").read_bytes().startswith(b'{"format_version":1,')
    assert names - data == {".metadata", "stagewise.json", *([] if is_format_1 else [f"__index.{save_id}.jsonl"])}
