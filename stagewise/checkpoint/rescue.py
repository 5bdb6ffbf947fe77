"""After a refused save, every rank's own copy goes to a rescue folder, which ``stagewise repair`` reads.

The folder has one small checkpoint for each model part of each rank, named ``rank-R.part-P``.
Its tensors keep the names that the part gave them, and a sharded tensor has only that rank's shards.
"""

from collections.abc import Sequence

from torch.distributed.tensor import DTensor

from stagewise.checkpoint.audit.claims import Piece
from stagewise.checkpoint.builder import build_checkpoint
from stagewise.checkpoint.folder import name_aside
from stagewise.checkpoint.ranks import Ranks
from stagewise.checkpoint.storage import Store
from stagewise.errors import StagewiseError


def refuse_with_rescue(refusal: StagewiseError, ranks: Ranks, store: Store, pieces: Sequence[Piece]) -> StagewiseError:
    """Write the rescue folder beside ``store``, and return the refusal with where it is. It is collective."""
    try:
        folder = store.sibling(ranks.on_first(lambda: name_aside(store, "rescue")))
        ranks.each(lambda: _write_own_copy(folder, pieces, ranks.rank, ranks.size))
    except StagewiseError as failure:
        return type(refusal)(f"{refusal}\nNothing was committed, and the rescue folder failed too: {failure}")
    note = f"Nothing was committed. Every rank's own copy is in {folder}, which `stagewise repair` reads."
    return type(refusal)(f"{refusal}\n{note}")


def _write_own_copy(folder: Store, pieces: Sequence[Piece], rank: int, world_size: int) -> None:
    for part in sorted({piece.claim.part for piece in pieces}):
        own = [piece for piece in pieces if piece.claim.part == part]
        meshes = {piece.item.value.device_mesh for piece in own if isinstance(piece.item.value, DTensor)}
        peers = sorted({rank, *(peer for mesh in meshes for peer in mesh.mesh.flatten().tolist())})
        details = {"rescue": {"rank": rank, "part": part, "world_size": world_size, "peers": peers}}
        with build_checkpoint(folder.child(f"rank-{rank}.part-{part}"), details=details) as builder:
            for claim, value, _ in own:
                name, earlier = claim.name, builder.contents.entries.get(claim.name)
                while earlier and (not claim.dtype or any(c.offsets == claim.offsets for c in earlier.chunks)):
                    name += "~again"  # The collision is within this part.
                    earlier = builder.contents.entries.get(name)
                path = claim.path if name == claim.name else ()
                if claim.dtype:
                    builder.add_shard(name, value, claim.offsets, claim.shape, claim.kind.role, path)
                else:
                    builder.add(name, value, claim.kind.role, path)
