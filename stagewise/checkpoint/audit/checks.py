"""Ownership and completeness: the checks that need only names and shapes. Each raises what it finds."""

from collections.abc import Collection, Iterable

from stagewise.checkpoint.audit.holders import HolderIndex
from stagewise.checkpoint.format.index import Role, covers_once
from stagewise.checkpoint.format.subclasses.entries import outer_name
from stagewise.checkpoint.state.items import MODEL_KINDS, UNNAMED, Kind
from stagewise.errors import IncompleteCheckpointError, KeyCollisionError
from stagewise.names import fold_numbers, format_bytes, natural_key, printable, summarize_names
from stagewise.pipeline.layout import Layout

RENUMBERED = "This usually means that a stage renumbered its layers: split with split_model(), which keeps the names."
OWN_NAME = "Give each value a name of its own."


def check_uniformity(index: HolderIndex) -> None:
    """One name has one shape, dtype and role."""
    if names := [name for name, key in index.keys.items() if not key.uniform]:
        in_model = all(index.info(copy).kind in MODEL_KINDS for copy in index.keys[names[0]].copies)
        raise collision(index, names, "values of different shape, dtype or role", RENUMBERED if in_model else OWN_NAME)


def check_nesting(index: HolderIndex) -> None:
    """No name is both a value and a dict of other values: only one of them could come back."""
    firsts = [key.first for key in index.keys.values()]
    levels = {info.path[:end] for info in firsts for end in range(1, len(info.path))}
    if any(info.kind is Kind.OPTIMIZER for info in firsts):
        levels.add((Role.OPTIMIZER.value,))
    if names := [info.name for info in firsts if (info.path or (info.name,)) in levels]:
        raise KeyCollisionError(
            f"{summarize_names(names)} would be both one value and a dict of other values in the checkpoint. {OWN_NAME}"
        )


def check_optimizer_names(index: HolderIndex) -> None:
    """Each optimizer entry belongs to a parameter of the model."""
    if unnamed := {h.first.parameter for h in index.keys.values() if h.first.parameter.startswith(UNNAMED)}:
        raise IncompleteCheckpointError(
            f"the optimizer has {len(unnamed)} or more parameters that the model does not, so their state has no name. "
            "Pass every module that it trains, and build it after splitting, sharding and materialize()."
        )


def check_ownership(index: HolderIndex, layout: Layout) -> None:
    """Each name belongs to one stage. This holds even where the colliding values happen to agree."""
    owners = {name: stage.index for name in layout.shapes if (stage := layout.owner(name))}
    stages_of = {held: frozenset(owners[n] for n in held if n in owners) for held in set(index.model_names.values())}
    # Such a part is made of whole stages, as the unsplit model is.
    whole = {held for held, stages in stages_of.items() if all(n in held for n, s in owners.items() if s in stages)}
    replicas = max(1, len(index.infos) // layout.pp_degree)
    gaps = any(name not in index.keys for name in layout.shapes)
    names = []
    for name, key in index.keys.items():
        if key.first.kind not in MODEL_KINDS or outer_name(name) in layout.shared:
            continue
        holders = {index.holder(copy) for copy in key.copies}
        ranks = {rank for rank, _ in holders}
        sets = {index.model_names[holder] for holder in holders}
        twice_on_one_rank = len(holders) > len(ranks)
        on_unlike_parts = len({stages_of[held] for held in sets}) > 1 and not sets <= whole
        # A renumbered stage can look just like another, but then there are too many of it and none of itself.
        in_place_of_another_stage = gaps and len(ranks) > replicas
        if twice_on_one_rank or on_unlike_parts or in_place_of_another_stage:
            names.append(name)
    if names:
        raise collision(index, names, "tensors of different stages", RENUMBERED)


def check_completeness(index: HolderIndex, layout: Layout | None) -> None:
    """The ranks together hold the unsplit model, and all of each tensor."""
    problems = list(_differences_from_model(index, layout)) if layout else []
    if torn := torn_names(index):
        problems.append(
            f"the shards of {summarize_names(torn)} overlap or leave gaps. "
            "Every rank that holds a shard must take part, and all must shard a tensor in the same way."
        )
    if not index.keys:
        problems.append("no rank holds anything to save. Pass a model that has parameters or buffers.")
    if problems:
        raise IncompleteCheckpointError("the checkpoint would not be whole: " + "\n  Also, ".join(problems))


def torn_names(index: HolderIndex) -> list[str]:
    """The tensors whose distinct shards do not cover them once."""
    return [n for n, h in index.keys.items() if h.first.dtype and not covers_once(h.first.shape, h.shards)]


def collision(
    index: HolderIndex, names: Collection[str], what: str, remedy: str, ranks: Collection[int] = ()
) -> KeyCollisionError:
    """The error for ``names``, summed up: who holds them, unless ``ranks`` says, and how much DCP would drop."""
    shards = [copies for name in names for copies in index.keys[name].shards.values()]
    dropped = sum(index.info(copy).nbytes for copies in shards for copy in copies[1:])
    shown = [name for name in names if index.keys[name].first.kind in MODEL_KINDS] or list(names)
    rest = f" and {len(names) - len(shown)} more in the optimizer or other state" if len(shown) < len(names) else ""
    count = "name" if len(names) == 1 else f"{len(names)} names"
    first = f"   (first: {printable(min(shown, key=natural_key))})" if len(names) > 1 else ""
    return KeyCollisionError(
        f"{who(ranks or {rank for copies in shards for rank, _ in copies})} hold {what} under the same {count}\n"
        f"  {summarize_names(shown)}{rest}{first}\n"
        f"DCP would keep one copy of each and drop {format_bytes(dropped) if dropped else 'the others'}. {remedy}"
    )


def who(holders: Iterable[int]) -> str:
    ranks = sorted(set(holders))
    if len(ranks) == 1:
        return f"two parts of rank {ranks[0]}"
    return f"ranks {ranks[0]} and {ranks[1]}" if len(ranks) == 2 else f"ranks {fold_numbers(ranks)}"


def _differences_from_model(index: HolderIndex, layout: Layout) -> Iterable[str]:
    held = {name: key.first for name, key in index.keys.items() if key.first.kind in MODEL_KINDS}
    if missing := [name for name in layout.shapes if name not in held]:
        yield f"no rank holds {summarize_names(missing)}. Every stage must take part, under the unsplit model's names."
    if unknown := [name for name in held if outer_name(name) not in layout.shapes]:
        yield f"the layout does not know {summarize_names(unknown)}. Plan the stages after the model's last change."
    fixed = [info for info in held.values() if info.dtype and info.kind is not Kind.MODULE_STATE]
    reshaped = [info.name for info in fixed if layout.shapes.get(info.name) not in (None, info.shape)]
    if reshaped:
        name = reshaped[0]
        yield (
            f"{summarize_names(reshaped)} changed shape ({printable(name)} is {list(held[name].shape)}, and "
            f"{list(layout.shapes[name] or ())} in the unsplit model). Hold shards as DTensors, not as plain slices."
        )
