"""Whether a checkpoint fits the model that all ranks hold together, and the error if it does not."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stagewise.checkpoint.format.index import SCALARS_KEY, STATE_PREFIX, Role
from stagewise.checkpoint.format.keys import CheckpointKeys, model_container
from stagewise.checkpoint.load.renaming import suggest_prefixes
from stagewise.checkpoint.state.regrouping import Group, refuse_split_groups
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.names import natural_key, printable, summarize_names


class Match(NamedTuple):
    """How the checkpoint fits one rank."""

    save_id: str
    is_remote: bool
    missing: list[str]
    mismatched: dict[str, str]
    fresh: list[str]
    groups: list[Group]
    cast: list[str]
    known: set[str]
    loads_optimizer: bool
    unused_exclusions: set[str]
    matched: int | None
    """How many of the model's tensors the checkpoint has. ``None`` if the load is for no tensor of the model."""
    missing_shapes: dict[str, tuple[int, ...]]
    """To suggest a rename by. Empty if the load has one."""


class Verdict(NamedTuple):
    """The names over all ranks, as ``LoadReport`` has them."""

    missing: list[str]
    unexpected: list[str]
    fresh: list[str]
    cast: list[str]


def judge(stored_keys: CheckpointKeys, matches: Sequence[Match], strict: bool) -> Verdict:
    if others := [rank for rank, match in enumerate(matches) if match.save_id != matches[0].save_id]:
        raise ConfigError(
            f"ranks 0 and {others[0]} opened different checkpoints (rank 0: {stored_keys.stored.store}). "
            "Nothing was loaded. Give all ranks the same path, on storage that they share."
        )
    unused = set.intersection(*(match.unused_exclusions for match in matches))
    if unused and not _has_table_of_scalars(stored_keys):
        raise ConfigError(
            f"exclude names {summarize_names(unused)}, which neither the checkpoint nor the model has. "
            "Nothing was loaded. Correct the name, or take it out."
        )
    missing = {name for match in matches for name in match.missing}
    mismatched = {name: why for match in matches for name, why in match.mismatched.items()}
    offered = set(stored_keys.model)
    if any(match.loads_optimizer for match in matches):
        offered |= {
            STATE_PREFIX + name for name in stored_keys.slots if stored_keys.prefix + name not in stored_keys.model
        }
    unexpected = offered.difference(*(match.known for match in matches))
    if strict and (missing or mismatched or unexpected):
        raise IncompleteCheckpointError(
            _describe_mismatch(str(stored_keys.stored.store), missing, mismatched, unexpected)
            + _suggestion(stored_keys, matches, unexpected)
        )
    counts = [match.matched for match in matches if match.matched is not None]
    if counts and not any(counts):
        raise IncompleteCheckpointError(
            _describe_no_match(str(stored_keys.stored.store), missing, mismatched, unexpected)
            + _suggestion(stored_keys, matches, unexpected)
        )
    refuse_split_groups(group for match in matches for group in match.groups)
    return Verdict(
        _in_order([missing, mismatched]),
        _in_order([unexpected]),
        _in_order(match.fresh for match in matches),
        _in_order(match.cast for match in matches),
    )


def _has_table_of_scalars(stored_keys: CheckpointKeys) -> bool:
    """The keys in such a table are not known before it is read."""
    names = (*stored_keys.extra, *stored_keys.stored.contents.names(Role.PER_RANK))
    return any(name.endswith(SCALARS_KEY) for name in names)


def _suggestion(stored_keys: CheckpointKeys, matches: Sequence[Match], unexpected: set[str]) -> str:
    contents = stored_keys.stored.contents
    missing = {name: shape for match in matches for name, shape in match.missing_shapes.items()}
    container = "".join(f"{level}." for level in model_container(contents))
    stored = {
        name.removeprefix(container): contents.entries[name].shape
        for name in stored_keys.model
        if name in contents.entries
    }
    prefixes = suggest_prefixes(stored, missing, {name.removeprefix(container) for name in unexpected} & stored.keys())
    if not prefixes:
        return ""
    return f"\nIf modules were renamed, the names and shapes fit with rename={printable(json.dumps(prefixes))}."


def _in_order(groups: Iterable[Iterable[str]]) -> list[str]:
    return sorted({name for group in groups for name in group}, key=natural_key)


def _describe_mismatch(where: str, missing: set[str], mismatched: dict[str, str], unexpected: set[str]) -> str:
    if missing == {Role.OPTIMIZER} and not mismatched and not unexpected:
        return f"{where} holds weights only, with no optimizer state. Leave out the optimizer, or pass strict=False."
    in_optimizer = all(name.startswith(STATE_PREFIX) for name in (*missing, *mismatched, *unexpected))
    lines = [f"{where} does not fit this {'optimizer' if in_optimizer else 'model'}. Nothing was loaded."]
    lines += _differences(missing, mismatched, unexpected)
    lines.append(
        "Its state must be of the same algorithm, and saved by parameter name. For the weights alone, exclude "
        "'optimizer' from the load."
        if in_optimizer
        else "If it is another model's checkpoint, use another folder. In the library, strict=False loads what matches."
    )
    return "\n".join(lines)


def _describe_no_match(where: str, missing: set[str], mismatched: dict[str, str], unexpected: set[str]) -> str:
    lines = [f"{where} has none of this model's tensors, so even strict=False would load nothing."]
    lines += _differences(missing, mismatched, unexpected)
    lines.append(
        "If the names differ by a prefix, pass the module that was saved, or map them with rename=. "
        "To read only extra, exclude 'model' and 'optimizer'."
    )
    return "\n".join(lines)


def _differences(missing: set[str], mismatched: dict[str, str], unexpected: set[str]) -> list[str]:
    lines = []
    if missing:
        lines.append(f"  not in the checkpoint: {summarize_names(missing)}")
    if unexpected:
        lines.append(f"  not in the model: {summarize_names(unexpected)}")
    if mismatched:
        first = min(mismatched, key=natural_key)
        lines.append(f"  different: {summarize_names(mismatched)} ({printable(f'{first}: {mismatched[first]}')})")
    return lines
