"""What a model has and its source lacks by design: a new head, and the rows of added tokens."""

import copy
import math
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from torch import nn

from stagewise.checkpoint.format.index import Shape
from stagewise.errors import ConfigError
from stagewise.huggingface.meta_model import MetaModel
from stagewise.huggingface.safetensors_files import SafetensorsFolder
from stagewise.names import summarize_names

_ATTRIBUTE = "_stagewise_new_tensors"
_POOLER = re.compile(r"(^|.*\.)pooler(?=\.)")
_SLAB_ELEMENTS = 1 << 21
_COVARIANCE_SCALE = 1e-9  # As in resize_token_embeddings.


@dataclass(frozen=True)
class NewTensors:
    """What ``build_on_meta`` tells ``load_pretrained``. It is an attribute of the model, so the parts have it too."""

    heads: frozenset[str]
    """Tensors to initialize if the source has none of their name."""
    replace_heads: bool
    """Whether they are initialized also if the source has them in another shape."""
    added_tokens: int

    def attach_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    @classmethod
    def of(cls, model: nn.Module) -> Self | None:
        return vars(model).get(_ATTRIBUTE)

    def resized_dim(self, stored: Shape, shape: Shape) -> int | None:
        """The dimension that counts the tokens, if the two shapes differ in that alone."""
        if len(stored) != len(shape):
            return None
        growth = [ours - theirs for ours, theirs in zip(shape, stored, strict=True)]
        return growth.index(self.added_tokens) if list(filter(None, growth)) == [self.added_tokens] else None


def new_head_tensors(model: Any, config: Any, source_config: Any = None) -> list[str]:
    """The tensors outside the backbone that the source's own class has not. Any other that is missing was lost.

    With ``source_config``, the config before any value was changed, those that have another shape there count too.
    """
    source_class = getattr(transformers, (config.architectures or [""])[0], None)
    state = model.state_dict(keep_vars=True)
    backbones = [name for name, child in model.named_children() if isinstance(child, transformers.PreTrainedModel)]
    in_backbone = {id(tensor) for name, tensor in state.items() if not backbones or name.split(".")[0] in backbones}
    outside = [name for name, tensor in state.items() if id(tensor) not in in_backbone or _POOLER.match(name)]
    if not outside or (source_class is type(model) and source_config is None):
        return []
    if source_class is None or not isinstance(config, source_class.config_class):
        language_head = model.get_output_embeddings()
        taken_as_there = {id(parameter) for parameter in language_head.parameters()} if language_head else set()
        return [name for name in outside if id(state[name]) not in taken_as_there]
    source = MetaModel(source_class, source_config or config)
    theirs = {name.removeprefix(f"{source.base.base_model_prefix}."): shape for name, shape in source.shapes.items()}
    new = []
    for name in outside:
        shape = theirs.get(name.removeprefix(f"{model.base_model_prefix}."))
        is_replaced = source_config is not None and shape != state[name].shape and model.get_output_embeddings() is None
        if shape is None or is_replaced:
            new.append(name)
    return new


def head_of(name: str) -> str:
    """The outermost module that holds a new tensor and nothing of the backbone; or the tensor, if there is none."""
    pooler = _POOLER.match(name)
    return pooler[0] if pooler else name.split(".")[0]


def initial_values(whole: MetaModel, names: Collection[str], seed: int) -> dict[str, torch.Tensor]:
    """What ``from_pretrained`` gives the tensors that its files lack, after ``torch.manual_seed(seed)``."""
    model = copy.deepcopy(whole.base)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor._is_hf_initialized = True
    state = model.state_dict(keep_vars=True)
    for name in names:
        path, _, leaf = name.rpartition(".")
        empty = torch.full_like(state[name], math.nan if state[name].is_floating_point() else 0, device="cpu")
        setattr(model.get_submodule(path), leaf, nn.Parameter(empty) if state[name].requires_grad else empty)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model.initialize_weights()
    state = model.state_dict()
    if unset := [name for name in names if state[name].is_meta or state[name].isnan().any()]:
        raise ConfigError(
            f"The source lacks {summarize_names(unset)}, and {type(model).__name__} has no code that initializes them. "
            "Build the model yourself, call load_pretrained(strict=False), and fill them."
        )
    return {name: state[name] for name in names}


def added_rows(files: SafetensorsFolder, key: str, count: int, seed: int) -> torch.Tensor:
    """Rows for new tokens, drawn from a narrow normal distribution with the mean and covariance of the stored ones.

    A sum of the centered rows with standard normal weights has their covariance, so one slab is read at a time.
    It is taken in float64, so that ranks with other numbers of threads round to the same values.
    """
    rows, *row_shape = files.tensors[key].shape
    generator = torch.Generator().manual_seed(seed_for(key, seed))
    total = torch.zeros(math.prod(row_shape), dtype=torch.float64, device="cpu")
    weighted, weights = total.new_zeros(count, len(total)), total.new_zeros(count, 1)
    step = max(1, _SLAB_ELEMENTS // max(len(total), count))
    for start in range(0, rows, step):
        slab = total.new_empty(min(step, rows - start), *row_shape)
        files.read_into(key, (start, *(0 for _ in row_shape)), slab)
        slab = slab.reshape(len(slab), -1)
        draws = torch.randn(count, len(slab), generator=generator, device="cpu").double()
        total += slab.sum(0)
        weighted += draws @ slab
        weights += draws.sum(1, keepdim=True)
    mean = total / rows
    return (mean + math.sqrt(_COVARIANCE_SCALE / rows) * (weighted - weights * mean)).reshape(count, *row_shape)


def seed_for(name: str, seed: int) -> int:
    """A seed that does not depend on which other tensors a rank holds."""
    return (seed + zlib.crc32(name.encode())) % 2**63
