"""What a run settles at its start about how its data is read, and keeps through every resume."""

import json
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from stagewise import StagewiseError, open_checkpoint
from torchtitan.stagewise.config.schema import JobConfig, run_folder
from torchtitan.stagewise.data import hub
from torchtitan.stagewise.data.child_process import once_per_launch
from torchtitan.stagewise.data.disk_cache import cache_root, digest
from torchtitan.stagewise.data.sources import hub_repositories

STATE_VERSION = 2


@dataclass(frozen=True)
class Reading:
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each data set on the Hub. It is empty for a position of version 1, which recorded none."""

    repeats_markers: bool = False
    """A position of version 1 counts a BOS and an EOS around every document, even one that has its own."""

    def state(self) -> dict[str, Any]:
        """A run keeps the version of position that it started with."""
        version = 1 if self.repeats_markers else STATE_VERSION
        return {"version": version, "revisions": json.dumps(self.revisions, sort_keys=True)}

    def as_saved(self, state: dict[str, Any]) -> "Reading":
        """That of a saved position, for the same data sets."""
        if state["version"] == 1:
            return Reading(dict.fromkeys(self.revisions, ""), repeats_markers=True)
        saved = json.loads(state["revisions"])
        revisions = {name: saved.get(name, revision) for name, revision in self.revisions.items()}
        return Reading(revisions)


def reading_for(job_config: JobConfig) -> Reading:
    """The Hub is asked once for each launch, and not at all for a run that has a checkpoint."""
    repositories = hub_repositories(job_config)
    if not repositories:
        return Reading()
    job = digest(repositories, job_config.job.dump_folder, job_config.checkpoint.folder)
    return Reading(**once_per_launch(job, partial(_settle, job_config, repositories), f"look up {repositories[0]}"))


def _settle(job_config: JobConfig, repositories: list[str]) -> dict[str, Any]:
    unknown = "?"
    reading = Reading(dict.fromkeys(repositories, unknown))
    if state := _saved_position(job_config):
        reading = reading.as_saved(state)
    for name in repositories:
        if reading.revisions[name] == unknown:
            reading.revisions[name] = hub.current_revision(name, cache_root(job_config.training.cache_folder))
    return asdict(reading)


def _saved_position(job_config: JobConfig) -> dict[str, Any]:
    """That of the run's newest shared step. If the job resumes another, its loader opens that step's data."""
    settings = job_config.checkpoint
    if not settings.enable or "dataloader" in settings.exclude_from_loading:
        return {}
    try:
        with open_checkpoint(run_folder(job_config)) as checkpoint:
            state = checkpoint.extra.get("dataloader", {})
    except StagewiseError:  # There is no step yet, or the resume will say what is wrong with it.
        return {}
    return state if state.get("version") == 1 or "revisions" in state else {}
