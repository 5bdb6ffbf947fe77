"""Reading what retention needs to know of a step, and noting in it the rules that keep it."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from stagewise.checkpoint.format.index import GROUPS_PREFIX, Contents, Role
from stagewise.checkpoint.format.manifest import must_make_sense
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.retention import KeepBest, Retention, Rule, StepRecord, is_count
from stagewise.checkpoint.storage import Store
from stagewise.errors import ConfigError, CorruptCheckpointError

RULES_FILE = ".kept-by"
"""In a step that is kept by a rule of another launch than the one that saved it."""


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
