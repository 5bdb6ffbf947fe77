"""``stagewise repair``: one checkpoint from stages that were each numbered from 0."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stagewise import tools
from stagewise.cli.options import Against, read_reference
from stagewise.cli.reports import (
    plural,
    show_notes,
    show_written,
)
from stagewise.cli.terminal import AsJson, errors_as_one_line, print_json, progress_bar, say, table
from stagewise.errors import ConfigError

if TYPE_CHECKING:
    from stagewise.tools.repair import RepairOptions, RepairPlan
    from stagewise.tools.repair.saved_stages import RepairInput


Placement = Literal["loop", "v"]


def repair(
    paths: Annotated[list[str], typer.Argument(metavar="PATH... OUT", help="A folder or each stage's file, then OUT.")],
    order: Annotated[str, typer.Option(metavar="A,B,...", help="The stages from first to last.")] = "",
    placement: Annotated[Placement | None, typer.Option(help="How several stages were dealt to each rank.")] = None,
    stages_per_rank: Annotated[int, typer.Option(min=1, help="Cut each rank's layers into this many stages.")] = 1,
    layers: Annotated[str, typer.Option(metavar="N,N,...", help="Those stages' layer counts, if uneven.")] = "",
    take: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN=STAGE", help="Whose copy counts where they differ. Repeatable.")
    ] = None,
    drop: Annotated[list[str] | None, typer.Option(metavar="STAGE", help="Leave out a replica. Repeatable.")] = None,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Leave out all other state.")] = False,
    against: Against = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the mapping and stop. OUT may be left out.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a new checkpoint under the unsplit model's names, optimizer state included. The input is never changed.

    It takes a checkpoint whose keys have PP0_, PP1_ prefixes, one torch.save file for each stage, or a rescue folder.
    Tensors that were lost cannot be brought back: it names them and exits 1.

    \b
    Examples:
      stagewise repair old-run/step-500 repaired --dry-run
      stagewise repair old-run/step-500 repaired --stages-per-rank 2 --against config.json
      stagewise repair front.pt back.pt repaired --order front.pt,back.pt
      stagewise repair outputs/checkpoint/step_500.rescue outputs/checkpoint/step-500
    """
    from stagewise.checkpoint.storage import open_store
    from stagewise.checkpoint.storage.files import is_file
    from stagewise.tools.repair import RepairOptions, open_input, write_repair

    with errors_as_one_line(as_json):
        no_out = len(paths) == 1 or (dry_run and is_file(open_store(paths[-1])))
        if no_out and not dry_run:
            raise ConfigError("OUT is missing. Name a new folder for the repaired checkpoint, or pass --dry-run.")
        inputs = paths if no_out else paths[:-1]
        reference = read_reference(against)
        options = RepairOptions(
            _words(order),
            placement,
            stages_per_rank,
            _counts(layers),
            drop or (),
            _pairs(take),
            weights_only,
            reference,
        )
        with open_input(inputs, reference) as source:
            out = None if no_out else tools.unused_folder(paths[-1], *map(open_store, inputs))
            plan, written = _plan_or_ask(source, options, as_json), None
            if not as_json:
                show_repair_plan(plan)
            if out and not dry_run:
                with progress_bar("Writing") as progress:
                    written = write_repair(plan, out, progress)
    if as_json:
        print_json({"stages": plan.stages, "renamed": plan.renamed, "notes": plan.notes, "written": written})
    elif written:
        show_written(written)
    else:
        say("Dry run: nothing was written.")


def show_repair_plan(plan: "RepairPlan") -> None:
    rows = [(s.stage, s.source, s.old_layers, "->" if s.old_layers else "", s.new_layers, s.kept) for s in plan.stages]
    table([">stage", "from", "layers", "", "become", "names that stay"], rows)
    optimizer = sum(value.role == "optimizer" for value in plan.values.values())
    say(f"{plural(optimizer, 'optimizer key')} follow their weights." if optimizer else "There is no optimizer state.")
    show_notes(plan.notes)


def _plan_or_ask(source: "RepairInput", options: "RepairOptions", as_json: bool) -> "RepairPlan":
    from stagewise.tools.repair import plan_repair
    from stagewise.tools.repair.stage_order import AmbiguousOrderError

    try:
        return plan_repair(source, options)
    except AmbiguousOrderError as doubt:
        if as_json or not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise
        say(doubt.reason, "The stages are:", ", ".join(doubt.labels))
        answer = typer.prompt("Their order from first to last, with commas")
        return plan_repair(source, dataclasses.replace(options, order=_words(answer)))


def _words(listed: str) -> list[str]:
    return [word.strip() for word in listed.split(",") if word.strip()]


def _counts(listed: str) -> list[int]:
    if not all(word.isdecimal() for word in _words(listed)):
        raise ConfigError(f"--layers takes counts with commas, such as 3,2,2,2, not {listed!r}.")
    return [int(word) for word in _words(listed)]


def _pairs(listed: list[str] | None) -> dict[str, str]:
    if wrong := [pair for pair in listed or () if "=" not in pair]:
        raise ConfigError(f"--take takes a pattern and a stage, such as 'lm_head=PP1', not {wrong[0]!r}.")
    return {pattern: stage for pattern, _, stage in (pair.rpartition("=") for pair in listed or ())}
