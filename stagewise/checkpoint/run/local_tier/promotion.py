"""Making a shared step of a snapshot by copying its files, so that it is whole whatever the live objects hold."""

import contextlib
import dataclasses
import time

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.data_file import MIRROR_OF, data_file_name, rank_and_number
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile, written_file
from stagewise.checkpoint.format.sharded_index.reader import IndexReader
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.local_tier.folder import FOR_SHARED, DigestingSink, pieces_of
from stagewise.checkpoint.run.local_tier.peer_store import PeerStore
from stagewise.checkpoint.save.frozen_weights import identical_copies, link_copies
from stagewise.checkpoint.save.saver import SaveReport
from stagewise.checkpoint.storage import LocalStore, Store
from stagewise.checkpoint.storage.store import Sink
from stagewise.checkpoint.storage.visibility import wait_for_file
from stagewise.errors import CorruptCheckpointError, StagewiseError, StorageError


def promote(collectives: Collectives, snapshot: PeerStore, target: Store) -> SaveReport:
    """Each data file is copied by a rank that has it. The commit is that of any save. ``snapshot`` must be serving."""
    started = time.monotonic()
    with collectives.all_or_none("opening the snapshot"):
        stored = StoredCheckpoint(snapshot)
        if (index := stored.index) is None:
            raise CorruptCheckpointError(f"{snapshot} has no index file.")
    save_id = collectives.on_coordinator("beginning the save", lambda: commit.begin(target))
    try:
        with collectives.all_or_none("copying the snapshot"):
            wait_for_file(target, commit.MARKER, lambda found: found == save_id.encode())
            names = [name for name in stored.contents.file_lengths() if snapshot.holder_of(name) == collectives.rank]
            own = [_copy(snapshot, index, name, target, save_id) for name in names]
        copied = collectives.gather(own)
        collectives.on_coordinator("committing", lambda: _commit(stored, index, copied, target, save_id))
    except StagewiseError as error:
        if collectives.is_coordinator:
            commit.abandon(target, save_id, error)
        raise
    bytes_per_rank = collectives.broadcast(tuple(sum(file.footer.end for file in files) for files in copied))
    tensors = sum(entry.dtype is not None for entry in stored.contents.entries.values())
    return SaveReport(str(target), tensors, bytes_per_rank, time.monotonic() - started)


def _copy(snapshot: PeerStore, index: IndexReader, name: str, target: Store, save_id: str) -> WrittenFile:
    rank, number = rank_and_number(name)
    file, new_name = snapshot.file(name), data_file_name(rank, number, save_id)

    def fill(sink: Sink) -> None:
        digesting = DigestingSink(sink)
        for piece in pieces_of(snapshot, name):
            digesting.write(piece)
        if digesting.describe(name) != file:
            raise CorruptCheckpointError(f"{snapshot}/{name} changed while it was copied.")

    def write() -> None:
        with target.create(new_name, file.size) as sink:
            fill(sink)

    linked: list[str] = []
    if number in MIRROR_OF and isinstance(target, LocalStore):
        paths = target.path / new_name, target.path / data_file_name(rank, MIRROR_OF[number], save_id)
        linked = [path.name for path in link_copies(identical_copies(target, rank, fill)[0], *paths)]
    if new_name not in linked:
        target.attempt("write", new_name, write)
    return written_file(rank, new_name, *index.listing(name))._replace(mirror=linked[0] if linked else "")


def _commit(
    stored: StoredCheckpoint, index: IndexReader, copied: list[list[WrittenFile]], target: Store, save_id: str
) -> None:
    provenance = {key: value for key, value in stored.contents.provenance.items() if key != FOR_SHARED}
    contents = dataclasses.replace(stored.contents, save_id=save_id, provenance=provenance)
    files = sorted((file for own in copied for file in own), key=lambda file: (file.rank, file.name))
    commit.commit(target, contents, IndexEncoder().encode(contents, index.stored_as, files))
    with contextlib.suppress(StorageError):  # The step counts by now; the next launch clears what is left.
        commit.tidy(target)
