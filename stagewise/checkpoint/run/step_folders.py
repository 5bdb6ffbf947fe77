"""A run's folder of ``step-N`` checkpoints: which steps count, what each records for retention, and which to delete."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.folder_names import is_set_aside, step_name, step_number
from stagewise.checkpoint.format.index import GROUPS_PREFIX, Contents, Role
from stagewise.checkpoint.format.manifest import must_make_sense
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.retention import KeepBest, Retention, Rule, StepRecord, is_count, plan_retention
from stagewise.checkpoint.storage import LocalStore, PathLike, Store, open_store
from stagewise.errors import ConfigError, CorruptCheckpointError, OutageError, StagewiseError, StorageError
from stagewise.names import printable

logger = logging.getLogger("stagewise")
RULES_FILE = ".kept-by"
"""In a step that is kept by a rule of another launch than the one that saved it."""


class _Committed(NamedTuple):
    save_id: str
    record: StepRecord


class RunFolder:
    """One process works on the folder for the whole job."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._known: dict[int, _Committed] = {}

    def step(self, step: int) -> Store:
        return self.store.child(step_name(step))

    def step_folders(self) -> list[int]:
        """The steps that have a folder, finished or not, oldest first."""
        return sorted(step for step in map(step_number, self.store.names()) if step is not None)

    def steps(self, after: int = -1) -> list[int]:
        """The steps that hold a checkpoint, sound or damaged, oldest first."""
        listed = self.step_folders()
        steps = [step for step in listed if step > after and _may_hold_checkpoint(self.step(step))]
        # Beside a running job, all that were listed may have given way to a newer step since.
        if not steps and listed and set(self.step_folders()) - set(listed):
            return self.steps(after)
        return steps

    def clear_leftovers(self) -> None:
        """Undo the saves and finish the deletions that a crash cut short."""
        self._for_each(self.step_folders(), lambda step: commit.discard(self.step(step)))

    def require_no_trace_of_steps(self) -> None:
        """Before a run starts afresh: any entry that is named like a step must be a save that never finished."""
        for name in sorted(self.store.names()):
            if re.fullmatch(r"step-[0-9]+", name):
                entry = self.store.child(name)
                if entry.is_link or self.store.size(name) is not None or not commit.is_unfinished(entry):
                    raise StorageError(
                        f"{printable(str(entry))} is named like a step, but is none that can be resumed, and there is "
                        "no other. Restore it or, to start from scratch, move it away or choose another folder."
                    )

    def delete_expired(self, retention: Retention, newest: int) -> None:
        """Apply ``retention`` to the checkpoints that Stagewise committed up to step ``newest``."""
        earlier = [step for step in self.step_folders() if step <= newest]
        if not 0 < retention.keep < len(earlier):
            return
        known = self._known = {step: self._known[step] for step in earlier if step in self._known and step < newest}

        def look_at(step: int) -> None:
            before, store = known.pop(step, None), self.step(step)
            if is_set_aside(store):
                return
            if not (save_id := commit.own_save_id(store)):
                commit.discard(store)
            elif before and before.save_id == save_id:
                known[step] = before
            else:
                with contextlib.suppress(CorruptCheckpointError):  # It takes no sound step's place, and stays.
                    known[step] = _Committed(save_id, step_record(StoredCheckpoint(store)))

        # Milestones pile up. One is looked at again only when it takes a place that another step could have.
        seen: set[int] = set()
        while True:
            plan = plan_retention({step: committed.record for step, committed in known.items()}, retention)
            unsure = [step for step in earlier if step not in seen and not plan.is_only_a_milestone(step)]
            if not unsure:
                break
            seen.update(unsure)
            self._for_each(unsure, look_at)
        for step, rules in plan.new_rules.items():
            known[step] = known[step]._replace(record=add_rules(self.step(step), known[step].record, rules))
        self._for_each(plan.expired[::-1], lambda step: self._retire(step, known[step].save_id))

    def reasons_to_keep(self, steps: list[int]) -> dict[int, list[str]]:
        """Why retention keeps each of ``steps``, under the settings that the newest records. It changes nothing."""
        records, settings = {}, None
        for step in steps:
            with contextlib.suppress(StagewiseError):
                stored = StoredCheckpoint(self.step(step))
                records[step], settings = step_record(stored), recorded_settings(stored.contents.provenance)
        return plan_retention(records, settings).reasons if settings else {}

    def newest_provenance(self) -> Mapping[str, Any]:
        """That of the newest step whose index is not damaged."""
        for step in reversed(self.steps()):
            with contextlib.suppress(CorruptCheckpointError):
                return StoredCheckpoint(self.step(step)).contents.provenance
        return {}

    def _retire(self, step: int, save_id: str) -> None:
        self.step(step).delete(RULES_FILE)
        commit.retire(self.step(step), save_id)

    def _for_each(self, steps: list[int], clear: Callable[[int], None]) -> None:
        """Trouble with one old folder must neither stop the job nor keep the others from being cleared."""
        for step in steps:
            store = self.step(step)
            try:
                if not store.is_link:
                    clear(step)
            except OutageError:
                raise
            except StagewiseError as error:
                logger.warning("%s was not cleared up: %s", store, error)


