"""What the restart of a job must not repeat: an exclusion that has done its work, and a divergence.

A scheduler or torchrun restarts a job with the config of its first launch. The TOML trainer and the plug-in for
torchtitan both decide here what that config means the second time.
"""

import contextlib
import json
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import xxhash

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.load.loader import LoadReport
from stagewise.checkpoint.run.checkpointer import Checkpointer
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import ConfigError, NonFiniteError, StagewiseError, StorageError

logger = logging.getLogger("stagewise")

_LOADED_IN_PLACE = frozenset({"model", "optimizer"})
_DIVERGED_FILE = ".stagewise-diverged.json"


def resume_job(
    checkpointer: Checkpointer, step: int | None, exclude: Collection[str], *, saves: bool
) -> tuple[LoadReport | None, set[str]]:
    """Resume a job whose config may name a step and state to exclude. Each of the two takes effect once.

    The job records ``exclude`` in the ``details`` of each save, as ``config.checkpoint.exclude_from_loading``. A step
    that was saved under an exclusion already holds the state that started afresh, so that state is loaded.

    Args:
        step: The step to roll back to. It is loaded without all of ``exclude``, whatever it records.
        exclude: Names of torchtitan's states, such as "optimizer" or "dataloader".
        saves: A job that saves nothing makes no progress to keep, so all of ``exclude`` applies to each launch.

    Returns:
        The report, and the names that are excluded this time. The caller applies the rest of the report's state.
    """
    excluded = set(exclude)
    report = checkpointer.resume(step, exclude=excluded & _LOADED_IN_PLACE, once=True, require_optimizer=False)
    if report is None or not saves:
        return report, excluded
    applied_before = set() if report.step == step else excluded & _recorded_exclusions(report.details)
    excluded -= applied_before
    if "train_state" in excluded and report.step:
        raise ConfigError(
            f"excluding train_state would count from step 0 again, over the checkpoints in {checkpointer.folder.store}."
            f" To start a new run from that state, give {report.path} as initial_load_path, and use another folder."
        )
    if applied_before & _LOADED_IN_PLACE:  # Only the first load could tell which step it is, and what that records.
        chosen = report.step
        report = checkpointer.resume(step, exclude=excluded & _LOADED_IN_PLACE, once=True, require_optimizer=False)
        if report is None or report.step != chosen:
            raise StagewiseError(f"step {chosen} could be loaded only in part. Launch again to resume an earlier one.")
    if applied_before:
        logger.info(
            "exclude_from_loading applied before step %d was saved, so this launch loads %s. To exclude that again, "
            "name the step as load_step.",
            *(report.step, ", ".join(sorted(applied_before))),
        )
    return report, excluded


def _recorded_exclusions(details: Mapping[str, Any]) -> set[str]:
    return set(details.get("config", {}).get("checkpoint", {}).get("exclude_from_loading", ()))


class DivergenceRecord:
    """Keeps the restarts of a job that has diverged from doing so again. Every rank makes the same calls.

    Args:
        folder: Where a divergence is recorded. It must outlast a restart.
        config: The job's settings as JSON data. A launch with other settings is a new attempt, and may start.
    """

    def __init__(self, folder: PathLike | Store, config: Any) -> None:
        self._store = open_store(folder)
        self._config = xxhash.xxh3_64_hexdigest(json.dumps(config, sort_keys=True).encode())
        self._ranks = Collectives()  # Not a Checkpointer's group, which a background save may be using.

    def refuse_repeat(self, step: int) -> None:
        """Raise if these settings have diverged after ``step``, from which the job is about to go on."""
        record = self._ranks.on_coordinator("looking for an earlier divergence", self._read)
        if record.get("config") == self._config and step < record["step"]:
            raise NonFiniteError(
                f"with these settings, the run diverged at step {record['step']}, and would do so again. Change one, "
                f"such as the learning rate. To try the same ones anyway, delete {self._store}/{_DIVERGED_FILE}."
            )

    @contextlib.contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Record a ``NonFiniteError`` on its way out of the block. It must be raised on all ranks."""
        try:
            yield
        except NonFiniteError:
            self._ranks.on_coordinator("recording the divergence", lambda: self._write(step))
            raise

    def _read(self) -> dict[str, Any]:
        try:
            return json.loads(self._store.read(_DIVERGED_FILE) or b"{}")
        except ValueError:  # A kill cut the record short, so the next divergence writes it again.
            return {}

    def _write(self, step: int) -> None:
        try:
            self._store.make()
            self._store.put(_DIVERGED_FILE, json.dumps({"step": step, "config": self._config}).encode())
        except StorageError as error:
            logger.error("The divergence was not recorded, so a restart will repeat it: %s", error)
