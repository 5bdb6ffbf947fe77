"""``save_pretrained``: the ranks write a model's folder together, each the tensors of its own stage."""

import contextlib
import dataclasses
import logging
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.data_file import block_checksums
from stagewise.checkpoint.save.transformers_record import (
    Assets,
    assets_of,
    is_merged,
    trainable_names,
    transformers_model,
)
from stagewise.checkpoint.state.items import Models, as_parts, layout_of
from stagewise.checkpoint.storage import PathLike, open_store
from stagewise.errors import ConfigError, IncompleteCheckpointError, KeyCollisionError
from stagewise.huggingface.export_plan import ExportPlan, Output, equal_up_to_rounding
from stagewise.huggingface.folder_writer import SHARD_BYTES, FolderWriter, Written, plan_shards
from stagewise.huggingface.gathering import Exchange, Holders, Holding, Round
from stagewise.huggingface.key_mapping import Region
from stagewise.huggingface.local_shards import LocalWeight, local_weights
from stagewise.huggingface.meta_model import MetaModel
from stagewise.huggingface.safetensors_files import TensorInfo
from stagewise.names import summarize_names
from stagewise.pipeline.layout import Layout

logger = logging.getLogger("stagewise")


class _Task(NamedTuple):
    """One rank's share. Its rounds bring it first the outputs of its shards, in order, and then the tied weights."""

    shards: dict[str, list[Output]]
    tied: dict[str, bool]
    """Each name, and whether any name holds its tie transposed."""
    rounds: list[Round]


@torch.no_grad()
def save_pretrained(
    folder: PathLike,
    *,
    model: Models,
    layout: Layout | None = None,
    merge: bool = False,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    shard_bytes: int = SHARD_BYTES,
    process_group: dist.ProcessGroup | None = None,
) -> Written:
    """Write a folder that transformers' ``from_pretrained`` loads; for a peft model, its adapter. Every rank calls it.

    Each rank writes files of its own, with tensors of its own stage. The ranks that share a sharded tensor take turns
    to assemble and write one, so a rank needs room for one tensor beyond its stage. The folder gets the config, the
    generation config, the tokenizer and the processor of the model's source, as ``load_pretrained`` found them.

    The config is written last, so a folder is whole or is no model. On a local disk, a model that the folder already
    holds is replaced once the new one is written.

    Args:
        folder: A folder that all ranks share, or a URL.
        model: This rank's parts, wrapped or sharded in any way; a ``Pipeline``; or an unsplit model.
        layout: The layout that the parts were split by. Without it, the model's config says what must be there.
        merge: Write a peft model whole, with its adapter folded into the base weights. The model is left as it is.
        dtype: For floating-point tensors. By default, each is written as it is.
        tokenizer: A tokenizer or processor, or its folder, URL or name on the Hub, in place of the source's.
        shard_bytes: A file is at most this large, unless one tensor is larger.
        process_group: The ranks that take part. By default all; any other must be a gloo group.

    Raises:
        IncompleteCheckpointError: The ranks together do not hold the model that the config describes, or a tensor
            holds NaN, as one does that was never filled.
        KeyCollisionError: The copies of a tied weight differ.
    """
    collectives = Collectives(process_group)
    with collectives.all_or_none("looking at the model"):
        if not shard_bytes > 0:
            raise ConfigError(f"shard_bytes must be a positive number of bytes, not {shard_bytes!r}.")
        parts, layout = as_parts(model), layout_of(model, layout)
        whole = MetaModel.of_parts(parts)
        if merge and is_merged(parts):
            raise ConfigError("the adapter is in the base weights already. Call unmerge_adapter() first.")
        is_adapter = bool(whole.adapters) and not merge
        weights = local_weights(parts, subclasses=is_adapter)  # An adapter's base may be quantized.
        writer = FolderWriter(open_store(folder), is_adapter)
        trainable = trainable_names(parts) if is_adapter else []
    reports = collectives.gather((_holding(weights), trainable))

    tasks: list[_Task] = []
    with collectives.coordinator_decides("planning the export"):
        if collectives.is_coordinator:
            holders = Holders([holding for holding, _ in reports])
            _require_all_stages(holders, layout, whole)
            trained = {name for _, names in reports for name in names}
            plan = ExportPlan(whole, holders.tensors, dtype, _assets(parts[0]), merge=merge, trained=trained)
            files = plan.small_files(tokenizer, "tokenizer=")
            tasks = _tasks(plan, holders, collectives.size, shard_bytes, is_adapter)
            writer.begin()
    task = collectives.scatter(tasks)

    def commit() -> Written:
        _require_equal_ties(plan, {name: digest for each in digests for name, digest in each.items()})
        shards = {name: outputs for each in tasks for name, outputs in each.shards.items()}
        written = writer.commit(shards, files)
        for note in plan.notes:
            logger.warning("%s", note)
        return dataclasses.replace(written, notes=plan.notes)

    try:
        with collectives.all_or_none("writing the pretrained weights"):
            own_digests = _write(task, writer, whole, Exchange(task.rounds, weights, collectives))
        digests = collectives.gather(own_digests)
        return collectives.on_coordinator("finishing the export", commit)
    except BaseException:
        if collectives.is_coordinator:
            writer.abandon()
        raise


