"""A run only goes forward: a save may not overwrite, or hide behind, what another launch or an earlier call saved."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from stagewise.checkpoint.run.step_folders import RunFolder, address_of
from stagewise.checkpoint.state.provenance import provenance
from stagewise.checkpoint.storage import open_store
from stagewise.errors import ConfigError

_last_saved_to: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


class SavedStep(NamedTuple):
    step: int
    holds: frozenset[str]
    """The kinds of state in it, such as ``"optimizer"``."""


class StepOrder:
    """Where a launch stands in its run. It is alike on all ranks, so they all raise together."""

    def __init__(self, folder: RunFolder, parts: Sequence[nn.Module]) -> None:
        self._folder = folder
        self._parts = parts
        self.newest: int | None = None
        """The last step that was resumed or begun in either tier; -1 in a new run, ``None`` until that is known."""
        self._shared: SavedStep | None = None

    def start(self, newest: int, shared: SavedStep | None) -> None:
        self.newest, self._shared = newest, shared

    def committed(self, saved: SavedStep) -> None:
        """The shared folder now has this step."""
        self._shared = saved
        for part in self._parts[:1]:
            _last_saved_to[part] = address_of(self._folder.step(saved.step))

    def require_model_is_at(self, step: int) -> None:
        """Without a resume, only a model that was loaded from the newest step, or saved as it, continues the run."""
        known = {_last_saved_to.get(part) for part in self._parts[:1]}
        if source := provenance(self._parts)["loaded_from"]:
            known.add(source["path"] if "://" in source["path"] else address_of(open_store(source["path"])))
        if address_of(self._folder.step(step)) not in known:
            raise ConfigError(
                f"{self._folder.store} holds a run that has reached step {step}, and this launch has not resumed it, "
                "so nothing was written. Call resume() to go on with that run, or resume(step=...) to go back to one "
                "of its steps. For a new run, use another folder."
            )

    def require_not_earlier(self, step: int) -> None:
        if self.newest is not None and step < self.newest:
            raise ConfigError(
                f"step {step} was not written, because the run in {self._folder.store} has reached step {self.newest}, "
                "which the next launch would resume. Count on from the step that resume() reports. To go back, call "
                "resume(step=...), which sets later steps aside, or use another folder."
            )

    def require_no_less(self, new: SavedStep) -> None:
        if self._shared and self._shared.step == new.step and (lost := self._shared.holds - new.holds):
            raise ConfigError(
                f"{self._folder.step(new.step)} is saved already, and saving it again would drop its "
                f"{' and '.join(sorted(lost))} state. Pass that state too, or write to another folder with "
                "stagewise.save()."
            )
