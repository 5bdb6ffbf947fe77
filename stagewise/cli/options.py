"""The arguments that several commands take."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stagewise import tools

if TYPE_CHECKING:
    import torch


Precision = Literal["float32", "bfloat16", "float16"]
CheckpointOrRun = Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint, or a run's folder of steps.")]


Against = Annotated[
    str | None,
    typer.Option(metavar="CONFIG", help="The model to compare with: a job's TOML, or a config.json or its folder."),
]


Dtype = Annotated[
    Precision | None, typer.Option(help="Convert floating-point weights. By default they stay as stored.")
]


def read_reference(against: str | None) -> "tools.ReferenceModel | None":
    if against is None:
        return None
    if against.lower().endswith(".toml"):
        from torchtitan.stagewise.parallel.estimate import job_reference

        return job_reference(against)
    from stagewise.huggingface.model_config import read_model_config

    return tools.ReferenceModel.from_config(read_model_config(against))


def torch_dtype(precision: Precision | None) -> "torch.dtype | None":
    import torch

    return getattr(torch, precision) if precision else None
