"""``build_on_meta``: the whole model with no memory, as ``from_pretrained`` and ``get_peft_model`` would make it."""

import copy
import tempfile
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn

from stagewise._torch import tree_map_only
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.storage import LocalStore, PathLike, Store
from stagewise.errors import ConfigError
from stagewise.huggingface.adapter_values import require_initializable
from stagewise.huggingface.assets import adopt_assets
from stagewise.huggingface.hub import model_folder_on_all_ranks, source_name
from stagewise.huggingface.meta_model import keeps_float32
from stagewise.huggingface.model_config import CONFIG_FILE, read_model_config
from stagewise.huggingface.new_tensors import NewTensors, head_of, new_head_tensors
from stagewise.names import printable, suggest, summarize_names


def build_on_meta(
    source: PathLike,
    *,
    model_class: Any = None,
    peft_config: Any = None,
    vocab_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    tokenizer: Any = None,
    process_group: dist.ProcessGroup | None = None,
    **config_values: Any,
) -> nn.Module:
    """Build a pretrained model on the meta device, from its config alone. Every rank must call it.

    Split it, shard it and ``materialize`` it. ``load_pretrained(source, ...)`` then fills every tensor, also those
    that the source lacks by design: a new head, the rows of added tokens and the adapter.

    Args:
        source: A name on the Hugging Face Hub, a folder or a URL.
        model_class: An auto class or a model class of transformers. By default ``AutoModelForCausalLM``.
        peft_config: The adapter to add, which is float32. A new head is trained and exported with it.
        vocab_size: The number of tokens, as for ``resize_token_embeddings``.
        dtype: Of the weights that ``from_pretrained`` would give this dtype.
        tokenizer: A tokenizer or processor, or its location, for checkpoints and exports in place of the source's.
        process_group: The ranks that take part. By default all; any other must be a gloo group.
        config_values: As in ``from_pretrained``: values of the config, such as ``num_labels`` or
            ``attn_implementation``; ``trust_remote_code``; and ``ignore_mismatched_sizes``, to replace a head.
    """
    collectives = Collectives(process_group)
    folder = model_folder_on_all_ranks(source, collectives, weights=False)
    with collectives.all_or_none("building the model"):
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ConfigError(f"dtype must be a floating-point dtype such as torch.bfloat16, not {dtype!r}.")
        name = source_name(source, folder)
        replace_heads = bool(config_values.pop("ignore_mismatched_sizes", False))
        trusted = bool(config_values.pop("trust_remote_code", False))
        config = _config(folder, name, config_values, trusted)
        added_tokens = 0 if vocab_size is None else _resize(config, vocab_size)
        model = _model(model_class or transformers.AutoModelForCausalLM, config, dtype, trusted)
        heads = new_head_tensors(model, config, _config(folder, name, {}, trusted) if replace_heads else None)
        NewTensors(frozenset(heads), replace_heads, added_tokens).attach_to(model)
        adopt_assets([model], folder, name, tokenizer, collectives.is_coordinator)
        return model if peft_config is None else _with_adapter(model, peft_config, heads, dtype)


def _config(folder: Store, name: str, values: Mapping[str, Any], trusted: bool) -> Any:
    if "quantization_config" in read_model_config(folder).values:
        raise ConfigError(f"{name} is quantized, and cannot be trained as it is. Use the model's unquantized release.")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, CONFIG_FILE).write_bytes(folder.read(CONFIG_FILE) or b"")
        where = name if trusted and isinstance(folder, LocalStore) else scratch  # A model's code lies beside it.
        try:
            config, unused = transformers.AutoConfig.from_pretrained(
                where, return_unused_kwargs=True, trust_remote_code=trusted, **values
            )
        except Exception as error:  # Validation raises errors of several libraries.
            reason = printable(" ".join(str(error).replace(scratch, name).split()))[:400]
            raise ConfigError(f"transformers cannot read the config of {name}: {reason}") from error
    # from_pretrained also swallows its own options, such as revision, which would have no effect here.
    applied = {"attn_implementation", "experts_implementation"}
    if unknown := [key for key in values if key in unused or not (key in applied or hasattr(config, key))]:
        raise ConfigError(
            f"{summarize_names(unknown)} is neither an option nor a value of {type(config).__name__}."
            f"{suggest(unknown[0], [*config.to_dict(), 'num_labels', *applied])}"
        )
    config.name_or_path = name
    return config


