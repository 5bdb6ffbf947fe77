"""Random training loops, saved while they run and then resumed. The oracle is the same loop with no checkpoint.

    python scripts/nightly/sweep_state.py --cases 2000
    python scripts/nightly/sweep_state.py --first 417 --cases 1     # one case again

A seed decides the layers, the quantized, frozen and tied weights, the optimizers, what the loop keeps in `extra`, when
it saves, in the foreground or the background, and what it changes behind autograd's back right after each save.
"""

import argparse
import copy
import datetime
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchao.optim
from torch import nn, optim
from torch.nn.utils import parametrizations
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

from stagewise import Checkpointer, load

WIDTH = 64
"""A square matrix of this width is the smallest whose state torchao's optimizers quantize."""

STEPS = 4


class Averaging(nn.Module):
    """Keeps state that is neither parameter nor buffer."""

    def __init__(self) -> None:
        super().__init__()
        self.means: deque[float] = deque(maxlen=2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.means.append(x.mean().item())
        return x - sum(self.means)

    def get_extra_state(self) -> deque[float]:
        return self.means

    def set_extra_state(self, state: deque[float]) -> None:
        self.means = state


def linear(dtype: torch.dtype) -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH, dtype=dtype)


def int8_linear(dtype: torch.dtype) -> nn.Module:
    layer = linear(dtype)
    quantize_(layer, Int8WeightOnlyConfig())
    return layer


def nf4_linear(dtype: torch.dtype) -> nn.Module:
    layer = linear(dtype)
    layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 32, 16), requires_grad=False)
    return layer


def tied(build: Callable[[torch.dtype], nn.Module], dtype: torch.dtype) -> nn.Module:
    first, second = build(dtype), build(dtype)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


LAYERS: dict[str, Callable[[torch.dtype], nn.Module]] = {
    "linear": linear,
    "frozen": lambda dtype: linear(dtype).requires_grad_(False),
    "tied": partial(tied, linear),
    "int8": int8_linear,
    "tied int8": partial(tied, int8_linear),
    "nf4": nf4_linear,
    "batch norm": lambda dtype: nn.BatchNorm1d(WIDTH, dtype=dtype),
    "layer norm": lambda dtype: nn.LayerNorm(WIDTH, dtype=dtype),
    "spectral norm": lambda dtype: parametrizations.spectral_norm(linear(dtype)),
    "dropout": lambda _: nn.Dropout(0.2),
    "extra state": lambda _: Averaging(),
}

OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    **{name: getattr(optim, name) for name in ("SGD", "AdamW", "NAdam", "RAdam", "Adagrad", "Adafactor", "RMSprop")},
    **{name: getattr(torchao.optim, name) for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8", "Adam8bit")},
    "momentum": partial(optim.SGD, momentum=0.9),
    "fused": partial(optim.AdamW, fused=True),
    "amsgrad": partial(optim.Adam, amsgrad=True, foreach=True),
}

LEAVES: list[Callable[[random.Random], Any]] = [
    lambda rng: rng.choice([None, True, -0.0, float("nan"), 1 << 80, "é", b"\xff", 2j, torch.__version__]),
    lambda rng: rng.choice([range(3), Fraction(1, 3), Path("/data"), datetime.date(2025, 1, 2), torch.bfloat16]),
    lambda rng: np.arange(6).astype(rng.choice(["f2", "i8", "?", "U2", "M8[s]"])).reshape(2, 3).T,
    lambda rng: np.float32(rng.random()),
    lambda rng: np.random.default_rng(rng.getrandbits(32)),
    lambda rng: Counter(rng.choices("abc", k=5)),
    lambda rng: torch.randn(rng.choice([(), (0,), (3, 2)])).to(rng.choice([torch.bfloat16, torch.int8, torch.cfloat])),
    lambda rng: torch.randn(4, 4)[1:, ::2],
    lambda rng: rng.choice([int8_linear, nf4_linear])(torch.float32).weight.detach(),
]

CONTAINERS: list[Callable[[list[Any]], Any]] = [
    list,
    tuple,
    partial(deque, maxlen=5),
    lambda values: dict(enumerate(values)),
    lambda values: {f"key {position}": value for position, value in enumerate(values)},
    lambda values: defaultdict(list, dict(enumerate(values))),
    lambda values: OrderedDict(enumerate(values)),
    lambda values: argparse.Namespace(values=values),
]


def random_value(rng: random.Random, depth: int) -> Any:
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(LEAVES)(rng)
    return rng.choice(CONTAINERS)([random_value(rng, depth - 1) for _ in range(rng.randrange(4))])