def _holding(weights: Mapping[str, LocalWeight]) -> Holding:
    holding = {}
    for name, weight in weights.items():
        boxes = [(offsets, tuple(local.shape)) for offsets, local in weight.shards]
        holding[name] = TensorInfo(weight.dtype, weight.shape), boxes
    return holding


def _require_all_stages(holders: Holders, layout: Layout | None, whole: MetaModel) -> None:
    wanted = [name for name, shape in layout.shapes.items() if shape is not None] if layout else []
    if not whole.adapters and any(name.startswith("base_model.model.") for name in wanted):
        return  # merge_and_unload() has renamed every tensor. The config still says which there must be.
    missing = [name for name in wanted if name not in holders.tensors]
    unloaded = [name for name in missing if name.replace(".base_layer.", ".") in holders.tensors]
    if missing:
        remedy = "Pass what merge_and_unload() returned" if unloaded else "Call save_pretrained() on every rank"
        raise IncompleteCheckpointError(
            f"no rank holds {summarize_names(missing)}. Nothing was written. {remedy}, each with all of its parts."
        )


def _assets(part: nn.Module) -> Assets:
    model, _ = transformers_model(part)
    return assets_of(model) or Assets(str(model.config.name_or_path), {})


def _tasks(plan: ExportPlan, holders: Holders, ranks: int, shard_bytes: int, adapter: bool) -> list[_Task]:
    outputs: list[list[Output]] = [[] for _ in range(ranks)]
    for output in plan.outputs:  # peft reads an adapter from one file only.
        outputs[0 if adapter else holders.choose_writer(output.inputs)].append(output)
    shards = plan_shards(outputs, shard_bytes, adapter)
    wanted = [[output.inputs for file in own.values() for output in file] for own in shards]
    tied: list[dict[str, bool]] = [{} for _ in range(ranks)]
    for tie in plan.ties:
        for name in tie:
            regions = (Region.whole(name, holders.tensors[name].shape),)
            rank = holders.choose_writer(regions)
            tied[rank][name] = not plan.transposed.isdisjoint(tie)
            wanted[rank].append(regions)
    return [_Task(*share) for share in zip(shards, tied, holders.rounds(wanted), strict=True)]


def _write(task: _Task, writer: FolderWriter, whole: MetaModel, exchange: Exchange) -> dict[str, Any]:
    """Write this rank's files. Return its tied weights' digests, or the values of an adapter's transposed ones."""

    def compute(output: Output) -> dict[str, torch.Tensor]:
        return output.compute(whole, exchange.next_regions())

    with contextlib.ExitStack() as at_the_end:
        at_the_end.callback(exchange.finish)
        for name, outputs in task.shards.items():
            writer.write_shard(name, outputs, compute)
        tied = {}
        for name, has_transpose in task.tied.items():
            (tensor,) = exchange.next_regions()
            tied[name] = tensor.cpu().clone() if has_transpose else block_checksums(tensor)
        return tied


def _require_equal_ties(plan: ExportPlan, tied: Mapping[str, Any]) -> None:
    for tie in plan.ties:
        first, *others = (tied[name].T if name in plan.transposed else tied[name] for name in tie)
        is_equal = operator.eq if isinstance(first, str) else equal_up_to_rounding
        if not all(is_equal(first, other) for other in others):
            raise KeyCollisionError(
                f"the config ties {summarize_names(tie)}, but their values differ, and transformers would keep one. "
                "Nothing was written. Train them with a Pipeline or TiedWeights.sum_gradients(). To keep both "
                "embeddings of a model with no adapter, set config.tie_word_embeddings = False."
            )
