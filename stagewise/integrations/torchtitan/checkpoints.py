"""Upstream's checkpoint manager, with a ``Checkpointer`` in charge of the run's folder."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager

from stagewise import Checkpointer, ConfigError, Layout, LoadReport, SaveSchedule
from stagewise.checkpoint import DivergenceRecord, collect, random_state, restore_random_state, resume_job

logger = logging.getLogger("stagewise")

_MODEL, _OPTIMIZER, _TRAIN_STATE, _RNG = "model", "optimizer", "train_state", "rng"


@dataclasses.dataclass
class Options:
    keep_every: int
    local_folder: str | None
    local_interval: int


class Checkpoints(CheckpointManager):
    """Initial loads and the export to Hugging Face's format stay upstream's."""

    exclude_from_loading: list[str]

    def __init__(
        self, job: Any, layout: Layout | None, degrees: Mapping[str, int], device: torch.device, **state: Any
    ) -> None:
        self._resources = contextlib.ExitStack()
        config, options = job.checkpointer, job.stagewise
        self._excluded = sorted(config.exclude_from_loading)
        upstreams = [name for name in self._excluded if name not in (_MODEL, _RNG)]
        plain = dataclasses.replace(config, keep_latest_k=0, async_mode="disabled", exclude_from_loading=upstreams)
        super().__init__(plain, **state)
        self._states_to_load(model_only=False)  # It refuses a name that no state has.
        self._parts, self._layout, self._degrees, self._device = state["model_parts"], layout, degrees, device
        self._steps, self._log_every = job.training.steps, job.metrics.log_freq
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
            settings = re.sub(r" at 0x[0-9a-f]+", "", repr(job))  # A recipe holds functions, whose addresses vary.
            self._divergence = DivergenceRecord(job.dump_folder if config.load_only else self.folder, settings)
            self._checkpointer.audit()
            self._resources = resources.pop_all()

    def load(self, step: int = -1) -> bool:
        wanted = None if step == -1 else step
        report, excluded = resume_job(self._checkpointer, wanted, self._excluded, saves=not self.load_only)
        if report is None:
            if _MODEL in excluded:
                self.exclude_from_loading = [*self.exclude_from_loading, _MODEL]
            loaded = super().load()
        else:
            if _MODEL in excluded:  # The weights start as in a new run.
                self.initial_load_model_only = True
                super().load()
            self._restore(report, excluded)
            logger.info("Resumed step %d from %s in %.2f s.", report.step, report.path, report.seconds)
            loaded = True
        self._divergence.refuse_repeat(self._others[_TRAIN_STATE].state_dict()["step"])
        return loaded

    def _find_load_step(self, folder: str = "", max_step: int | None = None) -> int:
        """Upstream's ``load`` is left with the initial checkpoint."""
        return -1

    def _restore(self, report: LoadReport, excluded: set[str]) -> None:
        step = report.step or 0
        if _TRAIN_STATE in report.extra:
            for name in self._others.keys() - excluded:
                self._others[name].load_state_dict(report.extra[name])
            if _RNG not in excluded and report.degrees == self._degrees and report.layout == self._layout:
                restore_random_state(report.per_rank.get(_RNG, {}), self._device)
        elif step >= self._steps:
            self._others[_TRAIN_STATE].load_state_dict({"step": step, "ntokens_seen": 0})
        elif step:  # Step 0 is a seed checkpoint.
            raise ConfigError(
                f"{report.path} holds weights only, so the run cannot go on from it. Name an earlier step with "
                "--resume-step, or start a new run from it with checkpointer.initial_load_path."
            )

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        with self._divergence.watching(curr_step):
            return self._after_step(curr_step, last_step)

    def _after_step(self, curr_step: int, last_step: bool) -> bool:
        if self._checkpointer.has_failed:
            self._schedule.request_save()  # So that all ranks come to raise the error.
        decision = self._schedule.decide(curr_step)
        self.told_to_stop = decision.stop
        saves = decision.save or self._should_save(curr_step, last_step)
        if self.load_only or not (saves or decision.snapshot):
            if last_step or curr_step % self._log_every == 0:
                self._checkpointer.require_finite()  # A save or a snapshot does this itself.
            return False
        details = {"config": {"checkpoint": {"exclude_from_loading": self._excluded}}}
        if last_step and self.last_save_in_hf:
            self._checkpointer.require_finite()
            self._checkpointer.wait()
            self._save_last_step(curr_step)
        elif last_step and self.last_save_model_only:
            self._checkpointer.save_items(curr_step, self._weights, details)
        else:
            # Each rank counts its own tokens, and upstream keeps the first rank's count.
            names = self._others.keys() - ({_TRAIN_STATE} if dist.get_rank() else set())
            extra = {name: self._others[name].state_dict() for name in sorted(names)}
            write = self._checkpointer.save if saves else self._checkpointer.snapshot
            write(curr_step, extra=extra, per_rank={_RNG: random_state(self._device)}, details=details)
        if last_step or decision.stop:
            self._checkpointer.wait()
        return saves

    def _weights(self) -> list[Any]:
        items = collect(self._parts, None, None, None, dist.get_rank())
        return items if self.export_dtype == torch.float32 else [item.as_dtype(self.export_dtype) for item in items]

    def _close(self) -> None:
        self._resources.close()
