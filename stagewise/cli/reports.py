"""Each command's result, as people read it."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from stagewise.cli.terminal import bar, say, table, text
from stagewise.names import fold_names, format_bytes, summarize_names

if TYPE_CHECKING:
    from stagewise.tools.diff import Comparison
    from stagewise.tools.export import Written
    from stagewise.tools.findings import Finding
    from stagewise.tools.inspect import Overview, RunOverview
    from stagewise.tools.repair import RepairPlan
    from stagewise.tools.verify import Verification
    from torchtitan.stagewise.parallel.estimate import Estimate

_RANK_COLORS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_MOST_ROWS = 20
_MAP_TITLES = {
    "layout": "Stages",
    "prefixes": "Stages, by the prefix of their keys",
    "files": "No stages are recorded. What each rank wrote",
}


def show_checkpoint(overview: "Overview", list_keys: bool) -> None:
    model = overview.details.get("model")
    facts = {
        "step": overview.step,
        "format": f"Stagewise {overview.format_version}" if overview.format_version else "DCP, from elsewhere",
        "model": f"{model.get('name')} {model.get('flavor')}" if isinstance(model, dict) else None,
        "parameters": f"{overview.parameters:,}",
        "size": f"{format_bytes(overview.bytes)} in {_count(overview.files, 'data file')}",
        "dtypes": ", ".join(f"{name} {format_bytes(size)}" for name, size in overview.dtypes.items()) or None,
        "degrees": _degrees(overview.degrees) or None,
    }
    say(text(overview.path, "bold"))
    table(["", ""], [(text(name, "dim"), value) for name, value in facts.items() if value is not None])
    if overview.stages_from:
        _heading(_MAP_TITLES[overview.stages_from])
        _stage_map(overview)
    _ties(overview.ties)
    _heading("State")
    state = [(role, f"{s.entries:,}", format_bytes(s.bytes), s.summary) for role, s in overview.state.items()]
    absent = [] if "optimizer" in overview.state else [("optimizer", 0, "", "none: weights only")]
    table(["kind", ">keys", ">size", "holds"], state + absent)
    if list_keys:
        _heading("Keys")
        rows = [
            (key.name, key.dtype, "" if key.shape is None else list(key.shape), format_bytes(key.bytes), key.shards)
            for key in overview.keys
        ]
        table(["name", "dtype", "shape", ">size", ">shards"], rows)
    if overview.findings:
        say()
        _findings(overview.findings)


def show_run(run: "RunOverview") -> None:
    say(text(run.path, "bold"))
    rows = [
        (
            row.step,
            text(row.health, "green" if row.health == "ok" else "red"),
            "" if row.bytes is None else format_bytes(row.bytes),
            ", ".join(row.state),
            text("<- resume", "bold") if row.step == run.resume else row.problem,
        )
        for row in run.steps
    ]
    table([">step", "health", ">size", "state", ""], rows)
    if run.set_aside:
        say("Set aside:", ", ".join(run.set_aside))
    if run.resume is not None:
        say(f"A resume would take step {run.resume}. Tensors were not read: `stagewise verify` finds changed bytes.")
    elif all(row.health == "unfinished" for row in run.steps):
        say("No step is committed, so the job would start from scratch.")
    else:
        say("A resume would stop with an error.")


def show_verification(result: "Verification") -> None:
    verdict = text("OK", "bold green") if result.ok else text("FAILED", "bold red")
    read = f"{_count(result.tensors, 'tensor')}, {format_bytes(result.bytes_read)} read in {result.seconds:.1f} s"
    say(verdict, f"{result.path}: {read}")
    _findings([*result.findings, *result.warnings])
    if result.checked:
        say(text("checked:", "dim"), "; ".join(result.checked))
    for gap in result.not_checked:
        say(text("not checked:", "yellow"), gap)


def show_comparison(result: "Comparison", how: str) -> None:
    if result.equal:
        say(text("EQUAL", "bold green"), f"{_count(result.compared, 'key')} compared, {how}")
    else:
        say(
            text("DIFFERENT", "bold red"),
            f"{len(result.different):,} of {_count(result.compared, 'common key')} differ",
        )
    worst = sorted(result.different, key=lambda found: -(found.max_abs or float("inf")))
    if worst:
        table(["key", "what", ""], [(found.name, found.kind, found.detail) for found in worst[:_MOST_ROWS]])
    if rest := worst[_MOST_ROWS:]:
        say(f"and {len(rest):,} more, which --json lists:", summarize_names(found.name for found in rest))
    for path, names in ((result.a, result.only_in_a), (result.b, result.only_in_b)):
        if names:
            say(f"only in {path}:", summarize_names(names))
    for reason in dict.fromkeys(result.not_compared.values()):
        names = [name for name, why in result.not_compared.items() if why == reason]
        say(text("not compared:", "yellow"), f"{summarize_names(names)} ({reason})")


def show_repair_plan(plan: "RepairPlan") -> None:
    rows = [(s.stage, s.source, s.old_layers, "->" if s.old_layers else "", s.new_layers, s.kept) for s in plan.stages]
    table([">stage", "from", "layers", "", "become", "names that stay"], rows)
    optimizer = sum(value.role == "optimizer" for value in plan.values.values())
    say(f"{_count(optimizer, 'optimizer key')} follow their weights." if optimizer else "There is no optimizer state.")
    _notes(plan.notes)


def show_written(written: "Written") -> None:
    files = f" in {summarize_names(written.files, limit=4)}" if len(written.files) > 1 else ""
    say(
        text("Wrote", "bold green"),
        f"{written.path}: {_count(written.tensors, 'tensor')}, {format_bytes(written.bytes)}{files}",
    )
    _notes(written.notes)


def show_estimate(estimate: "Estimate") -> None:
    say(text(estimate.model, "bold"), f"with {estimate.parameters:,} parameters in {estimate.dtype}")
    how = [_count(estimate.world_size, "rank"), _degrees(estimate.degrees), estimate.schedule]
    say(", ".join(filter(None, how)))
    _heading("Stages")
    largest = max(stage.weight_bytes for stage in estimate.stages)
    rows = [
        (
            *(stage.index, stage.rank, ", ".join(stage.modules), f"{stage.parameters:,}"),
            *(format_bytes(stage.weight_bytes), bar([(stage.weight_bytes, _color(stage.rank))], largest)),
        )
        for stage in estimate.stages
    ]
    table([">stage", ">rank", "modules", ">parameters", ">weights", ""], rows)
    _ties(estimate.ties)
    _heading("State on each device, before activations and communication buffers")
    memory = [
        (r.rank, r.devices, *map(format_bytes, (r.weight_bytes, r.gradient_bytes, r.optimizer_bytes, r.total_bytes)))
        for r in estimate.ranks
    ]
    table([">pipeline rank", ">devices", ">weights", ">gradients", ">optimizer", ">total"], memory)
    _heading("Checkpoint")
    say(
        f"{format_bytes(estimate.checkpoint_bytes)} a step,",
        f"of which {format_bytes(estimate.weights_checkpoint_bytes)} is weights.",
    )
    if kept := estimate.kept_checkpoints:
        say(
            f"Up to {format_bytes((kept + 1) * estimate.checkpoint_bytes)} on disk: {kept} kept, and one being written."
        )


def _stage_map(overview: "Overview") -> None:
    largest = max(stage.weight_bytes + stage.optimizer_bytes for stage in overview.stages)
    rows, previous = [], None
    for stage in sorted(overview.stages, key=lambda stage: stage.rank):
        color = _color(stage.rank)
        rank = text(stage.rank if stage.rank != previous else "", color)
        picture = bar([(stage.weight_bytes, color), (stage.optimizer_bytes, color)], largest)
        sizes = format_bytes(stage.weight_bytes), format_bytes(stage.optimizer_bytes)
        rows.append((rank, "-" if stage.index is None else stage.index, ", ".join(stage.modules), *sizes, picture))
        previous = stage.rank
    table([">rank", ">stage", "modules", ">weights", ">optimizer", ""], rows)


def _findings(findings: Iterable["Finding"]) -> None:
    for finding in findings:
        say(text("problem:", "red") if finding.certain else text("warning:", "yellow"), finding.message)


def _ties(ties: Iterable[Iterable[str]]) -> None:
    for tie in ties:
        say(text("tied:", "dim"), " = ".join(fold_names(tie)))


def _notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(text("note:", "yellow"), note)


def _heading(title: str) -> None:
    say()
    say(text(title, "bold"))


def _degrees(degrees: Mapping[str, int]) -> str:
    return " x ".join(f"{name} {degree}" for name, degree in degrees.items() if degree != 1)


def _color(rank: int) -> str:
    return _RANK_COLORS[rank % len(_RANK_COLORS)]


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
