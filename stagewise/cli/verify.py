"""``stagewise verify``: whether a checkpoint is whole and undamaged."""

from typing import TYPE_CHECKING

import typer

from stagewise.cli.options import Against, CheckpointOrRun, read_reference
from stagewise.cli.reports import plural, show_findings
from stagewise.cli.terminal import FINDING, AsJson, errors_as_one_line, print_json, progress_bar, say, text
from stagewise.names import format_bytes

if TYPE_CHECKING:
    from stagewise.tools.verify import Verification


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
                show_verification(results[-1])
    ok = all(result.ok for result in results)
    if as_json:
        print_json({"path": str(run.store), "ok": ok, "steps": results} if run else results[0])
    raise typer.Exit(0 if ok else FINDING)


def show_verification(result: "Verification") -> None:
    verdict = text("OK", "bold green") if result.ok else text("FAILED", "bold red")
    read = f"{plural(result.tensors, 'tensor')}, {format_bytes(result.bytes_read)} read in {result.seconds:.1f} s"
    say(verdict, f"{result.path}: {read}")
    show_findings([*result.findings, *result.warnings])
    if result.checked:
        say(text("checked:", "dim"), "; ".join(result.checked))
    for gap in result.not_checked:
        say(text("not checked:", "yellow"), gap)
