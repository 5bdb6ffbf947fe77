"""The ``[checkpoint]`` section of a job, carried out with the library's ``Checkpointer``."""

import contextlib
import logging
import time
from collections.abc import Mapping
from datetime import timedelta

import torch
from torchtitan.config import TORCH_DTYPE_MAP

from stagewise import Checkpointer, ConfigError, KeepBest, LoadReport, SaveSchedule
from stagewise.checkpoint import Collectives, DivergenceRecord, Item, collect, resume_job
from stagewise.huggingface import CONFIG_FILE
from stagewise.names import printable
from torchtitan.stagewise.config import run_folder
from torchtitan.stagewise.convert.to_hf import export_to_hf
from torchtitan.stagewise.state.config_changes import config_changes
from torchtitan.stagewise.state.initial_load import InitialLoad
from torchtitan.stagewise.state.job_state import JobState, TrainerState

logger = logging.getLogger("stagewise")


class JobCheckpoints:
    """Takes the place of upstream's ``CheckpointManager`` in the training loop."""

    def __init__(self, trainer: TrainerState) -> None:
        self._trainer = trainer
        self._settings = settings = trainer.job_config.checkpoint
        self._state = JobState(trainer)
        self.saves = settings.enable and not settings.load_only
        self.told_to_stop = False
        timeout = timedelta(seconds=settings.timeout_seconds)
        with contextlib.ExitStack() as resources:
            snapshot_every = settings.local_interval if settings.local_folder else 0
            self._schedule = resources.enter_context(
                SaveSchedule(
                    settings.interval, settings.interval_seconds, timeout=timeout, snapshot_every_steps=snapshot_every
                )
            )
            self._checkpointer = resources.enter_context(
                Checkpointer(
                    run_folder(trainer.job_config),
                    model=trainer.model_parts,
                    optimizer=trainer.optimizers,
                    layout=trainer.layout,
                    local_folder=settings.local_folder or None,
                    keep=settings.keep_latest_k,
                    keep_every=settings.keep_every,
                    keep_best=KeepBest(settings.keep_best_by, settings.keep_best) if settings.keep_best else None,
                    background=settings.async_mode != "disabled",
                    read_only=not self.saves,
                    degrees=self._state.degrees,
                    link_frozen=settings.link_frozen,
                    timeout=timeout,
                    on_saved=trainer.metrics_processor.log_save,
                )
            )
            self._ranks = Collectives(self._checkpointer.process_group)
            self._initial = InitialLoad(trainer, self._ranks)
            self._divergence = DivergenceRecord(
                self._checkpointer.folder.store if self.saves else trainer.job_config.job.dump_folder,
                trainer.details["config"] | {"metrics": None},  # Their colours follow the terminal.
            )
            self._checkpointer.audit()
            self._resources = resources.pop_all()

    def load(self, step: int = -1) -> None:
        """Resume from the job's folder or, if that has no checkpoint, start from the initial one."""
        settings, trainer = self._settings, self._trainer
        report, excluded = None, set(settings.exclude_from_loading)
        if settings.enable:
            report, excluded = resume_job(self._checkpointer, None if step == -1 else step, excluded, saves=self.saves)
        else:
            logger.info("checkpoint.enable is off, so this job neither resumes nor saves.")
        if report:
            self._resume(report, excluded)
        elif settings.initial_load_path and not settings.initial_load_model_only:
            report = self._initial.load_checkpoint(excluded & {"model", "optimizer"})
            if "model" in excluded:
                self._initial.load_pretrained_flavor()
            self._go_on_from(report, excluded)
        elif not self._initial.load_weights():
            logger.info("No checkpoint to load: starting from scratch.")
        self._divergence.refuse_repeat(trainer.step)
        trainer.metrics_processor.start(trainer.step, trainer.device)

    def save_seed(self) -> None:
        """Save the weights that a first launch would start from, as step 0."""
        self._initial.load_weights()
        self.save(0, last_step=True)

    def save(self, curr_step: int, last_step: bool = False) -> None:
        """Called after every step. One that neither saves nor logs takes a single small collective."""
        with self._divergence.watching(curr_step):
            self._after_step(curr_step, last_step)

    def secure(self, step: int) -> None:
        """Make sure that the next ranks can go on from this step: by a snapshot or, failing that, by a save."""
        checkpointer = self._checkpointer
        if step in checkpointer.steps():
            return
        with self._divergence.watching(step):
            self._trainer.require_finite_step()
            if self._settings.local_folder and checkpointer.newest_snapshot != step:
                self._take_snapshot(step)
                checkpointer.wait()
            if checkpointer.newest_snapshot != step:
                shared, own = self._state.capture()
                checkpointer.save(step, extra=shared, per_rank=own, details=self._trainer.details)

    def finish(self) -> None:
        """Wait until the last save is committed and every rank is done."""
        self._checkpointer.wait()
        self._ranks.max(0)

    def close(self) -> None:
        self._resources.close()

    def _after_step(self, curr_step: int, last_step: bool) -> None:
        if self._checkpointer.has_failed:
            self._schedule.request_save()  # So that all ranks come to raise the error.
        decision = self._schedule.decide(curr_step)
        self.told_to_stop = decision.stop and not last_step
        first = curr_step == 1 and self._settings.enable_first_step_checkpoint
        shares = decision.save or last_step or first
        if not self.saves or not (shares or decision.snapshot):
            if last_step or self._trainer.metrics_processor.should_log(curr_step):
                self._trainer.require_finite_step()
                self._checkpointer.require_finite()  # A save or a snapshot does this itself.
            return
        self._checkpointer.raise_if_failed()
        self._trainer.require_finite_step()
        if not shares:
            self._take_snapshot(curr_step)
            return
        metrics = self._trainer.metrics_of_step(validate=not decision.stop)  # A stop signal leaves no time.
        started = time.monotonic()
        if last_step and (self._settings.last_save_model_only or curr_step == 0):
            self._save_weights(curr_step, metrics)
        else:
            shared, own = self._state.capture()
            self._checkpointer.save(
                curr_step, extra=shared, per_rank=own, details=self._trainer.details, metrics=metrics
            )
        self._trainer.metrics_processor.log_blocked(curr_step, time.monotonic() - started)

    def _resume(self, report: LoadReport, excluded: set[str]) -> None:
        settings = self._settings
        trains_on = 0 < (report.step or 0) < self._trainer.job_config.training.steps
        if trains_on and not report.has_optimizer and "optimizer" not in settings.exclude_from_loading:
            raise ConfigError(
                f"{report.path} holds weights only, so the optimizer would start afresh in the midst of the run. Go "
                "back to a whole step with --checkpoint.load_step, or accept that with "
                "--checkpoint.exclude_from_loading optimizer."
            )
        self._checkpointer.wait()  # A resume may complete a save, over the group that is needed next.
        if "model" in excluded:
            self._initial.load_weights()
        elif settings.initial_load_path or settings.initial_load_in_hf:
            logger.info("The job's own folder has a checkpoint, so the initial one is not used.")
        self._go_on_from(report, excluded)
        if self.saves and settings.last_save_in_hf and report.step == self._trainer.job_config.training.steps:
            self._make_up_export(report.step)

    def _go_on_from(self, report: LoadReport, excluded: set[str]) -> None:
        if "model" not in excluded:
            self._initial.require_match(report.path, report.details)
        self._state.restore(report, excluded)
        trainer = self._trainer
        what = "" if report.has_optimizer else ", weights only,"
        change = self._state.describe_change(report)
        logger.info(
            "Resumed step %d%s from %s in %.2f s (%s).", trainer.step, what, report.path, report.seconds, change
        )
        if changes := config_changes(report.details.get("config"), trainer.details["config"]):
            logger.info("The config has changed since that step: %s.", printable("; ".join(changes)))

    def _take_snapshot(self, step: int) -> None:
        started = time.monotonic()
        shared, own = self._state.capture()
        self._checkpointer.snapshot(step, extra=shared, per_rank=own, details=self._trainer.details)
        self._trainer.metrics_processor.log_blocked(step, time.monotonic() - started)

    def _save_weights(self, step: int, metrics: Mapping[str, float]) -> None:
        dtype = TORCH_DTYPE_MAP[self._settings.export_dtype]
        converted = step and dtype != torch.float32

        def weights() -> list[Item]:
            items = collect(self._trainer.model_parts, None, None, None, self._ranks.rank)
            return [item.as_dtype(dtype) for item in items] if converted else items

        self._checkpointer.save_items(step, weights, self._trainer.details, metrics=metrics)
        self._checkpointer.wait()
        if self._settings.last_save_in_hf:
            self._export(step)

    def _make_up_export(self, step: int) -> None:
        """The export follows the commit, so a job may have died between the two. Its config is written last."""
        self._checkpointer.wait()
        config_file = "adapter_config.json" if self._trainer.job_config.lora.rank else CONFIG_FILE
        if not self._ranks.on_coordinator(
            "looking for the export", lambda: self._checkpointer.folder.step(step).size(config_file)
        ):
            self._export(step)

    def _export(self, step: int) -> None:
        folder = self._checkpointer.folder.step(step)
        written = self._ranks.on_coordinator("the export", lambda: export_to_hf(folder, folder))
        logger.info("Wrote the weights to %s in Hugging Face's format too.", folder)
        for note in written.notes:
            logger.warning("%s", note)
