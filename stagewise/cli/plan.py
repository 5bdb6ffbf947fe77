"""``stagewise plan``: a job's stages, memory and checkpoint size."""

from typing import TYPE_CHECKING, Annotated

import typer

from stagewise.cli.reports import format_degrees, plural, rank_color, show_heading, show_ties
from stagewise.cli.terminal import AsJson, bar, errors_as_one_line, print_json, say, table, text
from stagewise.names import format_bytes

if TYPE_CHECKING:
    from torchtitan.stagewise.parallel.estimate import Estimate


def plan(
    context: typer.Context,
    config: Annotated[str, typer.Argument(metavar="CONFIG [--section.key value]...", help="A job's TOML file.")],
    ranks: Annotated[int | None, typer.Option(min=1, help="All ranks. By default, the fewest that run it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's stages and their share of the time, each rank's peak memory, and the size of its checkpoints.

    \b
    Examples:
      stagewise plan train_configs/llama3_8b.toml
      stagewise plan train_configs/llama3_70b.toml --ranks 512 --model.flavor 405B
    """
    with errors_as_one_line(as_json):
        from torchtitan.stagewise.parallel.estimate import estimate_job

        estimate = estimate_job(config, context.args, ranks)
    (print_json if as_json else show_estimate)(estimate)


def show_estimate(estimate: "Estimate") -> None:
    precision = f" in {estimate.dtype}"
    if estimate.frozen_dtype:
        precision = (
            f": {estimate.trained_parameters:,} train{precision}, and the rest are frozen in {estimate.frozen_dtype}"
        )
    say(text(estimate.model, "bold"), f"with {estimate.parameters:,} parameters{precision}")
    how = [plural(estimate.world_size, "rank"), format_degrees(estimate.degrees), estimate.schedule]
    say(", ".join(filter(None, how)))
    show_heading("Stages")
    slowest = round(100 * max(stage.time_share for stage in estimate.stages))
    rows = []
    for stage in estimate.stages:
        size = f"{stage.parameters:,}", format_bytes(stage.weight_bytes)
        time = f"{stage.time_share:.0%}", bar([(round(100 * stage.time_share), rank_color(stage.rank))], slowest)
        rows.append((stage.index, stage.rank, ", ".join(stage.modules), *size, *time))
    table([">stage", ">rank", "modules", ">parameters", ">weights", ">time", ""], rows)
    if estimate.schedule:
        say(f"Expected bubble: the ranks wait for each other for {estimate.bubble:.0%} of a step.")
    show_ties(estimate.ties)
    show_heading("Memory on each device")
    memory = []
    for rank in estimate.ranks:
        state = map(format_bytes, (rank.weight_bytes, rank.gradient_bytes, rank.optimizer_bytes))
        traced = [
            "unknown" if size is None else format_bytes(size) for size in (rank.activation_bytes, rank.peak_bytes)
        ]
        memory.append((rank.rank, rank.devices, *state, rank.microbatches_in_flight, *traced))
    table([">rank", ">devices", ">weights", ">gradients", ">optimizer", ">in flight", ">activations", ">peak"], memory)
    show_heading("Checkpoint")
    say(
        f"{format_bytes(estimate.checkpoint_bytes)} a step,",
        f"of which {format_bytes(estimate.weights_checkpoint_bytes)} is weights.",
    )
    if estimate.disk_bytes:
        say(
            f"Up to {format_bytes(estimate.disk_bytes)} on disk:",
            f"{estimate.kept_checkpoints} kept, and one being written.",
        )
