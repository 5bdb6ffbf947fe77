"""Upstream's checkpoint manager, with a ``Checkpointer`` in charge of the run's folder."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager

from stagewise import Checkpointer, ConfigError, Layout, LoadReport, SaveSchedule
from stagewise.checkpoint import collect

logger = logging.getLogger("stagewise")

_MODEL, _OPTIMIZER, _TRAIN_STATE = "model", "optimizer", "train_state"


@dataclasses.dataclass
class Options:
    keep_every: int
    local_folder: str | None
    local_interval: int


class Checkpoints(CheckpointManager):
    """Initial loads and the export to Hugging Face's format stay upstream's."""

    def __init__(
        self,
        config: Any,
        options: Options,
        layout: Layout | None,
        degrees: Mapping[str, int],
        steps: int,
        **state: Any,
    ) -> None:
        self._resources = contextlib.ExitStack()
        super().__init__(dataclasses.replace(config, keep_latest_k=0, async_mode="disabled"), **state)
        self._parts, self._steps = state["model_parts"], steps
        self._others = {name: each for name, each in self.states.items() if name not in (_MODEL, _OPTIMIZER)}
        self.told_to_stop = False
        with contextlib.ExitStack() as resources:
            snapshots = options.local_interval if options.local_folder else 0
            self._schedule = resources.enter_context(SaveSchedule(config.interval, snapshot_every_steps=snapshots))
            self._checkpointer = resources.enter_context(
                Checkpointer(
                    self.folder,
                    model=self._parts,
                    optimizer=state["optimizers"],
                    layout=layout,
                    local_folder=options.local_folder,
                    keep=config.keep_latest_k,
                    keep_every=options.keep_every,
                    background=config.async_mode != "disabled",
                    read_only=config.load_only,
                    degrees=degrees,
                )
            )
            self._checkpointer.audit()
            self._resources = resources.pop_all()

    def load(self, step: int = -1) -> bool:
        excluded = set(self._states_to_load(model_only=False)) ^ set(self.states)
        report = self._checkpointer.resume(None if step == -1 else step, exclude=excluded & {_OPTIMIZER}, once=True)
        if report is None:
            return super().load(-1)
        self._restore(report, excluded)
        logger.info("Resumed step %d from %s in %.2f s.", report.step, report.path, report.seconds)
        return True

    def _restore(self, report: LoadReport, excluded: set[str]) -> None:
        step = report.step or 0
        if _TRAIN_STATE in report.extra:
            for name in self._others.keys() - excluded:
                self._others[name].load_state_dict(report.extra[name])
        elif step >= self._steps:
            self._others[_TRAIN_STATE].load_state_dict({"step": step, "ntokens_seen": 0})
        elif step:  # Step 0 is a seed checkpoint.
            raise ConfigError(
                f"{report.path} holds weights only, so the run cannot go on from it. Name an earlier step with "
                "--resume-step, or start a new run from it with checkpointer.initial_load_path."
            )

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if self._checkpointer.has_failed:
            self._schedule.request_save()  # So that all ranks come to raise the error.
        decision = self._schedule.decide(curr_step)
        self.told_to_stop = decision.stop
        saves = decision.save or self._should_save(curr_step, last_step)
        if self.load_only or not (saves or decision.snapshot):
            return False
        if last_step and self.last_save_in_hf:
            self._checkpointer.wait()
            self._save_last_step(curr_step)
        elif last_step and self.last_save_model_only:
            self._checkpointer.save_items(curr_step, self._weights)
        else:
            # Each rank counts its own tokens, and upstream keeps the first rank's count.
            names = self._others.keys() - ({_TRAIN_STATE} if dist.get_rank() else set())
            extra = {name: self._others[name].state_dict() for name in sorted(names)}
            (self._checkpointer.save if saves else self._checkpointer.snapshot)(curr_step, extra=extra)
        if last_step or decision.stop:
            self._checkpointer.wait()
        return saves

    def _weights(self) -> list[Any]:
        items = collect(self._parts, None, None, None, dist.get_rank())
        return items if self.export_dtype == torch.float32 else [item.as_dtype(self.export_dtype) for item in items]

    def _close(self) -> None:
        self._resources.close()
