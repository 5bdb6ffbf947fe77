"""The ``stagewise`` command: arguments and rendering. Torch is imported only once a command runs."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from stagewise.cli import average, diff, export, import_model, inspect, plan, repair, verify
from stagewise.cli.terminal import STORAGE_FAILURE, say, text

app = typer.Typer(
    name="stagewise",
    help="Inspect, verify, repair and convert PyTorch distributed checkpoints, with no GPU and no process group.\n\n"
    "Paths may be fsspec URLs. The exit status is 0 when all is well, 1 on a finding or a failure of storage, "
    "and 2 on wrong use.",
    epilog="\b\nExamples:\n"
    "  stagewise inspect outputs/checkpoint\n"
    "  stagewise verify outputs/checkpoint/step-100 --against config.json\n"
    "  stagewise export outputs/checkpoint/step-100 my-model",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("inspect", short_help="Show what a checkpoint or a run's folder holds.")(inspect.inspect)
app.command("verify", short_help="Check that a checkpoint is whole and undamaged.")(verify.verify)
app.command("diff", short_help="Compare two checkpoints of any layouts.")(diff.diff)
app.command("repair", short_help="Join stages that were each numbered from 0.")(repair.repair)
app.command("average", short_help="Write the mean of several steps' weights.")(average.average)
app.command("export", short_help="Write a Hugging Face model or one torch.save file.")(export.export)
app.command("import", short_help="Make a checkpoint of a Hugging Face model.")(import_model.import_model)
app.command(
    "plan",
    short_help="Show a job's stages, memory and checkpoint size.",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(plan.plan)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # The work is I/O and single passes over small slabs, which torch's spinning threads only slow down.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        app(args=arguments, prog_name="stagewise")
    except OSError as error:  # Such as a full disk under the report itself.
        say(text("error:", "bold red"), str(error), stderr=True)
        sys.exit(STORAGE_FAILURE)
    finally:
        _drop_unwritable_output()
    sys.exit(0)


def _drop_unwritable_output() -> None:
    """Python flushes once more as it ends, and a failure then would make the status 120."""
    try:
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
