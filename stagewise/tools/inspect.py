"""What a checkpoint or a run's folder holds, from its index alone. No tensor is read."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.folder_names import is_set_aside
from stagewise.checkpoint.format.index import Chunk, Contents, Entry, Role, Shape
from stagewise.checkpoint.format.key_patterns import split_optimizer_key, stage_prefix, without_stage_prefix
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.save.transformers_record import without_assets
from stagewise.checkpoint.storage import PathLike, Store
from stagewise.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    OutageError,
    StorageError,
    UnsupportedCheckpointError,
)
from stagewise.names import fold_names, natural_key, split_at_layer, summarize_names
from stagewise.tools.findings import Finding, coverage_findings, file_findings, index_findings
from stagewise.tools.key_heuristics import writer_of
from stagewise.tools.paths import open_step
from stagewise.tools.tensors import dtype_name
from stagewise.tools.verify import name_findings

_MOST_LISTINGS = 3


@dataclass(frozen=True)
class Key:
    name: str
    role: str
    dtype: str
    shape: Shape | None
    bytes: int
    shards: int


@dataclass(frozen=True)
class StageRow:
    index: int | None
    rank: int
    modules: list[str]
    weight_bytes: int
    optimizer_bytes: int


@dataclass(frozen=True)
class State:
    """One kind of state, such as the optimizer's."""

    entries: int
    bytes: int
    summary: str


@dataclass(frozen=True)
class Overview:
    path: str
    step: int | None
    format_version: int | None
    bytes: int
    files: int
    parameters: int
    dtypes: dict[str, int]
    degrees: Mapping[str, int]
    details: Mapping[str, Any]
    stages_from: str | None
    """``layout``, or for a checkpoint without one what stands in for it: ``prefixes`` or ``files``."""
    stages: list[StageRow]
    ties: tuple[tuple[str, ...], ...]
    state: dict[str, State]
    findings: list[Finding]
    keys: list[Key]
    metrics: Mapping[str, float]
    provenance: Mapping[str, Any]


@dataclass(frozen=True)
class StepRow:
    step: int
    health: str
    """``ok``, ``damaged``, ``incomplete``, ``unfinished``, ``unsupported`` or ``unreadable``."""
    bytes: int | None = None
    state: tuple[str, ...] = ()
    problem: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    kept_for: tuple[str, ...] = ()
    """Why retention keeps it, by the rules that the steps record."""


@dataclass(frozen=True)
class RunOverview:
    path: str
    steps: list[StepRow]
    resume: int | None
    """The step that a resume would try first, if the job could resume at all."""
    set_aside: list[str]
    not_steps: dict[str, str]
    """Folders with a step's name and no checkpoint, such as an export that retention left, and what is in each."""


