"""The trainer's hooks for checkpoints: saving, stopping on a signal, resuming, and the final model."""

import dataclasses
import json
import logging
import signal
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import PreTrainedModel, Trainer
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import unwrap_peft_model

import stagewise
from stagewise import ConfigError, Pipeline, SaveSchedule
from stagewise.integrations.transformers import checkpoints
from stagewise.integrations.transformers.models import Groups, groups_of
from stagewise.integrations.transformers.random_state import RandomState
from stagewise.integrations.transformers.replicas import Replica

logger = logging.getLogger("stagewise")


class SavingHooks(Trainer):
    """The half of ``PipelineMixin`` that reads and writes files."""

    model: Any
    optimizer: Any
    lr_scheduler: Any
    neftune_noise_alpha: float | None
    pipeline: Pipeline
    _replica: Replica
    _random: RandomState
    _whole: Any
    """The model with its structure and no weights."""
    _given_groups: Groups | None
    _resumed_attributes: tuple[str, ...] = ()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in ``Trainer``. On SIGTERM or SIGUSR1 it saves after the step, and ends the process with status 143."""
        self._resumed: dict[str, Any] = {}
        self._random.load_state_dict({})
        self.create_optimizer()
        folder = None
        if resume_from_checkpoint is True:
            folder = checkpoints.load_newest(Path(self.args.output_dir), self._resume)
        elif resume_from_checkpoint:
            self._resume(folder := Path(resume_from_checkpoint))
        with SaveSchedule(timeout=timedelta(seconds=self.args.ddp_timeout)) as self._signals:
            return super().train(folder and str(folder), *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the whole model, or its adapter, for ``from_pretrained``. Every rank must call it."""
        folder = Path(output_dir or self.args.output_dir)
        if isinstance(unwrap_peft_model(self._whole), PreTrainedModel):
            self.pipeline.save_pretrained(folder, tokenizer=self._preprocessor)
        else:
            stagewise.save(folder, model=self.pipeline)
        self._replica.world.on_coordinator(
            "saving the arguments", partial(torch.save, self.args, folder / TRAINING_ARGS_NAME)
        )
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def get_train_dataloader(self) -> DataLoader:
        loader: Any = super().get_train_dataloader()
        if hasattr(loader, "base_dataloader") and not (
            loader.num_workers or isinstance(loader.dataset, IterableDataset)
        ):
            loader.base_dataloader.collate_fn = partial(self._random.collate, loader.collate_fn)
        return loader

    @property
    def _preprocessor(self) -> Any:
        return (
            getattr(self.data_collator, "tokenizer", None) if self.processing_class is None else self.processing_class
        )

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        """The stock trainer's, with nothing wrapped. ``train`` has loaded the weights and the optimizer already."""
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.create_scheduler(num_training_steps=max_steps)
        if "scheduler" in self._resumed:
            self.lr_scheduler.load_state_dict(self._resumed["scheduler"])
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate if group["params"] else group["lr"]  # A new scheduler has set that of step 0.
        handler = self.callback_handler
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        handler.train_dataloader = train_dataloader
        return self.model, train_dataloader

    def _run_epoch(self, **arguments: Any) -> None:
        is_first = arguments["epoch"] == arguments["epochs_trained"]
        is_within = is_first and arguments["steps_trained_in_current_epoch"] > 0
        if not is_within:
            self._random.restore()
        self._random.begin_epoch(is_within)
        super()._run_epoch(**arguments)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        self._random.restore()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._signals.decide(self.state.global_step).stop:  # Before an evaluation, for which no time may be left.
            folder = self._write_checkpoint(with_optimizer=True)
            self.callback_handler.on_save(self.args, self.state, self.control)
            if self._replica.world.is_coordinator:
                logger.warning("Told to stop: saved %s. Go on with resume_from_checkpoint=True.", folder)
            raise SystemExit(128 + signal.SIGTERM)  # Otherwise the script would take the run for finished.
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._write_checkpoint(with_optimizer=not self.args.save_only_model)

    def _write_checkpoint(self, with_optimizer: bool) -> Path:
        state, world, run = self.state, self._replica.world, Path(self.args.output_dir)
        folder, best = run / f"checkpoint-{state.global_step}", run / f"checkpoint-{state.best_global_step}"
        self.store_flos()
        if best == folder or world.broadcast(best.exists()):
            state.best_model_checkpoint = str(best)
        extra: dict[str, Any] = {}
        if self._replica.is_first_stage:
            extra["random"] = {str(self._replica.index): self._random.state_dict()}
        with world.coordinator_decides("describing the trainer's state"):
            if world.is_coordinator:
                extra |= self._describe_state(with_optimizer)
        checkpoints.save(folder, self.pipeline, self.optimizer if with_optimizer else None, extra)
        with world.coordinator_decides("deleting old checkpoints"):
            if world.is_coordinator:
                if self._preprocessor is not None:
                    self._preprocessor.save_pretrained(folder)
                checkpoints.delete_expired(
                    run, state.global_step, self.args.save_total_limit, state.best_model_checkpoint
                )
        return folder

    def _describe_state(self, with_scheduler: bool) -> dict[str, Any]:
        exported: dict[str, list[Any]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                exported.setdefault(type(callback).__name__, []).append(callback.state())
        for name, states in exported.items():
            self.state.stateful_callbacks[name] = states if len(states) > 1 else states[0]
        described = {
            "trainer_state": json.dumps(dataclasses.asdict(self.state), indent=2, sort_keys=True) + "\n",
            "batch_size": self.get_total_train_batch_size(self.args),
            **{name: getattr(self, name) for name in self._resumed_attributes},
        }
        return described | ({"scheduler": self.lr_scheduler.state_dict()} if with_scheduler else {})

    def _resume(self, folder: Path) -> None:
        extra = checkpoints.load(folder, self.pipeline, self.optimizer, self._whole_groups)
        batch_size = self.get_total_train_batch_size(self.args)
        if extra.get("batch_size", batch_size) != batch_size and not self.args.ignore_data_skip:
            raise ConfigError(
                f"A step of {folder} had {extra['batch_size']} samples, and now has {batch_size} on "
                f"{self._replica.count} replicas, so the position in the data would be lost. Change "
                "gradient_accumulation_steps to match, or set ignore_data_skip=True."
            )
        if "scheduler" not in extra:
            raise ConfigError(
                f"{folder} was saved with save_only_model, so the optimizer and the learning rate would start afresh "
                "in the midst of the run. Start a new run from its weights; `stagewise export` makes a model of ours."
            )
        by_replica = extra.get("random", {})
        self._random.load_state_dict(by_replica.get(str(self._replica.index), by_replica.get("0", {})))
        for name in extra.keys() & self._resumed_attributes:
            setattr(self, name, extra[name])
        self._resumed = extra

    def _whole_groups(self) -> Groups:
        """Those that the stock trainer would have made, by the same ``create_optimizer``."""
        if self._given_groups is not None:
            return self._given_groups
        part, optimizer = self.model, self.optimizer
        self.model, self.optimizer = self._whole, None
        try:
            self.create_optimizer()
            return groups_of(self.optimizer, self._whole)
        finally:
            self.model, self.optimizer = part, optimizer

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """``train`` has done so."""

    def _load_best_model(self) -> None:
        checkpoints.load_weights(Path(self.state.best_model_checkpoint), self.pipeline)
