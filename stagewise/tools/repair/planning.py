"""Planning a repair from names, and writing the new checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from stagewise.checkpoint.format.builder import build_checkpoint
from stagewise.checkpoint.format.index import PER_RANK_KEY, Contents, Entry, Role
from stagewise.checkpoint.format.key_patterns import matches, split_optimizer_key
from stagewise.checkpoint.storage import Store
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.huggingface.folder_writer import Written
from stagewise.names import printable, split_at_layer, summarize_names
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.reference_model import ReferenceModel
from stagewise.tools.repair import stage_order
from stagewise.tools.repair.optimizer_state import MEMBER_LISTS, follow_parameters
from stagewise.tools.repair.renumber import StageLayers, as_saved, colliding_lists, describe, new_name, renumber
from stagewise.tools.repair.saved_stages import LazyEntry, RepairInput, SavedPart
from stagewise.tools.verify import name_findings


@dataclass(frozen=True)
class RepairOptions:
    """What the input cannot tell."""

    order: Sequence[str] = ()
    placement: str | None = None
    stages_per_rank: int = 1
    """For a rank that numbered its layers from 0 through all its stages."""
    layers: Sequence[int] = ()
    drop: Sequence[str] = ()
    take: Mapping[str, str] = field(default_factory=dict)
    """For a pattern of names that several stages hold, the stage whose copy counts."""
    weights_only: bool = False
    against: ReferenceModel | None = None


@dataclass(frozen=True)
class StageMapping:
    stage: int
    source: str
    old_layers: str
    new_layers: str
    kept: str


@dataclass(frozen=True)
class RepairPlan:
    source: RepairInput
    stages: list[StageMapping]
    values: dict[str, LazyEntry]
    renamed: dict[str, dict[str, str]]
    """For each part, its weights' old and new names."""
    notes: list[str]


def plan_repair(source: RepairInput, options: RepairOptions | None = None) -> RepairPlan:
    """Find every entry's true name, or raise. Only entries that several stages hold are read, to compare them."""
    options, notes = options or RepairOptions(), list(source.notes)
    dropped = [stage_order.find_part(source.parts, word) for word in options.drop]
    parts = [part for part in source.parts if part not in dropped]
    if not parts:
        raise ConfigError(f"no stage of {source.where} is left to repair. Drop fewer.")
    heads = colliding_lists(parts)
    stages = renumber(_stages(source, parts, options), heads, options.layers) if heads else list(map(as_saved, parts))
    copies: dict[str, list[tuple[SavedPart | None, LazyEntry, str]]] = {}
    renamed = {}
    for part in {stage.part.label: stage.part for stage in stages}.values():
        rename = partial(new_name, numbers={k: n for s in stages if s.part is part for k, n in s.numbers.items()})
        renamed[part.label] = {name: rename(name) for name in part.names(Role.MODEL)}
        entries = [(part.values[old].renamed(new), new) for old, new in renamed[part.label].items()]
        for value, weight in entries + ([] if options.weights_only else [*follow_parameters(part, rename, notes)]):
            copies.setdefault(value.name, []).append((part, value, weight))
    for value in _unassigned(source, heads, options):
        copies.setdefault(value.name, []).append((None, value, value.name))
    values = {name: _one_copy(held, parts, options.take) for name, held in copies.items()}
    values |= {} if options.weights_only else _extras(source, notes)
    entries_after = {
        name: Entry(value.role, value.dtype, value.shape, (), value.path) for name, value in values.items()
    }
    found = name_findings(Contents(entries_after, details={"foreign_names": True}, format_version=0), options.against)
    if lost := [finding.message for finding in found if finding.certain]:
        raise IncompleteCheckpointError(f"{source.where} cannot be repaired. {' '.join(lost)}")
    if not (options.order or options.against):
        stage_order.check_no_stage_is_absent([name for name in values if values[name].role is Role.MODEL], source.where)
    return RepairPlan(source, _mappings(stages), values, renamed, notes + [finding.message for finding in found])


def write_repair(plan: RepairPlan, out: Store, progress: Progress | None = None) -> Written:
    sizes = {name: math.prod(v.shape) * v.dtype.itemsize for name, v in plan.values.items() if v.dtype}
    meter, first_name = Meter(sum(sizes.values()), progress), dict[object, str]()
    nested = any(len(value.path) > 1 for value in plan.values.values() if value.role is Role.MODEL)
    details = {
        "repaired_from": [s.source for s in plan.stages],
        "foreign_names": nested or plan.source.kind != "rescue",
    }
    with build_checkpoint(out, details=details) as builder:
        builder.contents.world_size = plan.source.world_size
        for name, value in plan.values.items():
            shared = value.identity is not None and sizes.get(name)
            if shared and (first := first_name.setdefault((value.role, value.identity), name)) != name:
                builder.tie(name, first)
                builder.contents.entries[name] = builder.contents.entries[name]._replace(path=value.path)
            else:
                builder.add(name, value.read(), value.role, value.path if len(value.path) > 1 else ())
            meter.advance(sizes.get(name, 0))
    files = builder.contents.file_lengths()
    return Written(str(out), len(sizes), sum(files.values()), list(files))


