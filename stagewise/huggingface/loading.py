"""``load_pretrained``: each rank fills its own shards from a model's safetensors files."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.save.transformers_record import transformers_model
from stagewise.checkpoint.state.items import Models, as_parts, layout_of
from stagewise.checkpoint.state.provenance import note_source
from stagewise.checkpoint.storage import PathLike
from stagewise.huggingface.adapter_values import fill_adapter, unset_adapter_tensors
from stagewise.huggingface.adapters import base_name
from stagewise.huggingface.assets import adopt_assets
from stagewise.huggingface.hub import model_folder_on_all_ranks, source_name
from stagewise.huggingface.local_shards import local_weights
from stagewise.huggingface.meta_model import MetaModel
from stagewise.huggingface.new_tensors import NewTensors
from stagewise.huggingface.weight_reader import WeightReader
from stagewise.names import summarize_names
from stagewise.pipeline.emptied_buffers import restore_computed_buffers
from stagewise.pipeline.layout import Layout

logger = logging.getLogger("stagewise")


@dataclass(frozen=True)
class PretrainedReport:
    """What ``load_pretrained`` did. Every rank gets the same names."""

    path: str
    """The folder that was read: for a name on the Hub, its copy in the cache."""
    seconds: float
    missing: tuple[str, ...] = ()
    """Under ``strict=False``, the model's tensors that the source lacks. They are as they were."""
    unexpected: tuple[str, ...] = ()
    """The source's tensors that the model has no place for, less those that transformers ignores."""
    initialized: tuple[str, ...] = ()
    """The tensors of a new head of a model from ``build_on_meta``, which were given initial values."""


@torch.no_grad()
def load_pretrained(
    source: PathLike,
    *,
    model: Models,
    layout: Layout | None = None,
    strict: bool = True,
    tokenizer: Any = None,
    process_group: dist.ProcessGroup | None = None,
) -> PretrainedReport:
    """Fill this rank's parts of a transformers model with pretrained weights, in place. Every rank must call it.

    A rank reads only the bytes of its own shards, and casts them to each tensor's dtype. Names and shapes are checked
    on every rank before any tensor changes. The source's tokenizer and generation config are kept in memory, for
    checkpoints and ``save_pretrained``.

    A peft model gets its base weights, and an adapter that was built on the meta device gets its initial values. So do
    a new head and the rows of added tokens, in a model from ``build_on_meta``. These follow the coordinator's
    ``torch.manual_seed``, and do not depend on the layout. If the source is an adapter, only that is filled.

    Args:
        source: A name on the Hugging Face Hub, which each node downloads once, or a folder or URL.
        model: This rank's materialized parts, wrapped or sharded in any way; a ``Pipeline``; or an unsplit model.
        layout: The layout that the parts were split by. Without it, the model's config says what it is.
        strict: If false, tensors that the source lacks, such as a new head, are left for the caller to initialize.
        tokenizer: A tokenizer or processor, or its location, for checkpoints and exports in place of the source's.
        process_group: The ranks that take part. By default all; any other must be a gloo group.

    Raises:
        IncompleteCheckpointError: The source lacks a tensor, has another shape for one, or has none of the model's.
    """
    started, collectives = time.monotonic(), Collectives(process_group)
    with collectives.all_or_none("looking at the model"):
        parts, layout = as_parts(model), layout_of(model, layout)
        whole, weights = MetaModel.of_parts(parts), local_weights(parts)
    folder = model_folder_on_all_ranks(source, collectives)
    location = source_name(source, folder)
    # Replicas must begin alike, however their ranks were seeded.
    seed = collectives.broadcast(torch.initial_seed())

    with collectives.all_or_none("matching the pretrained weights"):
        reader = WeightReader(folder, whole, layout, weights, NewTensors.of(transformers_model(parts[0])[0]), seed)
        reader.check(strict)
        unset = unset_adapter_tensors(whole, parts, weights, reader.adapter_names)
        if not reader.is_adapter:
            absent = [base_name(whole, name) or name for name in (*reader.missing, *reader.new)]
            adopt_assets(parts, folder, location, tokenizer, collectives.is_coordinator, absent)

    with collectives.all_or_none("reading the pretrained weights"):
        reader.read()
        fill_adapter(whole, unset, reader.read_base, seed)
        restore_computed_buffers(parts)
        note_source(parts, str(folder), None)

    initialized = tuple(dict.fromkeys(reader.new.values()))
    if collectives.is_coordinator:
        if initialized:
            names = summarize_names(initialized)
            logger.warning("%s has no %s: initialized with the seed %d, and yet to be trained.", location, names, seed)
        if reader.match.unused:
            logger.warning("%s has %s, which the model has not.", location, summarize_names(reader.match.unused))
    seconds = time.monotonic() - started
    return PretrainedReport(str(folder), seconds, tuple(reader.missing), tuple(reader.match.unused), initialized)
