"""Where the storage writer learns what a checkpoint holds: from any planner's metadata, or from the audit."""

import dataclasses
import json
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed.checkpoint import Metadata, SavePlan
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from stagewise.checkpoint.audit.holders import HolderIndex
from stagewise.checkpoint.audit.write_plan import WritePlan
from stagewise.checkpoint.format.index import MAX_CUT_DIMENSIONS, Box, Contents, Entry, Shape, covers_once
from stagewise.checkpoint.format.key_patterns import guess_role
from stagewise.checkpoint.format.sharded_index.encoder import EncodedIndex
from stagewise.checkpoint.state.provenance import provenance
from stagewise.errors import ConfigError


class PlannerDescription:
    """The names are the user's own, so their roles are guessed."""

    def __init__(self, details: Mapping[str, Any]) -> None:
        self._details = {**as_json_data(details), "foreign_names": True}

    def outline(self, plans: Sequence[SavePlan]) -> Contents:
        """As much of the contents as shows before any data is written. A sharding that is over the limit raises."""
        entries = {}
        many_dimensions: dict[tuple[str, Shape], list[Box]] = {}
        for item in (item for plan in plans for item in plan.items):
            name, data = item.index.fqn, item.tensor_data
            if name not in entries:
                entries[name] = Entry(guess_role(name, data is not None), None, (), ())
            if data and len(data.size) > MAX_CUT_DIMENSIONS:
                box = tuple(data.chunk.offsets), tuple(data.chunk.sizes)
                many_dimensions.setdefault((name, tuple(data.size)), []).append(box)
        for (_, shape), boxes in many_dimensions.items():
            covers_once(shape, boxes)
        return Contents(entries, details=self._details, world_size=len(plans))

    def describe(self, metadata: Metadata) -> tuple[Contents, Mapping[str, str]]:
        """The contents, with no chunks, and the key for each second name of a key's bytes."""
        paths, entries = _paths_of(metadata), {}
        for name, described in metadata.state_dict_metadata.items():
            path = paths.get(name, (name,))
            if isinstance(described, TensorStorageMetadata):
                dtype, shape = described.properties.dtype, tuple(described.size)
                entries[name] = Entry(guess_role(name, True), dtype, shape, (), path)
            else:
                entries[name] = Entry(guess_role(name, False), None, (), (), path)
        return Contents(entries, details=self._details, provenance=provenance()), {}

    def report(self, metadata: Metadata, index: EncodedIndex, results: list[list[WriteResult]]) -> None:
        """Complete the metadata that ``dcp.save`` returns on every rank."""
        stored = pickle.loads(index.metadata)
        metadata.storage_data, metadata.storage_meta = stored.storage_data, stored.storage_meta
        metadata.version = stored.version


class AuditDescription:
    """Only the coordinator has the audit's ``plan``. ``contents`` is what to record besides the entries."""

    def __init__(self, plan: WritePlan | None, contents: Contents) -> None:
        self._plan = plan
        self._contents = contents

    def outline(self, plans: Sequence[SavePlan]) -> Contents:
        entries = {}
        for name, key in self._index.keys.items():
            info = key.first
            entries[name] = Entry(info.kind.role, info.dtype, info.shape, (), info.path)
        ties = self._index.ties
        self._contents = dataclasses.replace(self._contents, entries=entries, ties=ties, world_size=len(plans))
        return self._contents

    def describe(self, metadata: Metadata) -> tuple[Contents, Mapping[str, str]]:
        return self._contents, self._index.stored_as

    def report(self, metadata: Metadata, index: EncodedIndex, results: list[list[WriteResult]]) -> None:
        """DCP hands the metadata to every rank, so it carries the figures for the report and no index."""
        tensors = sum(entry.dtype is not None for entry in self._contents.entries.values())
        metadata.storage_data = tensors, tuple(sum(file.size_in_bytes for file in own) for own in results)

    @property
    def _index(self) -> HolderIndex:
        if self._plan is None:
            raise RuntimeError("DCP's coordinator is not the rank that audited the save")
        return self._plan.index


def as_json_data(data: Mapping[str, Any]) -> dict[str, Any]:
    """A copy for the manifest, which later changes do not reach."""
    try:
        return json.loads(json.dumps(dict(data)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"degrees and details must be JSON data ({error}). Pass other values as extra.") from None


def _paths_of(metadata: Metadata) -> dict[str, tuple[str | int, ...]]:
    """Where each name stood in the nested state dict, which is what DCP's planners keep in ``planner_data``."""
    paths = {} if metadata.planner_data is None else metadata.planner_data
    if isinstance(paths, dict) and all(isinstance(path, tuple) for path in paths.values()):
        return paths
    raise ConfigError(
        "the planner keeps data of its own in Metadata.planner_data, which the manifest cannot hold, so nothing was "
        "committed. Save that data in the state dict."
    )
