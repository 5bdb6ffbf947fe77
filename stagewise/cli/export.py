"""``stagewise export``: a checkpoint as a Hugging Face model or one ``torch.save`` file."""

import re
from typing import Annotated, Literal

import typer

from stagewise import tools
from stagewise.cli.options import Dtype, torch_dtype
from stagewise.cli.reports import show_written
from stagewise.cli.terminal import AsJson, errors_as_one_line, print_json, progress_bar
from stagewise.errors import ConfigError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
Format = Literal["hf", "torch"]


def export(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder, or a new file that ends in .pt.")],
    form: Annotated[Format | None, typer.Option("--format", help="By default, OUT's ending decides.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold the adapter into its base model.")] = False,
    dtype: Dtype = None,
    config: Annotated[
        str | None, typer.Option(help="A job's TOML or a config.json, if the checkpoint does not record its model.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A path or Hub name, if not the recorded tokenizer.")] = None,
    shard_size: Annotated[str | None, typer.Option(metavar="SIZE", help="The largest shard.  [default: 5GB]")] = None,
    all_state: Annotated[
        bool, typer.Option("--all-state", help="Put all state in the file, not only weights.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint's weights as a Hugging Face model, with config and tokenizer, or as one torch.save file.

    \b
    Examples:
      stagewise export outputs/checkpoint/step-100 my-model --dtype bfloat16
      stagewise export outputs/lora/step-100 my-model --merge
      stagewise export old-run/step-500 my-model --config train_configs/llama3_8b.toml
      stagewise export outputs/checkpoint/step-100 weights.pt
    """
    with errors_as_one_line(as_json), progress_bar("Exporting") as progress:
        if form == "torch" or (form is None and out.endswith(tools.TORCH_SUFFIXES)):
            if merge or config or tokenizer or shard_size:
                raise ConfigError("--merge, --config, --tokenizer and --shard-size are for Hugging Face's format only.")
            roles = list(tools.Role) if all_state else [tools.Role.MODEL]
            written = tools.export_to_file(path, out, dtype=torch_dtype(dtype), roles=roles, progress=progress)
        elif all_state:
            raise ConfigError("Hugging Face's format holds weights only. For --all-state, end OUT with .pt.")
        else:
            shard_bytes = _size(shard_size or "5GB")
            with tools.open_step(path) as stored:
                tools.unused_folder(out, stored.store)
                convert = tools.export_pretrained
                if not tools.has_transformers_names(stored, config):
                    from torchtitan.stagewise.convert.to_hf import export_to_hf as convert
            written = convert(
                path,
                out,
                merge=merge,
                dtype=torch_dtype(dtype),
                config=config,
                tokenizer=tokenizer,
                shard_bytes=shard_bytes,
                progress=progress,
            )
    (print_json if as_json else show_written)(written)


def _size(written: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?((?:[kmg]i?)?)b?", written.strip().lower())
    if not found or not float(found[1]):
        raise ConfigError(f"--shard-size takes a size such as 500MB or 5GB, not {written!r}.")
    return int(float(found[1]) * _UNITS[found[2]])
