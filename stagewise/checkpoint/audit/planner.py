"""The agreement check, as a planner for code that calls DCP itself."""

import dataclasses
import pickle
import re
import uuid
from collections.abc import Collection
from fnmatch import translate
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from stagewise.checkpoint.audit.auditor import take_fingerprints
from stagewise.checkpoint.audit.checks import RENUMBERED, check_uniformity, collision, torn_names
from stagewise.checkpoint.audit.holders import HolderIndex
from stagewise.checkpoint.audit.rescue import refuse_with_rescue
from stagewise.checkpoint.audit.write_plan import Plan, Share
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.key_patterns import guess_role
from stagewise.checkpoint.format.tensor_bytes import is_dense
from stagewise.checkpoint.state.items import Item, Kind
from stagewise.checkpoint.state.shards import LocalShard, ShardInfo, local_shards
from stagewise.errors import KeyCollisionError

BATCH_NORM_STATISTICS = ("*running_mean", "*running_var", "*num_batches_tracked")


class _Envelope(NamedTuple):
    """Ours beside DCP's own ``planner_data``. It is sent even with the empty plan of an unchanged rank."""

    ours: Any
    theirs: Any


class _Orders(NamedTuple):
    share: Share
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
        self._pieces: list[LocalShard] = []
        self._audit: Plan | None = None
        self._finding: KeyCollisionError | None = None

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: StorageMeta | None = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        self._destination = storage_meta.checkpoint_id if storage_meta else None

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        items = [Item(name, _kind(name, value), value, 0, self._path(name)) for name, value in self.state_dict.items()]
        # DCP stores both names of a tie, so here they are no twins.
        pieces = [piece._replace(info=piece.info._replace(twin_of="")) for piece in local_shards(items)]
        audited = [piece for piece in pieces if not self._is_loose(piece.info.name)]
        self._pieces = audited + [piece for piece in pieces if self._is_loose(piece.info.name)]
        claims = [piece.info for piece in audited]
        return dataclasses.replace(plan, planner_data=_Envelope(claims, plan.planner_data))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        claims: list[list[ShardInfo]] = [plan.planner_data.ours for plan in all_plans]
        self._audit = Plan(HolderIndex(claims))
        plans = [dataclasses.replace(plan, planner_data=plan.planner_data.theirs) for plan in all_plans]
        self._finding = _check_forms(self._audit.census)
        if self._finding:  # DCP may not even be able to plan it; finish_plan refuses it.
            plans, metadata = [SavePlan([]) for _ in plans], Metadata({})
        else:
            plans, metadata = super().create_global_plan(plans)
        channel = f"stagewise/{uuid.uuid4().hex}"
        orders = [_Orders(share, rank, len(plans), channel) for rank, share in enumerate(self._audit.shares)]
        return [
            dataclasses.replace(plan, planner_data=_Envelope(own, plan.planner_data))
            for plan, own in zip(plans, orders, strict=True)
        ], metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        orders, theirs = new_plan.planner_data
        pieces, self._pieces = self._pieces, []
        try:
            ranks = _RanksOverStore(orders, self.is_coordinator)
            ranks.agree(lambda: take_fingerprints(pieces, orders.share), self._compare)
        except BaseException as error:
            self._forget_cached_plans()
            if not isinstance(error, KeyCollisionError) or self._destination is None:
                raise
            raise refuse_with_rescue(error, ranks, self._destination, pieces) from None
        return super().finish_plan(dataclasses.replace(new_plan, planner_data=theirs))

    def _dedup_save_plans(self, all_plans: list[SavePlan]) -> list[SavePlan]:
        """DCP would pick any replica's statistics, one tensor from here and one from there."""
        first_holder: dict[object, int] = {}

        def is_kept(item: WriteItem, rank: int) -> bool:
            key = item.index if item.type is WriteItemType.SHARD else item.index.fqn
            return not self._is_loose(item.index.fqn) or first_holder.setdefault(key, rank) == rank

        plans = [
            dataclasses.replace(plan, items=[item for item in plan.items if is_kept(item, rank)])
            for rank, plan in enumerate(all_plans)
        ]
        return super()._dedup_save_plans(plans)

    def _compare(self, fingerprints: list[list[bytes]]) -> None:
        audit, finding, self._audit, self._finding = self._audit, self._finding, None, None
        if audit and (finding := finding or audit.check_agreement(fingerprints)):
            raise finding

    def _forget_cached_plans(self) -> None:
        """The coordinator has cached a plan that the ranks never took."""
        caches = self._cached_save_plan, self._cached_final_save_plan, self._cached_all_plans, self._cached_global_plan
        for cache in (*caches, self._cached_metadata):
            cache.pop(self._cached_plans_key, None)

    def _is_loose(self, name: str) -> bool:
        return self._may_differ.match(name) is not None

    def _path(self, name: str) -> tuple[str | int, ...]:
        path = self.mappings.get(name, ())
        return path if len(path) > 1 else ()


def _kind(name: str, value: Any) -> Kind:
    role = guess_role(name, is_dense(value))
    return Kind.PARAMETER if role is Role.MODEL else Kind(role)


def _check_forms(census: HolderIndex) -> KeyCollisionError | None:
    """DCP tells shards apart by their offsets alone, so it would drop one that overlaps another's start."""
    if finding := check_uniformity(census):
        return finding
    shards = {name: [box for box in census.holdings[name].shards if all(box[1])] for name in torn_names(census)}
    names = [name for name, boxes in shards.items() if len({offsets for offsets, _ in boxes}) < len(boxes)]
    return collision(census, names, "tensors that are sharded differently", RENUMBERED) if names else None


class _RanksOverStore(Collectives):
    """A planner is not told its process group and may run beside training, so it talks through the job's store."""

    def __init__(self, orders: _Orders, is_coordinator: bool) -> None:
        self.rank, self.size = orders.rank, orders.size
        self._channel = orders.channel
        self._round = 0
        self._decides = is_coordinator
        # A connection of its own, as one that waits blocks all its other users.
        shared: Any = dist.distributed_c10d._get_default_store() if self.size > 1 else None
        self._store: Any = shared.clone() if shared is not None else None

    def _gather(self, report: Any) -> list[Any] | None:
        self._round += 1
        self._send("report", self.rank, report)
        return [self._receive("report", rank) for rank in range(self.size)] if self._decides else None

    def _scatter(self, answers: list[Any] | None) -> Any:
        for rank, answer in enumerate(answers or ()):
            self._send("answer", rank, answer)
        return self._receive("answer", self.rank)

    def _send(self, kind: str, rank: int, message: Any) -> None:
        self._store.set(f"{self._channel}/{self._round}/{kind}/{rank}", pickle.dumps(message))

    def _receive(self, kind: str, rank: int) -> Any:
        key = f"{self._channel}/{self._round}/{kind}/{rank}"
        message = pickle.loads(self._store.get(key))
        self._store.delete_key(key)
        return message
