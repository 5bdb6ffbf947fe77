"""``PipelineMixin``: the stock trainer's loop, with each step's accumulated batches as a pipeline's microbatches."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import nn
from transformers import Seq2SeqTrainer, TrainingArguments
from transformers.integrations.neftune import activate_neftune
from transformers.trainer_pt_utils import BatchRebalanceSampler
from transformers.trainer_utils import unwrap_peft_model

from stagewise import ConfigError
from stagewise.integrations.transformers import arguments, models
from stagewise.integrations.transformers.random_state import RandomState
from stagewise.integrations.transformers.replicas import Replica, ReplicaAccelerator
from stagewise.integrations.transformers.saving import SavingHooks

logger = logging.getLogger("stagewise")

Batch = dict[str, Any]


class PipelineMixin(SavingHooks):
    """Makes a subclass of ``Trainer`` train in a pipeline: ``class Mine(PipelineMixin, Seq2SeqTrainer)``.

    Every rank constructs it and makes the same calls. The batches that a step accumulates are its microbatches.
    ``model`` is then this rank's stage, and ``pipeline`` is the ``stagewise.Pipeline``.

    Args:
        model: A loaded model, which gives its weights up to the stages. Or a name, a folder or what ``build_on_meta``
            returned, of which each rank loads only its own stage.
        args: As for ``Trainer``, and so are all further arguments.
        pp_degree: The ranks of one pipeline; by default all. Further ranks are data-parallel replicas.
    """

    _understood: tuple[type, ...] = (Seq2SeqTrainer,)
    _evaluated: tuple[dict[str, float], int] = {}, 0
    """The metrics of the last evaluation, and its number of samples."""

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *more: Any,
        pp_degree: int | None = None,
        **keywords: Any,
    ) -> None:
        args = TrainingArguments("tmp_trainer") if args is None else args
        arguments.check_class(type(self), PipelineMixin, self._understood)
        arguments.check_arguments(args)
        arguments.check_model(model)
        if models.is_emptied(model):
            raise ConfigError("An earlier trainer has split this model. Load it again, or go on with that trainer.")
        arguments.join_ranks(args)
        arguments.check_degree(pp_degree, args)
        args.enable_jit_checkpoint = False  # It would save on one rank. A SIGTERM leads to a save in any case.
        if isinstance(model, str | os.PathLike):
            model = self._model_on_meta(model, args)
        with models.watching_new_parameters() as assigned:
            super().__init__(model, args, *more, **keywords)
        self._prepare_whole_model()
        self._split(pp_degree, assigned)

    def _model_on_meta(self, source: Any, args: Any) -> nn.Module:
        return models.model_on_meta(source)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_arguments = super()._build_accelerator_args(**kwargs)
        return self._accelerator_arguments

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only a stage fits there."""

    def _prepare_whole_model(self) -> None:
        """What ``train`` would do to the model, and cannot do to a stage. The stages inherit it."""
        self._set_signature_columns_if_needed()
        if self.args.activation_checkpointing:
            options = dict(self.args.activation_checkpointing_kwargs or {})
            own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
            self.model.activation_checkpointing_enable(activation_checkpointing_kwargs=options or None, **own)
            self.model.activation_checkpointing_enable = _do_nothing
        if self.neftune_noise_alpha is not None:
            activate_neftune(self.model, self.neftune_noise_alpha)
            self.neftune_noise_alpha = None

    def _split(self, pp_degree: int | None, assigned: models.Assigned) -> None:
        self._whole, self._random = self.model, RandomState()
        self._given_groups = None if self.optimizer is None else models.groups_of(self.optimizer, self.model)
        if self.optimizer is not None and self.optimizer.state:
            raise ConfigError("The optimizer has state for the whole model. Pass it as optimizer_cls_and_kwargs.")
        self.pipeline = models.split(
            self.model,
            assigned,
            pp_degree=pp_degree,
            loss=self._on_last_stage,
            count=lambda microbatch: 1,  # The stock trainer scales each loss itself.
            trim_padding=self.label_smoother is None and self.compute_loss_func is None,  # They read whole rows.
            mixed_precision=torch.bfloat16 if self.args.mixed_precision == "bf16" else None,
        )
        self.model = self.model_wrapped = self.callback_handler.model = self.pipeline.parts[0]
        if self._given_groups is not None:
            members = models.own_members(self._given_groups, self.pipeline)
            for group, own in zip(self.optimizer.param_groups, members, strict=True):
                group["params"] = list(own.values())
                group.pop("param_names", None)
        self._replica = Replica(self.pipeline)
        self.accelerator = ReplicaAccelerator(self._replica, **self._accelerator_arguments)
        self.gather_function = self.accelerator.gather_for_metrics
        stages, microbatches = self.pipeline.layout.pp_degree, self.args.gradient_accumulation_steps
        if microbatches < stages and self._replica.world.is_coordinator:
            logger.warning(
                "gradient_accumulation_steps is %d, so the %d stages mostly wait for each other. Raise it to %d or "
                "more, and lower per_device_train_batch_size.",
                *(microbatches, stages, 4 * stages),
            )

    # Data

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self._replica.count

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if not isinstance(sampler, BatchRebalanceSampler):
            return sampler
        sizes = self.get_total_train_batch_size(self.args), self._replica.count, sampler.grad_accum
        return BatchRebalanceSampler(sampler.lengths, *sizes, rank=self._replica.index, drop_last=sampler.drop_last)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        arguments.check_loader(dataloader, self._replica.count)
        return super().set_initial_training_values(args, dataloader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.dispatching_by_replica(super().get_resumed_dataloader(dataloader, num_batches))

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device) -> Any:
        own = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        self._step_batches = self._replica.from_first_stage(own)
        self._step_losses: list[float] = []
        return self._step_batches, self._get_num_items_in_batch(self._step_batches, device)

    # The step

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        """The call for a step's first batch runs them all. Each call returns its own batch's share of the loss."""
        if not self._step_losses:
            self.pipeline.train()
            if callable(getattr(self.optimizer, "train", None)):
                self.optimizer.train()
            figures = self._run(self.pipeline.forward_backward, self._step_batches, num_items_in_batch)
            self._note_figures(figures)
            self._step_losses = [each[0] for each in figures]
        return torch.tensor(self._step_losses.pop(0), device=self.args.device)

    def _run(self, call: Any, batches: Sequence[Batch], items: Any) -> list[list[float]]:
        """Return, for each of this replica's batches, its loss and the other figures of ``_loss_and_figures``."""
        self._batches, self._items = [self._prepare_inputs(batch) for batch in batches], items
        self._figures: list[torch.Tensor] = []
        # As under DDP, the gradient is the mean of the replicas'.
        call(*map(self._model_inputs, self._batches), num_items_in_batch=self._replica.count)
        self._batches = []
        return self._replica.from_last_stage([each.tolist() for each in self._figures])

    def _model_inputs(self, batch: Batch) -> Batch:
        """What the stock ``compute_loss`` calls the model with."""
        inputs = dict(batch)
        if self.label_smoother is not None or self.compute_loss_func is not None:
            inputs.pop("labels", None)
        if self.model_accepts_loss_kwargs and self._items is not None:
            inputs["num_items_in_batch"] = self._items
        return inputs

    def _on_last_stage(self, output: Any, microbatch: Batch) -> torch.Tensor:
        """The pipeline's ``loss``. Its calls come in the order of the batches."""
        batch = self._batches[len(self._figures)]
        with torch.autocast(self.pipeline.device.type, enabled=False):
            loss, figures = self._loss_and_figures(self._as_stock_output(output), batch)
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = (self.model_accepts_loss_kwargs and self._items is not None) or self.compute_loss_func
        if torch.is_grad_enabled() and not is_scaled:
            loss = loss / len(self._batches)
        self._figures.append(torch.stack([each.detach().double().mean() for each in (loss, *figures)]))
        return loss

    def _loss_and_figures(self, output: Any, batch: Batch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        model = _StandIn(self._whole, lambda **inputs: output)
        return self.compute_loss(model, dict(batch), num_items_in_batch=self._items), []

    def _note_figures(self, figures: list[list[float]]) -> None:
        """Called on every rank after the backward of a step."""

    def _as_stock_output(self, output: Any) -> Any:
        return convert_to_fp32(output) if self.args.mixed_precision == "bf16" else output

    def _clip_grad_norm(self, model: nn.Module) -> torch.Tensor:
        return self.pipeline.clip_grad_norm_(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> torch.Tensor:
        return self.pipeline.clip_grad_norm_(torch.inf) if grad_norm is None else grad_norm

    def floating_point_ops(self, inputs: Batch) -> int:
        """The whole model's, on the first stage: the stock trainer adds up those of all ranks."""
        main = inputs.get(getattr(self._whole, "main_input_name", "input_ids"))
        if main is None or not self._replica.is_first_stage or not hasattr(self._whole, "num_parameters"):
            return 0
        return 6 * main.numel() * self._whole.num_parameters(exclude_embeddings=True)

    def get_num_trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._whole.parameters() if parameter.requires_grad)

    # Evaluation

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        self._evaluated = output.metrics, output.num_samples
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self._correct_evaluation_speed(logs)
        super().log(logs, *args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        output = super().predict(*args, **kwargs)
        self._correct_evaluation_speed(output.metrics)
        return output

    def _correct_evaluation_speed(self, logs: dict[str, float]) -> None:
        """After the loop, the stock trainer counts its steps as if each rank had read batches of its own."""
        metrics, samples = self._evaluated
        for key in [key for key in metrics if key.endswith("_steps_per_second") and key in logs]:
            steps = math.ceil(samples / (self.args.eval_batch_size * self._replica.count))
            logs[key] = metrics[key] = round(steps / metrics[key.replace("_steps_per_second", "_runtime")], 3)

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None, **options: Any
    ) -> Any:
        inputs.update(self._replica.from_first_stage(inputs))
        if prediction_loss_only and self._can_leave_logits(inputs):
            items = self._get_num_items_in_batch([inputs], self.args.device)
            (figures,) = self._run(self.pipeline.evaluate, [inputs], items)
            return torch.tensor(figures[0], device=self.args.device), None, None
        stand_in = _StandIn(self._whole, lambda **batch: self._as_stock_output(self.pipeline.predict(**batch)))
        step = partial(super().prediction_step, stand_in, inputs, prediction_loss_only, ignore_keys, **options)
        if not getattr(self.args, "predict_with_generate", False):
            return step()
        refusal, self.model.generate = self.model.generate, self._generate
        try:
            return step()
        finally:
            self.model.generate = refusal

    def _can_leave_logits(self, inputs: Batch) -> bool:
        """Whether the loss can be computed on the last stage, so that no logits are sent to the others."""
        return bool(self.label_names) and all(inputs.get(name) is not None for name in self.label_names)

    def _generate(self, synced_gpus: bool = False, labels: Any = None, **arguments: Any) -> Any:
        return self.pipeline.generate(**arguments)


class PipelineTrainer(PipelineMixin):
    """``transformers.Trainer`` in a pipeline. It takes the same arguments, and ``pp_degree``: see ``PipelineMixin``."""


class _StandIn(nn.Module):
    """What the stock trainer's methods get for the model. Label smoothing shifts the labels by the class's name."""

    def __init__(self, whole: nn.Module, forward: Any) -> None:
        super().__init__()
        self._name, self.forward = type(unwrap_peft_model(whole)).__name__, forward

    def _get_name(self) -> str:
        return self._name


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
