"""What a trainer may be given. Whatever would lose its meaning in a pipeline is refused, with the remedy."""

import os
from collections.abc import Collection
from typing import Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler
from transformers import TrainingArguments
from transformers.trainer_utils import HubStrategy

from stagewise import ConfigError

_REPLICAS = "Ranks beyond pp_degree are replicas already, under FSDP2."
_UNSUPPORTED = {
    "deepspeed": _REPLICAS,
    "fsdp": _REPLICAS,
    "parallelism_config": _REPLICAS,
    "fp16": "Use bf16, which needs no loss scaling.",
    "fp16_full_eval": "Use bf16.",
    "bf16_full_eval": "Use bf16.",
    "auto_find_batch_size": "Lower per_device_train_batch_size, and raise gradient_accumulation_steps.",
    "torch_compile": "To compile the layers, use stagewise.Pipeline with parallelize=.",
    "use_liger_kernel": "It patches a whole model.",
    "activation_offloading": "Use activation_checkpointing.",
    "eval_use_gather_object": "Have the model and preprocess_logits_for_metrics return tensors.",
    "save_on_each_node": "Give an output_dir that all nodes share.",
}
_LAUNCH_OPTIONS = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_FSDP": "FSDP"}
_WHOLE_MODEL_OPTIMIZERS = ("lomo", "adalomo", "galore", "apollo")
_SHARDABLE_OPTIMIZERS = ("adamw_torch", "sgd", "adagrad", "rmsprop")

_LOSS_REMEDY = "Pass the loss as compute_loss_func, compute it in the model's forward, or use stagewise.Pipeline."
_NEVER_CALLED = ("compute_loss", "training_step")
_REPLACED = (
    *("prediction_step", "get_batch_samples", "get_total_train_batch_size", "save_model", "_save", "_save_checkpoint"),
    *("_prepare_for_training", "_load_from_checkpoint", "_load_best_model", "_clip_grad_norm", "_get_grad_norm"),
)


def check_class(trainer: type, mixin: type, understood: Collection[type]) -> None:
    """Refuse the methods of a subclass that the mixin would pass over. ``understood`` are the stock trainers."""
    classes = trainer.__mro__
    known = {base for each in understood for base in each.__mro__}
    for each in classes:
        if each in known or each.__module__.startswith("stagewise."):
            continue
        if each.__module__.startswith("trl."):
            raise ConfigError(
                f"{each.__name__} computes its loss in a way that {mixin.__name__} would bypass. Of TRL's trainers, "
                "only stagewise.integrations.trl.PipelineSFTTrainer and its subclasses train in a pipeline. For "
                "another objective, use stagewise.Pipeline with loss=."
            )
        for name in vars(each):
            if name in _NEVER_CALLED:
                raise ConfigError(f"{each.__name__} overrides {name}, which a pipeline would bypass. {_LOSS_REMEDY}")
            if name in _REPLACED and classes.index(each) > classes.index(mixin):
                raise ConfigError(
                    f"{each.__name__} overrides {name}, which {mixin.__name__} replaces. Derive {each.__name__} from "
                    "the pipeline's trainer instead, and have that method call super()."
                )


def check_arguments(args: TrainingArguments) -> None:
    for name, remedy in _UNSUPPORTED.items():
        if getattr(args, name, None):
            raise ConfigError(f"{name} does not work in a pipeline, so leave it out. {remedy}")
    for variable, name in _LAUNCH_OPTIONS.items():
        if os.environ.get(variable, "").lower() == "true":
            raise ConfigError(f"{name} does not work in a pipeline, so take it out of accelerate's config. {_REPLICAS}")
    if args.mixed_precision not in ("no", "bf16"):
        raise ConfigError(f"Mixed precision in {args.mixed_precision} does not work in a pipeline. Use bf16.")
    if args.optim.startswith(_WHOLE_MODEL_OPTIMIZERS):
        raise ConfigError(f"optim={args.optim.value!r} needs the whole model in one process. Use 'adamw_torch'.")
    if args.push_to_hub and args.hub_strategy != HubStrategy.END:
        raise ConfigError("A pipeline's checkpoints are not pushed to the Hub. Set hub_strategy='end'.")
    if args.n_gpu > 1:
        raise ConfigError(
            f"One process sees {args.n_gpu} GPUs. Start one for each, with torchrun or accelerate launch."
        )


def check_degree(pp_degree: int | None, args: TrainingArguments) -> None:
    """Before the data is prepared, which may take long."""
    if pp_degree is None:
        return
    if type(pp_degree) is not int or pp_degree < 1 or args.world_size % pp_degree:
        raise ConfigError(
            f"pp_degree is {pp_degree!r}, and must divide the job's number of ranks, {args.world_size}. Start one "
            "process for each stage of each replica, with torchrun --nproc-per-node or accelerate launch."
        )
    if pp_degree < args.world_size and not args.optim.startswith(_SHARDABLE_OPTIMIZERS):
        raise ConfigError(
            f"optim={args.optim.value!r} cannot step weights that are sharded over replicas. Use 'adamw_torch' or "
            "'adamw_torch_8bit', or make pp_degree the number of ranks."
        )


def check_model(model: Any) -> None:
    if model is None:
        raise ConfigError("A pipeline is split once, so model_init does not work. Pass the model, or its name.")
    if getattr(model, "is_quantized", False):
        raise ConfigError("A quantized model cannot be split. Pass the name of its unquantized release.")
    if getattr(model, "hf_device_map", None):
        raise ConfigError("The model was placed by device_map. Load it without, or pass its name.")


def check_loader(loader: Any, replicas: int) -> None:
    """Only the first stage's batches are trained on, so a loader that is sharded by rank would lose the others."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas != replicas:
        raise ConfigError(
            f"The sampler shards the data {sampler.num_replicas} ways, and the job has {replicas} replicas. Give it "
            "num_replicas=trainer.pipeline.dp_degree and rank=trainer.pipeline.dp_rank."
        )


def join_ranks(args: TrainingArguments) -> None:
    """Without an accelerator, accelerate takes each of torchrun's processes for a job of its own, unless told."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if args.world_size != ranks and args.device.type == "cpu":
        args.use_cpu = True
        del args._setup_devices  # A cached property, which joins the process group.
        _ = args._setup_devices
    if args.world_size != ranks:
        raise ConfigError(
            f"The job has {ranks} ranks, and accelerate sees {args.world_size}. Start it with torchrun or "
            "accelerate launch."
        )
