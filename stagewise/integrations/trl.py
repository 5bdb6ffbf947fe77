"""TRL's ``SFTTrainer``, with the model split into a pipeline."""

import copy
import functools
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers.trainer_utils import unwrap_peft_model
from trl import SFTConfig, SFTTrainer

from stagewise import ConfigError
from stagewise.integrations.transformers.models import model_on_meta
from stagewise.integrations.transformers.trainer import Batch, PipelineMixin


class PipelineSFTTrainer(PipelineMixin, SFTTrainer):
    """``trl.SFTTrainer`` in a pipeline. It takes the same arguments, and ``pp_degree``: see ``PipelineMixin``."""

    _understood = (SFTTrainer,)
    _resumed_attributes = ("_total_train_tokens",)

    def __init__(self, model: Any, args: Any = None, *more: Any, pp_degree: int | None = None, **keywords: Any) -> None:
        is_named = not isinstance(model, nn.Module)
        if args is None:
            args = SFTConfig(f"{Path(model if is_named else model.config.name_or_path).name}-SFT")
        if keywords.get("quantization_config") is not None:
            raise ConfigError("A quantized model cannot be split. Leave quantization_config out, and raise pp_degree.")
        self._model_options = getattr(args, "model_init_kwargs", None)
        if is_named and self._model_options is not None:  # TRL gets a model, and would warn that it ignores them.
            args = copy.copy(args)
            args.model_init_kwargs = None
        super().__init__(model, args, *more, pp_degree=pp_degree, **keywords)

    def _model_on_meta(self, source: Any, args: Any) -> nn.Module:
        trust = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
        return model_on_meta(source, **(trust | (self._model_options or {})))

    def _prepare_whole_model(self) -> None:
        """TRL's forward falls back on a method that is bound to the whole model, where a stage needs its own."""
        super()._prepare_whole_model()
        model = unwrap_peft_model(self.model)
        fused, plain = model.forward.__func__, type(model).forward

        @functools.wraps(plain)
        def forward(part: nn.Module, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
            return fused(part, *args, fused_lm_head=True, **kwargs) if fused_lm_head else plain(part, *args, **kwargs)

        model.forward = MethodType(forward, model)

    @property
    def _needs_logits(self) -> bool:
        return self.compute_loss_func is not None or (self.label_smoother is not None and self.args.loss_type == "nll")

    def _model_inputs(self, batch: Batch) -> Batch:
        inputs = {**batch, "use_cache": False}
        if self.aux_loss_enabled:
            inputs["output_router_logits"] = True
        if self._needs_logits:
            del inputs["labels"]
            return inputs
        return {**inputs, "fused_lm_head": True}

    def _loss_and_figures(self, output: Any, batch: Batch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The loss of ``SFTTrainer.compute_loss``, which cannot run on one stage as it gathers its metrics."""
        labels, items = batch["labels"], self._items
        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(output, labels, num_items_in_batch=items)
        elif self._needs_logits:
            loss = self.label_smoother(output, labels, shift_labels=True, num_items_in_batch=items)
        else:
            weights = output.log_probs.exp().detach() if self.args.loss_type == "dft" else 1.0
            scored = output.label_mask.sum() if items is None else items
            loss = -(weights * output.log_probs).sum() / scored.clamp(min=1)
        if self.args.average_tokens_across_devices and items is not None:
            loss = loss * self._replica.count
        balancing = output.aux_loss if self.aux_loss_enabled else torch.zeros_like(loss)
        if not self._needs_logits:
            loss = loss + self.router_aux_loss_coef * balancing / (1 if items is None else len(self._batches))
        if self._needs_logits:
            sums = _token_sums(output.logits, labels)
        else:
            sums = [output.label_mask.sum(), output.entropy.sum(), output.is_top1.sum()]
        tokens = batch["attention_mask"] if "attention_mask" in batch else torch.ones_like(batch["position_ids"])
        return loss, [*sums, tokens.sum(), balancing]

    def _note_figures(self, figures: list[list[float]]) -> None:
        metrics = self._metrics["train"]
        by_replica = self.accelerator.gather_for_metrics(torch.tensor([figures], dtype=torch.float64))
        for _, scored, entropy, correct, tokens, balancing in by_replica.sum(0).tolist():
            metrics["entropy"].append(entropy / scored if scored else 0.0)
            metrics["mean_token_accuracy"].append(correct / scored if scored else 0.0)
            self._total_train_tokens += int(tokens)
            if self.aux_loss_enabled:
                metrics["aux_loss"].append(balancing / len(by_replica))
        metrics["num_tokens"] = [self._total_train_tokens]

    def _can_leave_logits(self, inputs: Batch) -> bool:
        """TRL's own evaluation runs on every stage. Its fused head returns a few numbers a token, and no logits."""
        return False

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.create_model_card(model_name=Path(self.args.hub_model_id or self.args.output_dir).name)
        super()._save_checkpoint(model, trial)


@torch.no_grad()
def _token_sums(logits: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
    """The number of scored tokens, their entropy, and how many were predicted."""
    is_scored = labels[:, 1:] != -100
    logits, labels = logits[:, :-1][is_scored].float(), labels[:, 1:][is_scored]
    return [is_scored.sum(), torch.special.entr(logits.softmax(-1)).sum(), (logits.argmax(-1) == labels).sum()]
