"""The commands that only read: ``inspect``, ``verify`` and ``diff``."""

from typing import TYPE_CHECKING, Annotated

import typer

from stagewise.cli import reports
from stagewise.cli.terminal import FINDING, AsJson, errors_as_one_line, print_json, progress_bar, say

if TYPE_CHECKING:
    from stagewise.tools.reference import Reference

CheckpointOrRun = Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint, or a run's folder of steps.")]
Against = Annotated[
    str | None,
    typer.Option(metavar="CONFIG", help="The model to compare with: a job's TOML, or a config.json or its folder."),
]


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
    from stagewise.tools.inspect import inspect_checkpoint, inspect_run
    from stagewise.tools.paths import find_run

    with errors_as_one_line(as_json):
        if run := find_run(path):
            (print_json if as_json else reports.show_run)(inspect_run(run))
        elif as_json:
            print_json(inspect_checkpoint(path))
        else:
            reports.show_checkpoint(inspect_checkpoint(path), keys)


def verify(path: CheckpointOrRun, against: Against = None, as_json: AsJson = False) -> None:
    """Read every byte: check files, checksums, shard coverage, completeness, NaN and Inf. Exits 1 on a finding.

    A checkpoint from elsewhere has no record of its model, so give --against to prove it complete.

    \b
    Examples:
      stagewise verify outputs/checkpoint/step-100
      stagewise verify old-run/step-500 --against Meta-Llama-3-8B/config.json
      stagewise verify outputs/checkpoint --json
    """
    from stagewise.tools.paths import find_run
    from stagewise.tools.verify import verify_checkpoint

    results = []
    with errors_as_one_line(as_json):
        run, reference = find_run(path), read_reference(against)
        steps = [run.step(step) for step in run.steps() or run.step_folders()] if run else [path]
        for step in steps:
            with progress_bar("Verifying") as progress:
                results.append(verify_checkpoint(step, reference, progress))
            if not as_json:
                if len(results) > 1:
                    say()
                reports.show_verification(results[-1])
    ok = all(result.ok for result in results)
    if as_json:
        print_json({"path": str(run.store), "ok": ok, "steps": results} if run else results[0])
    raise typer.Exit(0 if ok else FINDING)


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, of any layout.")],
    rtol: Annotated[float | None, typer.Option(help="Allow a gap of this much of B's value.")] = None,
    atol: Annotated[float | None, typer.Option(help="Allow a gap of this size.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="A shell pattern, a module, or model, optimizer or extra. Repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two checkpoints tensor by tensor: bit for bit, or within a tolerance. Exits 1 if they differ.

    \b
    Examples:
      stagewise diff unbroken/checkpoint/step-20 resumed/checkpoint/step-20
      stagewise diff pp2/step-20 pp4/step-20 --only model --rtol 1e-4 --atol 1e-6
      stagewise diff step-10 step-20 --only 'layers.*.attention' --only norm
    """
    from stagewise.tools.diff import Tolerance, diff_checkpoints

    tolerance = None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)
    with errors_as_one_line(as_json), progress_bar("Comparing") as progress:
        result = diff_checkpoints(a, b, tolerance=tolerance, only=only or (), progress=progress)
    if as_json:
        print_json(result)
    else:
        reports.show_comparison(result, "within the tolerance" if tolerance else "bit for bit")
    raise typer.Exit(0 if result.equal else FINDING)


def read_reference(against: str | None) -> "Reference | None":
    if against is None:
        return None
    if against.lower().endswith(".toml"):
        from torchtitan.stagewise.parallel.estimate import job_reference

        return job_reference(against)
    from stagewise.tools.model_config import read_model_config
    from stagewise.tools.reference import Reference

    return Reference.from_config(read_model_config(against))
