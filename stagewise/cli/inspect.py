"""``stagewise inspect``: what a checkpoint or a run holds."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from stagewise import tools
from stagewise.cli.options import CheckpointOrRun
from stagewise.cli.reports import format_degrees, plural, rank_color, show_findings, show_heading, show_ties
from stagewise.cli.terminal import AsJson, bar, errors_as_one_line, print_json, say, table, text
from stagewise.names import format_bytes

_MAP_TITLES = {
    "layout": "Stages",
    "prefixes": "Stages, by the prefix of their keys",
    "files": "No stages are recorded. What each rank wrote",
}


def inspect(
    path: CheckpointOrRun,
    keys: Annotated[bool, typer.Option("--keys", help="List every key with its dtype, shape and size.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint's step, size, stages, ties and state, or the steps of a run. No tensor is read.

    \b
    Examples:
      stagewise inspect outputs/checkpoint
      stagewise inspect s3://bucket/run/checkpoint/step-100 --keys
    """
    with errors_as_one_line(as_json):
        if run := tools.find_run(path):
            (print_json if as_json else show_run)(tools.inspect_run(run))
        elif as_json:
            print_json(tools.inspect_checkpoint(path))
        else:
            show_checkpoint(tools.inspect_checkpoint(path), keys)


def show_checkpoint(overview: "tools.Overview", list_keys: bool) -> None:
    model = overview.details.get("model")
    facts = {
        "step": overview.step,
        "format": f"Stagewise {overview.format_version}" if overview.format_version else "DCP, from elsewhere",
        "model": f"{model.get('name')} {model.get('flavor')}" if isinstance(model, dict) else None,
        "parameters": f"{overview.parameters:,}",
        "size": f"{format_bytes(overview.bytes)} in {plural(overview.files, 'data file')}",
        "dtypes": ", ".join(f"{name} {format_bytes(size)}" for name, size in overview.dtypes.items()) or None,
        "degrees": format_degrees(overview.degrees) or None,
        "metrics": _format_metrics(overview.metrics) or None,
        **_format_provenance(overview.provenance),
    }
    say(text(overview.path, "bold"))
    table(["", ""], [(text(name, "dim"), value) for name, value in facts.items() if value is not None])
    if overview.stages_from:
        show_heading(_MAP_TITLES[overview.stages_from])
        _stage_map(overview)
    show_ties(overview.ties)
    show_heading("State")
    state = [(role, f"{s.entries:,}", format_bytes(s.bytes), s.summary) for role, s in overview.state.items()]
    absent = [] if "optimizer" in overview.state else [("optimizer", 0, "", "none: weights only")]
    table(["kind", ">keys", ">size", "holds"], state + absent)
    if list_keys:
        show_heading("Keys")
        rows = [
            (key.name, key.dtype, "" if key.shape is None else list(key.shape), format_bytes(key.bytes), key.shards)
            for key in overview.keys
        ]
        table(["name", "dtype", "shape", ">size", ">shards"], rows)
    if overview.findings:
        say()
        show_findings(overview.findings)


def show_run(run: "tools.RunOverview") -> None:
    say(text(run.path, "bold"))
    with_metrics, with_reasons = any(row.metrics for row in run.steps), any(row.kept_for for row in run.steps)
    rows = [
        (
            row.step,
            text(row.health, "green" if row.health == "ok" else "red"),
            "" if row.bytes is None else format_bytes(row.bytes),
            ", ".join(row.state),
            *([_format_metrics(row.metrics)] if with_metrics else []),
            *([", ".join(row.kept_for)] if with_reasons else []),
            text(f"<- resume {row.problem}", "bold") if row.step == run.resume else row.problem,
        )
        for row in run.steps
    ]
    table([">step", "health", ">size", "state", *["metrics"] * with_metrics, *["kept as"] * with_reasons, ""], rows)
    for name, content in run.not_steps.items():
        say(f"No checkpoint in {name}, only {content}.")
    if run.set_aside:
        say("Set aside:", ", ".join(run.set_aside))
    if run.resume is not None:
        say(f"A resume would take step {run.resume}. Tensors were not read: `stagewise verify` finds changed bytes.")
    elif not run.not_steps and all(row.health == "unfinished" for row in run.steps):
        say("No step is committed, so the job would start from scratch.")
    else:
        say("A resume would stop with an error.")


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in metrics.items())


def _format_provenance(provenance: Mapping[str, Any]) -> dict[str, str]:
    facts = {}
    if when := provenance.get("written_at"):
        facts["written"] = f"{when}, by Stagewise {provenance.get('stagewise')} on torch {provenance.get('torch')}"
    if isinstance(source := provenance.get("loaded_from"), dict):
        facts["loaded from"] = str(source.get("path"))
    if isinstance(sources := provenance.get("average_of"), list):
        facts["average of"] = ", ".join(str(each.get("path")) for each in sources if isinstance(each, dict))
    return facts


def _stage_map(overview: "tools.Overview") -> None:
    largest = max(stage.weight_bytes + stage.optimizer_bytes for stage in overview.stages)
    rows, previous = [], None
    for stage in sorted(overview.stages, key=lambda stage: stage.rank):
        color = rank_color(stage.rank)
        rank = text(stage.rank if stage.rank != previous else "", color)
        picture = bar([(stage.weight_bytes, color), (stage.optimizer_bytes, color)], largest)
        sizes = format_bytes(stage.weight_bytes), format_bytes(stage.optimizer_bytes)
        rows.append((rank, "-" if stage.index is None else stage.index, ", ".join(stage.modules), *sizes, picture))
        previous = stage.rank
    table([">rank", ">stage", "modules", ">weights", ">optimizer", ""], rows)
