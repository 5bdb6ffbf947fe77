"""Proving on a batch that the stages compute what the model's own forward computes in one process."""

import contextlib
import logging
import sys
import time
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from stagewise._torch import tree_flatten_with_path
from stagewise.errors import LayoutError
from stagewise.pipeline.autoforward.placeholder import PLAIN
from stagewise.pipeline.wrappers import canonical_names
from stagewise.training.agreement import Intent
from stagewise.training.lending import Lender
from stagewise.training.microbatches import Batch
from stagewise.training.randomness import Draws
from stagewise.training.runner import Runner

logger = logging.getLogger("stagewise")

_REMEDY = (
    "A layer may hand a result to the forward or to another layer through a global, a class attribute or a shared "
    "object. Return it from the layer instead, or write the stages' forward and pass it as forward=."
)


class Prover:
    """Proves once for each mode and each set of keys, since either may take the forward along another path."""

    def __init__(self, runner: Runner, is_wanted: bool) -> None:
        self._runner, self._is_wanted = runner, is_wanted and runner.stages.replays
        self._proven: set[tuple[bool, frozenset[str]]] = set()

    def prove(self, microbatches: Sequence[Batch], replicas: Sequence[Intent], draws: Draws) -> None:
        """Raise a ``LayoutError`` on every rank if the outputs for a microbatch of a new kind differ."""
        is_training = self._runner.stages.parts[0].training
        for replica, intent in enumerate(replicas if self._is_wanted else ()):
            for number, keys in enumerate(intent.keys):
                if (is_training, keys) not in self._proven:
                    self._compare(microbatches[number % len(microbatches)] if microbatches else None, replica, draws)
                    self._proven.add((is_training, keys))

    def _compare(self, microbatch: Batch | None, replica: int, draws: Draws) -> None:
        started, runner = time.perf_counter(), self._runner
        stages, world = runner.stages, runner.ranks.world
        with _leaving_no_trace(stages.parts):
            staged = runner.output(microbatch, draws)
        runner.replicas.unshard()
        whole, lender = stages.whole_model(), Lender(runner, replica)
        _set_modes(whole, world.all_gather(_modes_of(stages.parts) if runner.ranks.dp_rank == replica else {}))
        with _leaving_no_trace(stages.parts), runner.computing(draws, 0, 0):
            expected = lender.run(whole, lambda: whole(**stages.keywords(stages.on_device(microbatch or {}))))
            is_half = torch.is_autocast_enabled(runner.ranks.device.type)
        is_half |= any(weight.itemsize < 4 for part in stages.parts for weight in part.parameters())
        with world.coordinator_decides("proving the split"):
            if lender.is_borrower:
                _compare(staged, expected, type(whole).__name__, is_half)
        if world.is_coordinator:
            logger.info(
                "The stages of %s compute what its own forward does. The proof took %.2f s.",
                type(whole).__name__,
                time.perf_counter() - started,
            )


@contextlib.contextmanager
def _leaving_no_trace(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Put back the buffers and the plain attributes that a forward changes. Compiled code would draw other numbers."""
    modules = [module for part in parts for module in part.modules()]
    tables = [(module._buffers, dict(module._buffers)) for module in modules]
    tables += [(vars(module), {k: v for k, v in vars(module).items() if type(v) in (int, float)}) for module in modules]
    buffers = [(buffer, buffer.clone()) for part in parts for buffer in part.buffers()]
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
    try:
        with torch.no_grad(), eager:
            yield
    finally:
        for table, entries in tables:
            table.update(entries)
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)


def _modes_of(parts: Sequence[nn.Module]) -> dict[str, bool]:
    """Whether each module is in training mode."""
    modes = {}
    for part in parts:
        canonical = canonical_names(part)
        modes.update({canonical(name): module.training for name, module in part.named_modules()})
    return modes


def _set_modes(whole: nn.Module, modes: Sequence[dict[str, bool]]) -> None:
    merged = ChainMap(*modes)
    for name, module in whole.named_modules():
        module.training = merged.get(name, merged[""])


def _compare(staged: Any, expected: Any, model_name: str, is_half_precision: bool) -> None:
    """Both ran the same operators on the same values, so only the order of a sum may differ."""
    if isinstance(expected, Exception):
        reason = str(expected) if isinstance(expected, LayoutError) else f"it raised {expected!r} in one process"
        raise LayoutError(
            f"The stages of {model_name} cannot be compared with its own forward: {reason}. Mend that, or pass "
            "prove=False if you have compared them yourself."
        ) from expected
    actual, wanted = (dict(tree_flatten_with_path(each)[0]) for each in (staged, expected))
    for path in {**wanted, **actual}:
        if difference := _difference(actual.get(path), wanted.get(path), 2e-2 if is_half_precision else 1e-5):
            raise LayoutError(
                f"The stages of {model_name} do not compute what its forward computes in one process: "
                f"output{''.join(map(str, path))} {difference}. {_REMEDY}"
            )


def _difference(actual: Any, wanted: Any, tolerance: float) -> str | None:
    if not isinstance(wanted, torch.Tensor) or not isinstance(actual, torch.Tensor):
        is_same = type(actual) is type(wanted) and (not isinstance(wanted, PLAIN) or repr(actual) == repr(wanted))
        return None if is_same else "is another value"
    if actual.shape != wanted.shape:
        return f"has the shape {tuple(actual.shape)}, not {tuple(wanted.shape)}"
    if not wanted.is_floating_point() or not wanted.numel():
        return None if torch.equal(actual, wanted) else "has other values"
    actual, wanted = actual.float(), wanted.float()
    largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
    if torch.allclose(actual, wanted, rtol=0, atol=tolerance * largest, equal_nan=True):
        return None
    return f"differs by {float((actual - wanted).abs().max()):.1e}, where its largest value is {largest:.1e}"
