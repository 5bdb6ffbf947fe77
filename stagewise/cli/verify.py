"""``stagewise verify``: whether a checkpoint is whole and undamaged."""

import typer

from stagewise import tools
from stagewise.cli.options import Against, CheckpointOrRun, read_reference
from stagewise.cli.reports import plural, show_findings
from stagewise.cli.terminal import FINDING, AsJson, errors_as_one_line, print_json, progress_bar, say, text
from stagewise.names import format_bytes


def verify(path: CheckpointOrRun, against: Against = None, as_json: AsJson = False) -> None:
    """Read every byte: check files, checksums, shard coverage, completeness, NaN and Inf. Exits 1 on a finding.

    A checkpoint from elsewhere has no record of its model, so give --against to prove it complete.

    \b
    Examples:
      stagewise verify outputs/checkpoint/step-100
      stagewise verify old-run/step-500 --against Meta-Llama-3-8B/config.json
      stagewise verify outputs/checkpoint --json
    """
    with errors_as_one_line(as_json):
        run, reference = tools.find_run(path), read_reference(against)
        if run:
            ok = _verify_run(run, reference, as_json)
        else:
            with progress_bar("Verifying") as progress:
                result = tools.verify_checkpoint(path, reference, progress)
            (print_json if as_json else show_verification)(result)
            ok = result.ok
    raise typer.Exit(0 if ok else FINDING)


def _verify_run(run: "tools.RunFolder", reference: "tools.ReferenceModel | None", as_json: bool) -> bool:
    """Each step is shown as soon as it is done, and the bar is down meanwhile."""
    results: list[tools.Verification] = []
    removed: list[int] = []
    steps = tools.verify_steps(run, reference, lambda done, total: progress(done, total))
    while True:
        with progress_bar("Verifying") as progress:
            step, result = next(steps, (None, None))
        if step is None:
            break
        if not as_json:
            _show_step(step, result, is_first=not (results or removed))
        if result:
            results.append(result)
        else:
            removed.append(step)
    ok = all(result.ok for result in results)
    if as_json:
        print_json({"path": str(run.store), "ok": ok, "steps": results, "removed": removed})
    return ok


def _show_step(step: int, result: "tools.Verification | None", is_first: bool) -> None:
    if not is_first:
        say()
    if result:
        show_verification(result)
    else:
        say(f"Step {step} was removed while it was read.")


def show_verification(result: "tools.Verification") -> None:
    verdict = text("OK", "bold green") if result.ok else text("FAILED", "bold red")
    read = f"{plural(result.tensors, 'tensor')}, {format_bytes(result.bytes_read)} read in {result.seconds:.1f} s"
    say(verdict, f"{result.path}: {read}")
    show_findings([*result.findings, *result.warnings])
    if result.checked:
        say(text("checked:", "dim"), "; ".join(result.checked))
    for gap in result.not_checked:
        say(text("not checked:", "yellow"), gap)
