"""Whether the checkpoint that a job will load has the job's adapter, told before any rank starts."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from stagewise import ConfigError, StagewiseError, open_checkpoint
from stagewise.names import printable
from torchtitan.stagewise.config import JobConfig, run_folder
from torchtitan.stagewise.data.child_process import run_in_child

_NO_ADAPTER = {"lora.rank": 0}


def check_saved_adapter(config: JobConfig, adapter: Mapping[str, Any]) -> None:
    """``adapter`` is the job's record of its own. The load checks again, also a snapshot that is newer."""
    settings = config.checkpoint
    if "model" in (*settings.allow_mismatch, *settings.exclude_from_loading):
        return
    sources = []
    if settings.enable:
        run = run_folder(config)
        sources.append(run if settings.load_step == -1 else f"{run}/step-{settings.load_step}")
    if settings.initial_load_path and not settings.initial_load_in_hf:
        sources.append(settings.initial_load_path)
    for source in sources:
        saved = run_in_child(partial(_saved_adapter, source), "look at the job's checkpoint")
        if saved is not None:
            _require_same(saved or _NO_ADAPTER, adapter or _NO_ADAPTER)
            return


def _saved_adapter(source: str) -> dict[str, Any] | None:
    try:
        with open_checkpoint(source) as checkpoint:
            model = checkpoint.details.get("model")
    except StagewiseError:  # There is no step yet, or the load will say what is wrong with it.
        return None
    return model.get("args", {}).get("adapter", {}) if isinstance(model, dict) else None


def _require_same(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    changes = []
    for key, value in wanted.items():
        if saved.get(key, value) != value:
            changes.append(f"{key} was {json.dumps(saved[key])} and is {json.dumps(value)}")
    if changes:
        raise ConfigError(
            f"the job's adapter is not that of the checkpoint which it would load: {printable('; '.join(changes))}. "
            "To go on with that run, set this back. To build on its weights, export them (an adapter with --merge), "
            "and give the export as model.hf_assets_path of a job with a new job.dump_folder."
        )
