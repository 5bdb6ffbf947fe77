"""Choosing the step to resume: the newest that verifies on every rank, and never a silent fresh start."""

import logging
import time
from collections.abc import Callable

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.load.loader import LoadReport
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.storage import store
from stagewise.errors import CheckpointNotFoundError, CorruptCheckpointError

logger = logging.getLogger("stagewise")

_MOST_REMOVED_STEPS = 3


def resume_newest(
    collectives: Collectives,
    folder: RunFolder,
    wanted: int | None,
    load_step: Callable[[int], LoadReport],
    writable: bool,
) -> LoadReport | None:
    """Only damage leads to an older step. A storage failure or another model's checkpoint stops the job."""
    for _ in range(_MOST_REMOVED_STEPS if wanted is None else 0):
        try:
            return _resume_listed(collectives, folder, None, load_step, writable)
        except CheckpointNotFoundError as error:  # Beside a running job. It deletes a step only once it has a newer.
            logger.warning("Looking for the newest step again: %s", error)
    return _resume_listed(collectives, folder, wanted, load_step, writable)


def has_rolled_back(collectives: Collectives, folder: RunFolder, step: int) -> bool:
    """Whether the run's newest step was saved after a rollback to ``step``."""
    if collectives.on_coordinator("listing the steps", folder.newest_provenance).get("rolled_back_to") != step:
        return False
    if collectives.is_coordinator:
        logger.warning(
            "The run was already rolled back to step %d, so it goes on from its newest step. "
            "To roll back to it again, move the later steps out of %s.",
            *(step, folder.store),
        )
    return True


def _resume_listed(
    collectives: Collectives,
    folder: RunFolder,
    wanted: int | None,
    load_step: Callable[[int], LoadReport],
    writable: bool,
) -> LoadReport | None:
    steps = collectives.on_coordinator("listing the steps", folder.steps)
    if wanted is not None and wanted not in steps:
        choices = f"It has steps {', '.join(map(str, steps[-10:]))}." if steps else "It has no checkpoint at all."
        raise CheckpointNotFoundError(f"{folder.store} has no committed step {wanted}. {choices}")
    damaged: dict[int, CorruptCheckpointError] = {}
    for step in reversed(steps) if wanted is None else [wanted]:
        try:
            report = _load_with_retry(load_step, step)
        except CorruptCheckpointError as error:
            if wanted is not None:
                raise CorruptCheckpointError(
                    f"{error} Step {step} was asked for by number, so no other was tried."
                ) from None
            logger.error("Step %d is DAMAGED and cannot be resumed: %s", step, error)
            damaged[step] = error
            continue
        # Only now: had damaged steps been moved first and none loaded, the next launch would start from scratch.
        if writable:
            _set_aside_later_steps(
                collectives, folder, {n: "damaged" if n in damaged else "abandoned" for n in steps if n > step}
            )
        return report
    if damaged:
        reasons = "".join(f"\n  step {step}: {error}" for step, error in damaged.items())
        raise CorruptCheckpointError(
            f"no checkpoint in {folder.store} can be loaded:{reasons}\n"
            "Nothing was changed. Restore one from a copy or, to start again from scratch, choose another folder."
        )
    collectives.on_coordinator("listing the steps", folder.require_no_trace_of_steps)
    return None


def _load_with_retry(load_step: Callable[[int], LoadReport], step: int) -> LoadReport:
    """A network file system may once answer with a short read or a missing file. Damage shows both times."""
    try:
        return load_step(step)
    except CorruptCheckpointError as error:
        logger.warning("Reading step %d once more: %s", step, error)
    time.sleep(store.RETRY_DELAYS[0])
    return load_step(step)


def _set_aside_later_steps(collectives: Collectives, folder: RunFolder, reasons: dict[int, str]) -> None:
    if reasons:
        places = collectives.on_coordinator(
            "setting steps aside", lambda: {step: str(folder.set_aside(step, why)) for step, why in reasons.items()}
        )
        for step, place in places.items():
            logger.warning(
                "Step %d is %s, and was moved to %s. Delete it when you no longer need it.", step, reasons[step], place
            )
