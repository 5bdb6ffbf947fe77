"""What a job starts from when its own folder has no checkpoint, and whether loaded weights belong to the job."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from stagewise import ConfigError, LoadReport, load
from stagewise.checkpoint import Collectives
from stagewise.huggingface import CONFIG_FILE, model_folder, model_folder_on_all_ranks
from stagewise.names import printable
from torchtitan.stagewise.convert.assets import tokenizer_details
from torchtitan.stagewise.convert.from_hf import load_hf_weights
from torchtitan.stagewise.data import tokenizer_difference
from torchtitan.stagewise.models.from_hf_config import is_convertible, model_from_hf
from torchtitan.stagewise.models.registry import PRETRAINED, TRANSFORMERS, model_record
from torchtitan.stagewise.models.transformers_model import TransformersArgs
from torchtitan.stagewise.state.job_state import TrainerState

logger = logging.getLogger("stagewise")

_ALL_BUT_WEIGHTS = ("optimizer", "extra", "per_rank")
_NOT_COMPARED = frozenset(
    {
        *("hidden_dim", "multiple_of", "ffn_dim_multiplier", "n_kv_heads"),  # Several spellings give one shape.
        *("max_seq_len", "depth_init", "eos_id", "use_grouped_mm", "attn_type"),  # The function stays the same.
        *("transformers_version", "dtype", "_name_or_path", "use_cache", "architectures", "moe_impl"),
        *("enable_weight_tying", "tie_word_embeddings", "max_position_embeddings", "vocab_size"),  # The load checks.
        *("attn_mask_type", "initializer_range", "load_balance_coeff", "output_router_logits"),  # How it is trained.
    }
)
_TRAINING_ONLY = re.compile(r"dropout|pdrop|layerdrop|jitter|_loss_coef|_token_id$|^_debug")


class InitialLoad:
    """Every rank makes the same calls."""

    def __init__(self, trainer: TrainerState, ranks: Collectives) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._settings = trainer.job_config.checkpoint

    def load_weights(self) -> bool:
        """Load the weights that the config names, and nothing else. False if it names none."""
        settings, model = self._settings, self._trainer.job_config.model
        if settings.initial_load_in_hf:
            self._load_from_hf(settings.initial_load_path or model.hf_assets_path)
        elif settings.initial_load_path:
            report = self.load_checkpoint(_ALL_BUT_WEIGHTS)
            logger.info("Loaded weights only from %s.", report.path)
            self.require_match(report.path, report.details)
        else:
            return self.load_pretrained_flavor()
        return True

    def load_pretrained_flavor(self) -> bool:
        """A model that was built from a ``config.json`` gets the weights beside it. False for any other."""
        model = self._trainer.job_config.model
        is_own_flavor = PRETRAINED in self._trainer.model_spec.model_args  # A custom spec may use that name too.
        if model.flavor != PRETRAINED or is_own_flavor or model.random_weights:
            return False
        self._load_from_hf(model.hf_assets_path)
        return True

    def load_checkpoint(self, unread: Collection[str]) -> LoadReport:
        """Load ``initial_load_path``, a checkpoint of DCP."""
        trainer = self._trainer
        return load(
            self._settings.initial_load_path or "",
            model=trainer.model_parts,
            optimizer=trainer.optimizers,
            layout=trainer.layout,
            exclude=unread,
            require_optimizer=False,
            process_group=self._ranks.group,
        )

    def require_match(self, source: str, origin: Mapping[str, Any]) -> None:
        """``origin`` is what the checkpoint at ``source`` records of its model and its tokenizer."""
        trainer = self._trainer
        self._refuse("model", source, lambda: model_difference(origin, trainer.details))
        self._refuse("tokenizer", source, lambda: token_difference(origin, trainer.details, trainer.tokenizer))

    def _load_from_hf(self, source: str) -> None:
        trainer = self._trainer
        model_folder_on_all_ranks(source, self._ranks)
        if isinstance(trainer.model_args, TransformersArgs):
            from stagewise import load_pretrained  # It imports transformers, which would delay every other job.

            load_pretrained(source, model=trainer.model_parts, layout=trainer.layout, process_group=self._ranks.group)
        else:
            model = trainer.model_parts, trainer.layout, trainer.model_spec, trainer.model_args
            with self._ranks.all_or_none("loading the pretrained weights"):
                load_hf_weights(*model, source, self._settings.initial_load_in_hf_quantized)
        logger.info("Loaded weights only from %s.", source)
        self._refuse("model", source, lambda: self._difference_from_hf_config(source))
        if source != trainer.job_config.model.hf_assets_path or not trainer.details["tokenizer"]:
            job = trainer.details, trainer.tokenizer
            self._refuse("tokenizer", source, lambda: token_difference(tokenizer_details(source), *job))

    def _difference_from_hf_config(self, source: str) -> str | None:
        trainer, folder = self._trainer, model_folder(source, weights=False)
        is_transformers = isinstance(trainer.model_args, TransformersArgs)
        if folder.size(CONFIG_FILE) is None or not (is_transformers or is_convertible(trainer.model_args)):
            logger.info("No %s says how this model was trained, so model.flavor alone decides.", CONFIG_FILE)
            return None
        try:
            name, args = (
                (TRANSFORMERS, TransformersArgs.from_folder(str(folder))) if is_transformers else model_from_hf(source)
            )
        except ConfigError as error:  # Such as a config that asks for what torchtitan's model does not compute.
            return str(error).removesuffix(".")
        return model_difference({"model": model_record(name, PRETRAINED, args)}, trainer.details)

    def _refuse(self, kind: str, source: str, find_difference: Callable[[], str | None]) -> None:
        if kind in self._settings.allow_mismatch:
            return
        if difference := self._ranks.on_coordinator(f"comparing the {kind}", find_difference):
            raise mismatch_error(kind, source, difference)


def mismatch_error(kind: str, source: str, difference: str) -> ConfigError:
    """``kind`` is a choice of ``checkpoint.allow_mismatch``."""
    keys = "model.hf_assets_path" if kind == "tokenizer" else "model.flavor and model.hf_assets_path"
    return ConfigError(
        printable(
            f"the job's {kind} is not the one that the weights in {source} were trained with: {difference}. "
            f"Check {keys}. If the change is meant, add --checkpoint.allow_mismatch {kind}."
        )
    )


def model_difference(origin: Mapping[str, Any], job: Mapping[str, Any]) -> str | None:
    """Compare two checkpoints' ``details``. What one of them does not record counts as equal."""
    then, now = (_settings(details.get("model", {}).get("args", {})) for details in (origin, job))
    changes = [f"{key} was {then[key]} and is {now[key]}" for key in then if now.get(key, then[key]) != then[key]]
    return "; ".join(changes) or None


def token_difference(origin: Mapping[str, Any], job: Mapping[str, Any], tokenizer: object) -> str | None:
    """As ``model_difference``, for the job's ``tokenizer``."""
    if record := origin.get("tokenizer_ids"):
        return tokenizer_difference(record, tokenizer)
    fingerprint = origin.get("tokenizer_fingerprint")
    if len({fingerprint, job.get("tokenizer_fingerprint")} - {None}) < 2:
        return None
    # Earlier releases recorded only the files, which may still be there.
    file = (origin.get("tokenizer") or ["an unrecorded file"])[0]
    found = tokenizer_details(file) if os.path.isfile(file) else {}
    if found.get("tokenizer_fingerprint") != fingerprint:
        return f"it differs from {file} as that was at the save"
    return tokenizer_difference(found["tokenizer_ids"], tokenizer)


def _settings(args: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in args.items():
        if isinstance(value, Mapping):
            found |= _settings(value)
        elif key not in _NOT_COMPARED and not _TRAINING_ONLY.search(str(key)):
            found[key] = list(value) if isinstance(value, tuple) else value  # As JSON has it.
    return found