def _stages(source: RepairInput, parts: list[SavedPart], options: RepairOptions) -> list[SavedPart]:
    """The part that each stage comes from, in pipeline order."""
    if options.placement not in (None, *stage_order.PLACEMENTS) or options.stages_per_rank < 1:
        raise ConfigError("the placement must be loop or v, and a rank must hold at least one stage.")
    if options.order:
        stages = stage_order.given_order(parts, options.order)
    else:
        stages = stage_order.labelled_order(source, parts, options.placement)
    one_part_a_rank = len({part.numbers[:1] or part.label for part in parts}) == len(parts)
    if options.stages_per_rank > 1:
        stages = [
            stages[rank]
            for rank, _ in stage_order.place_stages(len(stages), options.stages_per_rank, options.placement or "loop")
        ]
    elif options.placement and (one_part_a_rank or options.order):
        raise ConfigError("--placement also needs --stages-per-rank here, to cut each rank's layers into stages.")
    if not options.order:
        stage_order.check_ends(stages, parts)
        stage_order.check_distinct(parts)
        if not options.against:
            stage_order.check_last_stage(stages, source.where)
    return stages


def _unassigned(source: RepairInput, heads: list[str], options: RepairOptions) -> list[LazyEntry]:
    values = [value for value in source.unassigned.values() if value.role is Role.MODEL or not options.weights_only]
    collided = []
    for value in values:
        cut = split_optimizer_key(value.name) if value.role is Role.OPTIMIZER else None
        layer = split_at_layer(cut.parameter if cut else value.name)
        if heads and layer and (not layer[0] or any(head.endswith(layer[0]) for head in heads)):
            collided.append(value)
    if collided:
        weights = any(value.role is Role.MODEL for value in collided)
        raise IncompleteCheckpointError(
            f"{source.where} cannot be repaired in full: {summarize_names(value.name for value in collided)} have no "
            "stage prefix, so the stages' copies collided and all but one were lost."
            + ("" if weights else " The weights are whole: pass --weights-only to repair those.")
        )
    return values


def _one_copy(
    copies: list[tuple[SavedPart | None, LazyEntry, str]], parts: list[SavedPart], take: Mapping[str, str]
) -> LazyEntry:
    _, first, weight = copies[0]
    if len(copies) == 1:
        return first
    if first.role is Role.OPTIMIZER and first.name.endswith(MEMBER_LISTS):
        return first.with_value(list(dict.fromkeys(member for _, value, _ in copies for member in value.read())))
    for pattern, word in take.items():
        if matches(first.name, pattern) or matches(weight, pattern):
            chosen = stage_order.find_part(parts, word)
            if own := [value for part, value, _ in copies if part is chosen]:
                return own[0]
    if all(first.equals(value) for _, value, _ in copies[1:]):
        return first
    labels = [part.label if part else "the keys with no prefix" for part, _, _ in copies]
    raise ConfigError(
        printable(
            f"{' and '.join(labels)} hold different values for {first.name}. Say whose counts, as in "
            f"--take '{weight or first.name}={labels[0]}'. If they are replicas, leave one out with --drop."
        )
    )


def _extras(source: RepairInput, notes: list[str]) -> dict[str, LazyEntry]:
    """Other state is kept once where all ranks agree on it, and otherwise for each of them."""
    values, differing = [], []
    for name, by_rank in source.extras.items():
        first, *others = by_rank.values()
        if all(map(first.equals, others)):
            values.append(first)
            continue
        differing.append(name)
        values += [v._replace(role=Role.PER_RANK, path=(PER_RANK_KEY, str(r), *v.path)) for r, v in by_rank.items()]
    if differing:
        notes.append(f"The stages differ in {summarize_names(differing)}. Each one's is kept under {PER_RANK_KEY}.N.")
    return {value.name: value for value in values}


def _mappings(stages: list[StageLayers]) -> list[StageMapping]:
    mappings = []
    for index, stage in enumerate(stages):
        own = [each for each in stages if each.part is stage.part]
        moved = {layer for each in own for layer in each.numbers}
        rest = [n for n in stage.part.names(Role.MODEL) if (split_at_layer(n) or ("", 0))[:2] not in moved]
        kept = summarize_names(rest) if stage is own[0] else ""
        mappings.append(StageMapping(index, stage.part.label, *describe(stage), kept))
    return mappings