def address_of(store: Store) -> str:
    """One spelling for all the paths that lead to a folder."""
    return str(store.path.resolve()) if isinstance(store, LocalStore) else str(store)


def find_run(path: PathLike | Store) -> RunFolder | None:
    """The folder of steps that ``path`` is, or that it holds as a job's dump folder does."""
    store = open_store(path)
    if commit.holds_checkpoint(store):
        return None
    return next((run for run in map(RunFolder, (store, store.child("checkpoint"))) if run.step_folders()), None)


def _may_hold_checkpoint(store: Store) -> bool:
    """A folder that cannot be read counts: if a resume comes to it, it stops with the reason."""
    try:
        return commit.counts_as_step(store) or (store.is_link and not store.names())
    except OutageError:
        raise
    except StagewiseError:
        return True


def kinds_of_state(keys: Iterable[tuple[str, Role]]) -> frozenset[str]:
    """An optimizer that has only its hyperparameters is no stand-in for one that has state."""
    return frozenset(role.value for name, role in keys if not name.startswith(GROUPS_PREFIX))


def state_held_by(contents: Contents) -> frozenset[str]:
    return kinds_of_state((name, entry.role) for name, entry in contents.entries.items())


def recorded_settings(provenance: Mapping[str, Any]) -> Retention | None:
    """``None`` unless a ``Checkpointer`` saved it."""
    with contextlib.suppress(LookupError, TypeError, AttributeError, ConfigError):
        return Retention.from_json(provenance["retention"])
    return None


def step_record(stored: StoredCheckpoint) -> StepRecord:
    settings = recorded_settings(stored.contents.provenance)
    rules = _added_rules(stored.store) | (settings.lasting_rules if settings else frozenset())
    return StepRecord(stored.contents.metrics, state_held_by(stored.contents), rules)


def add_rules(store: Store, record: StepRecord, rules: Iterable[Rule]) -> StepRecord:
    record = dataclasses.replace(record, rules=record.rules.union(rules))
    store.put(RULES_FILE, json.dumps(sorted(record.rules, key=str), default=dataclasses.asdict).encode())
    return record


def _added_rules(store: Store) -> frozenset[Rule]:
    if (raw := store.read(RULES_FILE)) is None:
        return frozenset()
    complaint = f"{store}/{RULES_FILE} was changed or cut short"
    with must_make_sense(complaint), contextlib.suppress(ConfigError):
        return frozenset(rule if is_count(rule) and rule else KeepBest(**rule) for rule in json.loads(raw))
    raise CorruptCheckpointError(f"{complaint}.")
