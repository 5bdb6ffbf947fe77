"""The initial values of an adapter that was built on the meta device. peft computes them, one layer at a time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stagewise.errors import ConfigError
from stagewise.huggingface.adapters import is_lora
from stagewise.huggingface.local_shards import LocalWeight
from stagewise.huggingface.meta_model import MetaModel
from stagewise.huggingface.new_tensors import seed_for
from stagewise.pipeline.structure import Copier, like
from stagewise.pipeline.wrappers import canonical_names

ReadBase = Callable[[str, LocalWeight], None]

_METHODS = (True, False, "gaussian", "orthogonal")
"""The values of ``init_lora_weights`` that need no data and leave the base weights alone."""

_LORA_TABLES = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_TOKEN_TABLES = ("trainable_tokens_delta", "trainable_tokens_original")


def require_initializable(config: Any) -> None:
    method = getattr(config, "init_lora_weights", True)
    if not is_lora(config) or method not in _METHODS:
        what = f"init_lora_weights={method!r}" if is_lora(config) else type(config).__name__
        raise ConfigError(
            f"An adapter with {what} cannot start from the meta device, as LoRA, DoRA and trainable tokens can. "
            "Call get_peft_model() on a model that has its weights, and split that."
        )


def unset_adapter_tensors(
    whole: MetaModel, parts: Sequence[nn.Module], weights: Mapping[str, LocalWeight], names: Collection[str]
) -> dict[str, LocalWeight]:
    """Those of the adapter's tensors on this rank in which ``materialize`` left NaN."""
    held = {name: weights[name] for name in names if name in weights}
    for part in parts if names else ():
        canonical = canonical_names(part)
        for name, buffer in part.named_buffers(remove_duplicate=False):
            if ".trainable_tokens_original." in name:  # It is in no state dict.
                held[canonical(name)] = LocalWeight(tuple(buffer.shape), buffer.dtype, [((0, 0), buffer)])
    unset = {}
    for name, weight in held.items():
        if any(local.isnan().any() for _, local in weight.shards):
            for config in whole.adapters.values():
                require_initializable(config)
            _place(name)
            unset[name] = weight
    return unset


def fill_adapter(whole: MetaModel, unset: Mapping[str, LocalWeight], read_base: ReadBase, seed: int) -> None:
    """Each value depends on the seed, the base weights and its name alone."""
    values: dict[str, torch.Tensor] = {}
    for name, weight in unset.items():
        if name not in values:
            values = _layer_values(whole, *_place(name), read_base, seed)
        weight.copy_from(values[name])


def _place(name: str) -> tuple[str, str]:
    """The layer that holds an adapter's tensor, and the adapter's name."""
    for table in (*_LORA_TABLES, *_TOKEN_TABLES):
        layer, found, rest = name.partition(f".{table}.")
        if found:
            return layer, rest.partition(".")[0]
    raise ConfigError(
        f"{name} was built on the meta device, and is no tensor of LoRA, DoRA or trainable tokens. Give it a value "
        "before load_pretrained(), or call get_peft_model() on a model that has its weights."
    )


def _layer_values(whole: MetaModel, path: str, adapter: str, read_base: ReadBase, seed: int) -> dict[str, torch.Tensor]:
    model, config = whole.with_adapters, whole.adapters[adapter]
    original = model.get_submodule(path)
    if hasattr(original, "token_indices"):
        return _token_values(whole, path, adapter, read_base, seed)

    layer: Any = Copier(lambda tensor: like(tensor, tensor.detach())).whole(original)
    is_linear = adapter in layer.lora_A
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed_for(path, seed))
        for table in _LORA_TABLES:
            for module in getattr(layer, table).to_empty(device="cpu").modules():
                getattr(module, "reset_parameters", lambda: None)()
        for table in (layer.lora_embedding_A, layer.lora_embedding_B) if not is_linear else ():
            table[adapter].normal_()
        if config.init_lora_weights == "orthogonal":
            _read_base_weight(layer, path, read_base)
            layer.orthogonal_init(adapter)
        else:
            layer.reset_lora_parameters(adapter, config.init_lora_weights)
        if is_linear and path.rpartition(".")[2] in (
            getattr(model.peft_config[adapter], "target_modules_to_tie", None) or ()
        ):
            _tie_to_embedding(layer, whole, adapter, read_base, seed)
        if config.use_dora:
            _read_base_weight(layer, path, read_base)
            layer.lora_variant[adapter].init(layer, adapter_name=adapter, config=config)
    return {f"{path}.{name}": value for name, value in layer.state_dict().items() if name.startswith(_LORA_TABLES)}


def _read_base_weight(layer: Any, path: str, read_base: ReadBase) -> None:
    base = layer.get_base_layer()
    value = torch.empty(base.weight.shape)
    read_base(f"{path}.base_layer.weight", LocalWeight(tuple(value.shape), value.dtype, [((0,) * value.ndim, value)]))
    base.weight = nn.Parameter(value, requires_grad=False)


def _tie_to_embedding(layer: Any, whole: MetaModel, adapter: str, read_base: ReadBase, seed: int) -> None:
    """Under ``ensure_weight_tying`` the head's two matrices are the embedding's, transposed and swapped."""
    path = _embedding_path(whole)
    values = _layer_values(whole, path, adapter, read_base, seed)
    layer.lora_A[adapter].weight.copy_(values[f"{path}.lora_embedding_B.{adapter}"].T)
    layer.lora_B[adapter].weight.copy_(values[f"{path}.lora_embedding_A.{adapter}"].T)


def _embedding_path(whole: MetaModel) -> str:
    embedding = whole.with_adapters.get_base_model().get_input_embeddings()
    return next(path for path, module in whole.with_adapters.named_modules() if module is embedding)


def _token_values(whole: MetaModel, path: str, adapter: str, read_base: ReadBase, seed: int) -> dict[str, torch.Tensor]:
    layer = whole.with_adapters.get_submodule(path)
    indices, (tokens, width) = layer.token_indices[adapter], layer.get_base_layer().weight.shape
    first, last = min(index % tokens for index in indices), max(index % tokens for index in indices)
    span = torch.empty(last + 1 - first, width, device="cpu")
    read_base(f"{path}.base_layer.weight", LocalWeight((tokens, width), span.dtype, [((first, 0), span)]))
    rows = start = span[[index % tokens - first for index in indices]]
    if not getattr(whole.adapters[adapter], "init_weights", True):
        start = torch.randn(rows.shape, generator=torch.Generator().manual_seed(seed_for(adapter, seed)), device="cpu")
    return {f"{path}.{table}.{adapter}": value for table, value in zip(_TOKEN_TABLES, (start, rows), strict=True)}