class Loop:
    """``seed`` decides what is built. ``weights_seed`` decides only the values that a resume must replace."""

    def __init__(self, seed: int, weights_seed: int) -> None:
        rng = random.Random(seed)
        torch.manual_seed(weights_seed)
        self.dtype = rng.choice([torch.float32, torch.bfloat16])
        layers = rng.choices(list(LAYERS), k=rng.randint(1, 4))
        self.model = nn.ModuleDict({"body": nn.Sequential(*(LAYERS[name](self.dtype) for name in layers))})
        self.model["student"] = linear(self.dtype)
        self.model["teacher"] = linear(self.dtype).requires_grad_(rng.random() < 0.5)

        trained = [each for name in ("body", "student") for each in self.model[name].parameters()]
        trained = [each for each in trained if each.requires_grad]
        rng.shuffle(trained)
        names = rng.choices(list(OPTIMIZERS), k=rng.randint(1, 2))
        self.optimizers = []
        for number, name in enumerate(names):
            own = trained[number :: len(names)]
            groups = [{"params": own[:1], "weight_decay": 0.1}, {"params": own[1:]}]
            self.optimizers.append(OPTIMIZERS[name]([g for g in groups if g["params"]], lr=0.01 * (1 + weights_seed)))
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizers[0], step_size=2, gamma=0.5)

        self.writes = rng.sample(["teacher", "clamp", "state", "numpy"], k=rng.randint(0, 4))
        self.kept = {
            "data": np.random.default_rng(weights_seed),
            "history": defaultdict(list),
            "visits": np.zeros(2),
            "other": random_value(rng, 3),
        }
        self.description = f"{self.dtype}, {layers}, {names}, writes {self.writes}"

    def step(self) -> None:
        batch = torch.from_numpy(self.kept["data"].normal(size=(4, WIDTH))).to(self.dtype)
        self.model.zero_grad()
        target = self.model["teacher"](batch).detach()
        loss = (self.model["student"](self.model["body"](batch)) - target).float().square().mean()
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.scheduler.step()
        self.kept["history"]["loss"].append(loss)  # With its graph, as a careless loop keeps it.

    def write_unseen(self) -> None:
        """None of these changes a version counter or calls an optimizer."""
        student, teacher = self.model["student"], self.model["teacher"]
        if "teacher" in self.writes:
            teacher.weight.data.lerp_(student.weight.data, 0.1)
        if "clamp" in self.writes:
            student.weight.data.clamp_(-0.1, 0.1)
        if "state" in self.writes:
            for optimizer in self.optimizers:
                for value in optimizer.state.get(student.bias, {}).values():
                    if isinstance(value, torch.Tensor) and value.ndim:
                        value.data.mul_(0.5)
        if "numpy" in self.writes:
            teacher.bias.detach().view(torch.int16).numpy()[0] ^= 1
        self.kept["visits"] += 1

    def save(self, checkpoints: Checkpointer, step: int) -> None:
        extra = {"kept": self.kept, "scheduler": self.scheduler}
        checkpoints.save(step, extra=extra, per_rank={"rng": torch.get_rng_state()})

    def resume(self, path: Path) -> None:
        report = load(path, model=self.model, optimizer=self.optimizers)
        self.kept = report.extra["kept"]
        self.scheduler.load_state_dict(report.extra["scheduler"])
        torch.set_rng_state(report.per_rank["rng"])

    def observe(self) -> dict[str, Any]:
        """All of the loop's state, as values that nothing can change and that compare bit for bit."""
        state = {**self.model.state_dict(), "scheduler": self.scheduler.state_dict(), "rng": torch.get_rng_state()}
        state |= {f"extra {key}": value for key, value in self.kept.items()}
        for number, optimizer in enumerate(self.optimizers):
            state[f"groups {number}"] = [sorted(group.items()) for group in optimizer.state_dict()["param_groups"]]
            for name, parameter in self.model.named_parameters():
                state |= {f"{slot} of {name}": value for slot, value in optimizer.state.get(parameter, {}).items()}
        return {name: frozen(value) for name, value in state.items()}


def frozen(value: Any) -> Any:
    if hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        return type(value), repr(context), [frozen(getattr(value, name)) for name in names]
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        return type(value), value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, np.random.Generator):
        return copy.deepcopy(value.bit_generator.state)
    if isinstance(value, argparse.Namespace):
        return type(value), frozen(vars(value))
    if isinstance(value, Mapping):
        return type(value), getattr(value, "default_factory", None), [frozen(pair) for pair in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [frozen(inner) for inner in value]
    return type(value), repr(value)


def require_same(loop: Loop, expected: dict[str, Any], when: str) -> None:
    found = loop.observe()
    if wrong := [name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name)]:
        raise AssertionError(f"{when}, {sorted(wrong)} differ from the uninterrupted run ({loop.description})")


@torch.compiler.set_stance("force_eager")  # torchao would compile a step for each shape.
def check_case(seed: int, folder: Path) -> None:
    """Raises if any saved step, or the run that goes on from it, differs from the uninterrupted run."""
    loop = Loop(seed, 0)
    expected = [loop.observe()]
    for _ in range(STEPS):
        loop.write_unseen()
        loop.step()
        expected.append(loop.observe())

    rng = random.Random(f"saves {seed}")
    saved = sorted(rng.sample(range(STEPS), k=rng.randint(1, 3)))
    loop = Loop(seed, 0)
    with Checkpointer(folder, model=loop.model, optimizer=loop.optimizers, background=rng.random() < 0.7) as run:
        for step in range(STEPS):
            if step in saved:
                loop.save(run, step)
            loop.write_unseen()
            loop.step()
    require_same(loop, expected[-1], "after the run that saved")

    for step in saved:
        loop = Loop(seed, 1)
        if rng.random() < 0.3:  # As in a rollback, the optimizer already has state.
            loop.step()
        loop.resume(folder / f"step-{step}")
        require_same(loop, expected[step], f"on loading step {step}")
        for _ in range(step, STEPS):
            loop.write_unseen()
            loop.step()
        require_same(loop, expected[-1], f"after going on from step {step}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    seeds, failures, started = range(arguments.first, arguments.first + arguments.cases), 0, time.process_time()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check_case(seed, Path(folder))
            except Exception:
                failures += 1
                print(f"Seed {seed}:\n{traceback.format_exc(limit=-3)}", flush=True)
    seconds = time.process_time() - started
    print(f"Seeds {seeds.start} to {seeds.stop - 1}: {failures} of {len(seeds)} wrong, in {seconds:.0f} s of CPU.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
