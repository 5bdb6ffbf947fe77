"""``stagewise import``: a checkpoint from a Hugging Face model."""

from typing import Annotated

import typer

from stagewise.cli.options import Dtype, torch_dtype
from stagewise.cli.reports import show_written
from stagewise.cli.terminal import AsJson, errors_as_one_line, print_json, progress_bar


def import_model(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, or a folder.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder.")],
    dtype: Dtype = None,
    as_json: AsJson = False,
) -> None:
    """Make a checkpoint of a Llama, Mistral or Qwen3 model, for checkpoint.initial_load_path under any layout.

    \b
    Examples:
      stagewise import HuggingFaceTB/SmolLM2-135M-Instruct pretrained
      stagewise import ./Meta-Llama-3-8B s3://bucket/llama3-8b
    """
    with errors_as_one_line(as_json), progress_bar("Importing") as progress:
        from torchtitan.stagewise.convert.from_hf import import_from_hf

        written = import_from_hf(model, out, dtype=torch_dtype(dtype), progress=progress)
    (print_json if as_json else show_written)(written)
