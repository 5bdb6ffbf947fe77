"""``stagewise diff``: how two checkpoints differ."""

from typing import Annotated

import typer

from stagewise import tools
from stagewise.cli.reports import plural
from stagewise.cli.terminal import FINDING, AsJson, errors_as_one_line, print_json, progress_bar, say, table, text
from stagewise.names import summarize_names

_MOST_ROWS = 20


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
    tolerance = None if rtol is None and atol is None else tools.Tolerance(rtol or 0.0, atol or 0.0)
    with errors_as_one_line(as_json), progress_bar("Comparing") as progress:
        result = tools.diff_checkpoints(a, b, tolerance=tolerance, only=only or (), progress=progress)
    if as_json:
        print_json(result)
    else:
        show_comparison(result, "within the tolerance" if tolerance else "bit for bit")
    raise typer.Exit(0 if result.equal else FINDING)


def show_comparison(result: "tools.Comparison", how: str) -> None:
    if result.equal:
        say(text("EQUAL", "bold green"), f"{plural(result.compared, 'key')} compared, {how}")
    else:
        say(
            text("DIFFERENT", "bold red"),
            f"{len(result.different):,} of {plural(result.compared, 'common key')} differ",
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