def inspect_checkpoint(path: PathLike | Store) -> Overview:
    with open_step(path) as stored:
        contents = stored.contents
        findings = list(file_findings(stored))
        findings += index_findings(stored, tuple(findings))
        if stored.index:
            contents = _without_footers(contents, {name for f in findings if f.kind == "file" for name in f.names})
        findings += [*coverage_findings(contents), *name_findings(contents, None)]
        step = stored.step()
    unique = _stored_once(contents, contents.entries)
    dtypes: Counter[str] = Counter()
    for entry in unique:
        if entry.dtype:
            dtypes[dtype_name(entry.dtype)] += entry.nbytes
    stages_from, stages = _stage_rows(contents)
    return Overview(
        path=str(stored.store),
        step=step,
        format_version=contents.format_version,
        bytes=sum(contents.file_lengths().values()),
        files=len(contents.file_lengths()),
        parameters=sum(e.nbytes // e.dtype.itemsize for e in unique if e.dtype and e.role is Role.MODEL),
        dtypes=dict(dtypes.most_common()),
        degrees=contents.degrees,
        details=without_assets(contents.details),
        stages_from=stages_from,
        stages=stages,
        ties=contents.ties,
        state={role.value: _state(contents, role) for role in Role if contents.names(role)},
        findings=findings,
        keys=[_key(name, contents.entries[name]) for name in sorted(contents.entries, key=natural_key)],
        metrics=contents.metrics,
        provenance=contents.provenance,
    )


def inspect_run(run: RunFolder) -> RunOverview:
    """The health of each step, as far as it shows without reading a tensor."""
    rows: dict[int, StepRow | None] = {}
    marked: set[int] = set()
    for _ in range(_MOST_LISTINGS):  # Beside a running job, a step that is gone has given way to a newer one.
        for step in run.step_folders():
            if step in rows or step in marked:
                continue
            if _is_marked(run.step(step)):
                marked.add(step)
            else:
                rows[step] = _step_row(run, step)
        if None not in rows.values():
            break
    steps, not_steps = [], {}
    for step, row in sorted(rows.items()):
        if row:
            steps.append(row)
        elif not commit.is_unfinished(store := run.step(step)):
            not_steps[store.name] = _describe_leftovers(store)
    # As in a resume: damage leads to an older step, and any other refusal stops the job.
    newest = next((row for row in reversed(steps) if row.health not in ("damaged", "unfinished")), None)
    resume = newest.step if newest and newest.health == "ok" else None
    aside = [name for name in run.store.names() if re.match(r"step_[0-9]+\.", name)]
    aside += [run.step(step).name for step in marked]
    return RunOverview(str(run.store), _with_reasons(run, steps), resume, sorted(aside, key=natural_key), not_steps)


def _is_marked(store: Store) -> bool:
    with contextlib.suppress(StorageError):  # Its row will say why it cannot be read.
        return is_set_aside(store)
    return False


def _with_reasons(run: RunFolder, rows: list[StepRow]) -> list[StepRow]:
    reasons = run.reasons_to_keep([row.step for row in rows if row.bytes is not None])
    return [replace(row, kept_for=tuple(reasons.get(row.step, ()))) for row in rows]


def _step_row(run: RunFolder, step: int) -> StepRow | None:
    """``None`` for a folder that holds something else, or that was removed just now."""
    store = run.step(step)
    try:
        if not commit.holds_checkpoint(store):
            unfinished = commit.is_unfinished(store) and step in run.step_folders()
            return StepRow(step, "unfinished", problem="The save was never committed.") if unfinished else None
        with StoredCheckpoint(store) as stored:
            contents = stored.contents
            found = [*file_findings(stored), *coverage_findings(contents)]
    except CheckpointNotFoundError:
        return None
    except CorruptCheckpointError as error:
        return StepRow(step, "damaged", problem=str(error))
    except UnsupportedCheckpointError as error:
        return StepRow(step, "unsupported", problem=str(error))
    except OutageError:
        raise
    except StorageError as error:
        return StepRow(step, "unreadable", problem=str(error))
    damage = [finding for finding in found if finding.kind != "mirror"]
    problems = damage or [finding for finding in name_findings(contents, None) if finding.certain]
    health = "damaged" if damage else "incomplete" if problems else "ok"
    state = tuple(role.value for role in Role if contents.names(role))
    first_problem = next((finding.message for finding in (*problems, *found)), "")
    return StepRow(
        step, health, sum(contents.file_lengths().values()), state, first_problem, contents.metrics, contents.provenance
    )


def _without_footers(contents: Contents, lost: set[str]) -> Contents:
    """The contents with stand-ins for the chunks of ``lost``, whose places and lengths are unknown."""
    entries, first_name = dict(contents.entries), {name: tie[0] for tie in contents.ties for name in tie}
    numbers: dict[str, int] = {}
    for name in lost:
        entry, number = entries[name], numbers.setdefault(first_name.get(name, name), len(numbers))
        chunks = [Chunk(*box, file, number, 0) for box, file in zip(entry.boxes, entry.files, strict=True)]
        entries[name] = entry._replace(chunks=tuple(chunks))
    return replace(contents, entries=entries)


def _describe_leftovers(store: Store) -> str:
    names = store.names()
    return "a Hugging Face model" if any(name.endswith(".safetensors") for name in names) else summarize_names(names, 3)


def _key(name: str, entry: Entry) -> Key:
    shape = entry.shape if entry.dtype else None
    return Key(name, entry.role.value, dtype_name(entry.dtype), shape, entry.nbytes, len(entry.chunks))


def _stored_once(contents: Contents, names: Iterable[str]) -> list[Entry]:
    return list({contents.entries[name].chunks: contents.entries[name] for name in names}.values())


def _size(contents: Contents, names: Iterable[str]) -> int:
    return sum(entry.nbytes for entry in _stored_once(contents, names))


def _state(contents: Contents, role: Role) -> State:
    names = contents.names(role)
    if role is Role.MODEL:
        shown = set(_modules(names))
    elif role is Role.OPTIMIZER:
        cuts = [cut for name in names if (cut := split_optimizer_key(name))]
        shown = {cut.slot[1:] if cut.table == "state" else "hyperparameters" for cut in cuts} or set(names)
    else:
        depth = 2 if role is Role.PER_RANK else 0
        shown = {str((contents.path_of(name)[depth:] or (name,))[0]) for name in names}
    return State(len(names), _size(contents, names), summarize_names(shown, limit=8))


def _modules(names: Iterable[str]) -> list[str]:
    """``layers.{0..15}`` and ``norm`` for the keys in them."""
    modules = (f"{cut[0]}{cut[1]}" if (cut := split_at_layer(n)) else n.rpartition(".")[0] or n for n in names)
    return fold_names(modules)


def _stage_rows(contents: Contents) -> tuple[str | None, list[StageRow]]:
    def row(index: int | None, rank: int, names: list[str], modules: list[str] | None = None) -> StageRow:
        weights = [name for name in names if contents.entries[name].role is Role.MODEL]
        optimizer = [name for name in names if contents.entries[name].role is Role.OPTIMIZER]
        modules = modules or _modules(map(without_stage_prefix, weights))
        return StageRow(index, rank, modules, _size(contents, weights), _size(contents, optimizer))

    groups: dict[int | None, list[str]] = {}
    if layout := contents.layout:
        for name, entry in contents.entries.items():
            cut = split_optimizer_key(name) if entry.role is Role.OPTIMIZER else None
            owner = layout.owner(cut.parameter if cut else name)
            groups.setdefault(owner.index if owner else None, []).append(name)
        return "layout", [row(s.index, s.rank, groups.get(s.index, []), fold_names(s.modules)) for s in layout.stages]
    prefixed = any(stage_prefix(name) is not None for name in contents.names(Role.MODEL))
    for name, entry in contents.entries.items():
        groups.setdefault(stage_prefix(name) if prefixed else writer_of(entry), []).append(name)
    if not prefixed and (None in groups or len(groups) < 2):
        return None, []
    ranks = sorted(rank for rank in groups if rank is not None)
    return "prefixes" if prefixed else "files", [row(None, rank, groups[rank]) for rank in ranks]
