"""After a refused save, every rank's own copy goes to a rescue folder, which ``stagewise repair`` reads.

The folder has one small checkpoint for each model part of each rank, named ``rank-R.part-P``.
Its tensors keep the names that the part gave them, and a sharded tensor has only that rank's shards.
"""

from collections.abc import Sequence

from torch.distributed.tensor import DTensor

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.builder import Builder, build_checkpoint
from stagewise.checkpoint.format.folder_names import name_aside
from stagewise.checkpoint.state.shards import LocalShard
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import ConfigError, StagewiseError
from stagewise.names import summarize_names


def refuse_with_rescue(
    refusal: StagewiseError, collectives: Collectives, store: Store | PathLike, shards: Sequence[LocalShard]
) -> StagewiseError:
    """Write the rescue folder beside ``store``, and return the refusal with where it is. It is collective."""
    try:
        name = collectives.on_coordinator("naming the rescue folder", lambda: name_aside(open_store(store), "rescue"))
        with collectives.all_or_none("writing the rescue folder"):
            folder = open_store(store).sibling(name)
            own_left_out = _write_own_copy(folder, shards, collectives.rank, collectives.size)
        reports = collectives.all_gather((len(shards), own_left_out))
    except StagewiseError as failure:
        return type(refusal)(f"{refusal}\nNothing was committed, and the rescue folder failed too: {failure}")
    message = f"{refusal}\nNothing was committed."
    if any(count for count, _ in reports):
        message += f" Every rank's own copy is in {folder}, which `stagewise repair` reads."
    if left_out := {name for _, names in reports for name in names}:
        message += f" It is without {summarize_names(left_out)}, which is not plain data."
    return type(refusal)(message)


def _write_own_copy(folder: Store, shards: Sequence[LocalShard], rank: int, world_size: int) -> list[str]:
    """Return the names of the values that could not be saved. They must not cost the weights."""
    left_out = []
    for part in sorted({shard.info.part for shard in shards}):
        own = [shard for shard in shards if shard.info.part == part]
        meshes = {shard.item.value.device_mesh for shard in own if isinstance(shard.item.value, DTensor)}
        peers = sorted({rank, *(peer for mesh in meshes for peer in mesh.mesh.flatten().tolist())})
        details = {"rescue": {"rank": rank, "part": part, "world_size": world_size, "peers": peers}}
        with build_checkpoint(folder.child(f"rank-{rank}.part-{part}"), details=details) as builder:
            written: dict[str, int] = {}
            for shard in own:
                name = shard.info.name
                while written.setdefault(name, id(shard.item)) != id(shard.item):
                    name += "~again"  # The collision is within this part.
                try:
                    _add(builder, name, shard)
                except ConfigError:
                    left_out.append(name)
    return left_out


def _add(builder: Builder, name: str, shard: LocalShard) -> None:
    info = shard.info
    path = info.path if name == info.name else ()
    if info.dtype:
        builder.add_shard(name, shard.value, info.offsets, info.shape, info.kind.role, path)
    else:
        builder.add(name, shard.value, info.kind.role, path)