def _resize(config: Any, vocab_size: int) -> int:
    """Return the number of tokens that are added, which is negative if some are cut off."""
    text_config = config.get_text_config()
    before = getattr(text_config, "vocab_size", None)
    if type(vocab_size) is not int or vocab_size < 1:
        raise ConfigError(f"vocab_size must be a positive whole number, such as len(tokenizer), not {vocab_size!r}.")
    if before is None:
        raise ConfigError(f"{type(config).__name__} has no vocabulary. Leave vocab_size out.")
    if isinstance(padding := getattr(text_config, "pad_token_id", None), int) and vocab_size <= padding < before:
        raise ConfigError(f"vocab_size={vocab_size} would cut off the padding token, {padding}. Give a larger one.")
    text_config.vocab_size = vocab_size
    return vocab_size - before


def _model(model_class: Any, config: Any, dtype: torch.dtype, trusted: bool) -> Any:
    if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
        config_class: Any = model_class.config_class or object
        fitting = [each for each in (config, config.get_text_config()) if isinstance(each, config_class)]
        if not fitting:
            raise ConfigError(
                f"{config.name_or_path} is a model of type {config.model_type}, which {model_class.__name__} is not. "
                "Pass an auto class as model_class."
            )
        build = partial(model_class._from_config, fitting[0])
    elif hasattr(model_class, "from_config"):
        build = partial(model_class.from_config, config, trust_remote_code=trusted)
    else:
        raise ConfigError(f"model_class must be an auto class or a model class of transformers, not {model_class!r}.")
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model = build(dtype=dtype)
    except ValueError as error:
        reason = printable(str(error).strip().partition("\n")[0])[:400]
        raise ConfigError(
            f"{model_class.__name__} cannot build {config.name_or_path}: {reason} Check the config values, and pass "
            "the model_class of your task, such as AutoModelForSeq2SeqLM or AutoModelForSequenceClassification."
        ) from error
    model.config.name_or_path = model.name_or_path = config.name_or_path
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and keeps_float32(model, name, dtype):
            tensor.data = tensor.data.float()
    return model


def _with_adapter(model: Any, peft_config: Any, new_tensors: Collection[str], dtype: torch.dtype) -> nn.Module:
    import peft

    if not isinstance(peft_config, peft.PeftConfig):
        raise ConfigError(f"peft_config must be a config of peft, such as LoraConfig(), not {peft_config!r}.")
    require_initializable(peft_config)
    config: Any = copy.deepcopy(peft_config)  # peft changes it.
    config.base_model_name_or_path = None
    # A new head that stayed frozen would stay random, and its values would be in no file.
    heads = dict.fromkeys(head_of(name) for name in new_tensors)
    modules = dict(model.named_modules())
    if new_modules := [head for head in heads if head in modules and head not in (config.modules_to_save or ())]:
        config.modules_to_save = [*(config.modules_to_save or ()), *new_modules]
    new_parameters = [parameter for name, parameter in model.named_parameters() if name in heads]
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            adapted = peft.get_peft_model(model, config)
    except (ValueError, IndexError) as error:
        raise ConfigError(f"peft cannot add this adapter to {type(model).__name__}: {printable(str(error))}") from error
    for parameter in new_parameters:
        parameter.requires_grad_(True)
    if dtype.itemsize < 4:
        for module in adapted.modules():
            if isinstance(module, peft.utils.ModulesToSaveWrapper):
                _train_in_float32(module.modules_to_save["default"], dtype)
    return adapted


def _train_in_float32(module: nn.Module, dtype: torch.dtype) -> None:
    """peft leaves these copies in the base's dtype, where a small update is rounded away."""
    if any(parameter.is_floating_point() for parameter in module.parameters()):
        module.float()
        module.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
        module.register_forward_hook(partial(_cast_output, dtype))


def _cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast((args, kwargs), next(module.parameters()).dtype)  # Under FSDP that is the dtype of the computation.


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return _cast(output, dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, values)
