"""The agreement check, as a planner for code that calls DCP itself."""

import dataclasses
import pickle
import re
import uuid
from collections.abc import Collection, Sequence
from fnmatch import translate
from typing import Any, NamedTuple, TypeVar

from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from stagewise import _torch
from stagewise.checkpoint.audit.auditor import check_agreement
from stagewise.checkpoint.audit.checks import RENUMBERED, check_uniformity, collision, torn_names
from stagewise.checkpoint.audit.holders import HolderIndex
from stagewise.checkpoint.audit.rescue import refuse_with_rescue
from stagewise.checkpoint.audit.write_plan import Assignment, WritePlan
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.key_patterns import guess_role
from stagewise.checkpoint.format.tensor_bytes import is_dense
from stagewise.checkpoint.state.items import Item, Kind
from stagewise.checkpoint.state.shards import LocalShard, ShardInfo, local_shards
from stagewise.errors import KeyCollisionError

T = TypeVar("T")

BATCH_NORM_STATISTICS = ("*running_mean", "*running_var", "*num_batches_tracked")


class _PlannerData(NamedTuple):
    """Ours beside DCP's own ``planner_data``. It is sent even with the empty plan of an unchanged rank."""

    ours: Any
    theirs: Any


class _RankPlan(NamedTuple):
    assignment: Assignment
    rank: int
    size: int
    channel: str


class AuditedSavePlanner(DefaultSavePlanner):
    """Refuses a ``dcp.save`` or ``dcp.async_save`` in which DCP would drop a copy that differs from the one it keeps.

    The refusal comes before any data is written. DCP wraps it, so every rank gets a ``CheckpointException``
    whose ``failures`` hold the ``KeyCollisionError``.

    Args:
        may_differ: Patterns of the keys that ranks need not agree on. The lowest rank's value is kept.
        **options: As for ``DefaultSavePlanner``.
    """

    def __init__(self, *args: Any, may_differ: Collection[str] = BATCH_NORM_STATISTICS, **options: Any) -> None:
        super().__init__(*args, **options)
        patterns = [may_differ] if isinstance(may_differ, str) else may_differ
        self._may_differ = re.compile("|".join(map(translate, patterns)) or "(?!)")
        self._shards: list[LocalShard] = []
        self._audit: WritePlan | None = None
        self._finding: KeyCollisionError | None = None

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: StorageMeta | None = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        self._destination = storage_meta.checkpoint_id if storage_meta else None

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        items = [Item(name, _kind(name, value), value, 0, self._path(name)) for name, value in self.state_dict.items()]
        # DCP stores both names of a tie, so here they are not marked as one.
        shards = [shard._replace(info=shard.info._replace(twin_of="")) for shard in local_shards(items)]
        audited = [shard for shard in shards if not self._is_exempt(shard.info.name)]
        self._shards = audited + [shard for shard in shards if self._is_exempt(shard.info.name)]
        infos = [shard.info for shard in audited]
        return dataclasses.replace(plan, planner_data=_PlannerData(infos, plan.planner_data))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        infos: list[list[ShardInfo]] = [plan.planner_data.ours for plan in all_plans]
        self._audit = WritePlan(HolderIndex(infos))
        plans = [dataclasses.replace(plan, planner_data=plan.planner_data.theirs) for plan in all_plans]
        try:
            self._finding = None
            _check_forms(self._audit.index)
        except KeyCollisionError as finding:  # DCP may not even be able to plan it; finish_plan refuses it.
            self._finding, plans, metadata = finding, [SavePlan([]) for _ in plans], Metadata({})
        else:
            plans, metadata = super().create_global_plan(plans)
        channel = f"stagewise/{uuid.uuid4().hex}"
        ours = [
            _RankPlan(assignment, rank, len(plans), channel) for rank, assignment in enumerate(self._audit.assignments)
        ]
        return [
            dataclasses.replace(plan, planner_data=_PlannerData(own, plan.planner_data))
            for plan, own in zip(plans, ours, strict=True)
        ], metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        ours, theirs = new_plan.planner_data
        shards, self._shards = self._shards, []
        audit, finding, self._audit, self._finding = self._audit, self._finding, None, None
        try:
            collectives = _CollectivesOverStore(ours, self.is_coordinator)
            with collectives.coordinator_decides("the audit"):
                if finding:
                    raise finding
            check_agreement(collectives, shards, ours.assignment, audit)
        except BaseException as error:
            _torch.forget_cached_plans(self)  # The coordinator has cached a plan that the ranks never took.
            if not isinstance(error, KeyCollisionError) or self._destination is None:
                raise
            raise refuse_with_rescue(error, collectives, self._destination, shards) from None
        return super().finish_plan(dataclasses.replace(new_plan, planner_data=theirs))

    def _dedup_save_plans(self, all_plans: list[SavePlan]) -> list[SavePlan]:
        """DCP would pick any replica's statistics, one tensor from here and one from there."""
        first_holder: dict[object, int] = {}

        def is_kept(item: WriteItem, rank: int) -> bool:
            key = item.index if item.type is WriteItemType.SHARD else item.index.fqn
            return not self._is_exempt(item.index.fqn) or first_holder.setdefault(key, rank) == rank

        plans = [
            dataclasses.replace(plan, items=[item for item in plan.items if is_kept(item, rank)])
            for rank, plan in enumerate(all_plans)
        ]
        return super()._dedup_save_plans(plans)

    def _is_exempt(self, name: str) -> bool:
        return self._may_differ.match(name) is not None

    def _path(self, name: str) -> tuple[str | int, ...]:
        path = self.mappings.get(name, ())
        return path if len(path) > 1 else ()


def _kind(name: str, value: Any) -> Kind:
    role = guess_role(name, is_dense(value))
    return Kind.PARAMETER if role is Role.MODEL else Kind(role)


def _check_forms(index: HolderIndex) -> None:
    """DCP tells shards apart by their offsets alone, so it would drop one that overlaps another's start."""
    check_uniformity(index)
    shards = {name: [box for box in index.keys[name].shards if all(box[1])] for name in torn_names(index)}
    if names := [name for name, boxes in shards.items() if len({offsets for offsets, _ in boxes}) < len(boxes)]:
        raise collision(index, names, "tensors that are sharded differently", RENUMBERED)


class _CollectivesOverStore(Collectives):
    """A planner is not told its process group and may run beside training, so it talks through the job's store."""

    def __init__(self, plan: _RankPlan, is_coordinator: bool) -> None:
        self.rank, self.size, self.is_coordinator = plan.rank, plan.size, is_coordinator
        self._channel = plan.channel
        self._round = 0
        self._store: Any = _torch.connect_to_job_store() if self.size > 1 else None

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        self._round += 1
        self._send(self.rank, value)
        return [self._receive(rank) for rank in range(self.size)] if self.is_coordinator else []

    def scatter(self, values: Sequence[T]) -> T:
        if self.size == 1:
            return values[0]
        self._round += 1
        if self.is_coordinator:
            for rank, value in enumerate(values):
                self._send(rank, value)
        return self._receive(self.rank)

    def broadcast(self, value: T) -> T:
        return self.scatter([value] * self.size)

    def max(self, number: int) -> int:
        return self.broadcast(max(self.gather(number), default=0))

    def _send(self, rank: int, message: Any) -> None:
        self._store.set(f"{self._channel}/{self._round}/{rank}", pickle.dumps(message))

    def _receive(self, rank: int) -> Any:
        key = f"{self._channel}/{self._round}/{rank}"
        message = pickle.loads(self._store.get(key))
        self._store.delete_key(key)
        return message
