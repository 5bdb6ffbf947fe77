"""The pipeline schedules of torch, and the number of microbatches that each one accepts."""

# These two are base classes: they do nothing until a CSV file gives them actions.
NEED_A_CSV = ("PipelineScheduleSingle", "PipelineScheduleMulti")
SCHEDULES = (
    "1F1B",
    "GPipe",
    "Interleaved1F1B",
    "LoopedBFS",
    "InterleavedZeroBubble",
    "ZBVZeroBubble",
    "DualPipeV",
    *NEED_A_CSV,
)


def unmet_demand(schedule: str, microbatches: int, pp_degree: int) -> str | None:
    """What ``schedule`` needs that this number of microbatches does not give it, if anything."""
    stages = {"1F1B": pp_degree, "DualPipeV": 2 * pp_degree}.get(schedule, 0)
    if microbatches < stages:
        return f"at least {stages} microbatches, one for each stage"
    rounds = max(1, microbatches // pp_degree)
    if schedule in ("Interleaved1F1B", "InterleavedZeroBubble") and microbatches % rounds:
        return f"microbatches that fill {rounds} equal rounds (a multiple of {pp_degree} always does)"
    return None
