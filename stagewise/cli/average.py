"""``stagewise average``: the mean of several checkpoints' weights."""

from typing import Annotated

import typer

from stagewise import tools
from stagewise.cli.options import Dtype, torch_dtype
from stagewise.cli.reports import show_written
from stagewise.cli.terminal import AsJson, errors_as_one_line, print_json, progress_bar


def average(
    steps: Annotated[list[str], typer.Argument(metavar="STEP...", help="Checkpoints of one model, of any layouts.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="A new folder.")],
    dtype: Dtype = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint with the mean of the steps' weights. Integer buffers come from the last step.

    \b
    Examples:
      stagewise average outputs/checkpoint/step-{800,900,1000} --output averaged
    """
    with errors_as_one_line(as_json), progress_bar("Averaging") as progress:
        written = tools.average_checkpoints(steps, output, dtype=torch_dtype(dtype), progress=progress)
    (print_json if as_json else show_written)(written)
