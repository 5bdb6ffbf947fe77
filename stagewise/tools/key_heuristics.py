"""Signs of lost tensors that a checkpoint shows by itself, with no model to compare it with."""

import re
from collections import Counter
from collections.abc import Iterator

from stagewise.checkpoint.format.index import Contents, Entry, Role
from stagewise.checkpoint.format.key_patterns import (
    container_prefix,
    is_embedding,
    is_head,
    layer_lists,
    split_optimizer_name,
    stage_prefix,
)
from stagewise.names import fold_names, fold_numbers, printable, split_at_layer
from stagewise.tools.findings import Finding, finding_about

_WRITER = re.compile(r"__([0-9]+)_[0-9]+\.")
_LAYERS = re.compile(r"(layers?|blocks?|(^|\.)h)\.$")
_LONGEST_GAP = 100_000
_USE_A_REFERENCE = "Check it with --against and the model's config.json or job TOML."


def guess_lost_tensors(contents: Contents) -> Iterator[Finding]:
    if prefixed := [name for name in contents.names(Role.MODEL) if stage_prefix(name) is not None]:
        yield finding_about(
            "prefixed",
            prefixed,
            "{} carry a stage's prefix, so they load only into the split that saved them. "
            "`stagewise repair` restores the model's own names.",
        )
        return
    yield from _gaps(contents.names(Role.MODEL))
    yield from _stray_optimizer_state(contents)
    if contents.format_version is None:
        yield from _collision(contents)


def writer_of(entry: Entry) -> int | None:
    """The rank that wrote an unsharded entry, which DCP puts in the file's name."""
    found = _WRITER.match(entry.chunks[0].file) if len(entry.chunks) == 1 else None
    return int(found[1]) if found else None


def is_list_of_blocks(layers: dict[int, list[str]]) -> bool:
    """Whether the numbered modules have modules in them. Activations in a ``Sequential`` leave gaps rightly."""
    return all(any((split_at_layer(name) or ("", 0, ""))[2].count(".") > 1 for name in own) for own in layers.values())


def _gaps(names: list[str]) -> Iterator[Finding]:
    for head, layers in layer_lists(names).items():
        if absent := [f"{head}{n}" for n in range(min(max(layers), _LONGEST_GAP)) if n not in layers]:
            certain = bool(_LAYERS.search(head)) and (is_list_of_blocks(layers) or _has_neighbours(layers))
            cause = "A stage was not saved." if certain else "That is right only if those modules have no weights."
            held = printable(fold_names(f"{head}{number}" for number in layers)[0])
            yield finding_about("gap", absent, f"There is no {{}}, although there is {held}. {cause}", certain)
        tails = {number: {name[len(f"{head}{number}") :] for name in own} for number, own in layers.items()}
        usual, count = Counter(map(frozenset, tails.values())).most_common(1)[0]
        lacking = [f"{head}{number}{tail}" for number, own in tails.items() if own < usual for tail in usual - own]
        if lacking and count > 1 and is_list_of_blocks(layers):
            yield finding_about("gap", lacking, "There is no {}, which the other layers have.", certain=False)


def _has_neighbours(layers: dict[int, list[str]]) -> bool:
    """Whether two of the numbers are neighbours, as they never are where an activation follows each layer."""
    return any(number + 1 in layers for number in layers)


def _stray_optimizer_state(contents: Contents) -> Iterator[Finding]:
    model = set(contents.names(Role.MODEL))
    cuts = [cut for name in contents.names(Role.OPTIMIZER) if (cut := split_optimizer_name(name))]
    cuts = [cut for cut in cuts if cut.table == "state" and not cut.parameter.isdecimal()]
    prefix = container_prefix(model, (cut.parameter for cut in cuts))
    parameters = {cut.among(model, prefix).parameter for cut in cuts}
    stray = {name for name in parameters if prefix + name not in model}
    if stray and stray != parameters:  # With none in common, the optimizer's names just follow another scheme.
        yield finding_about("orphan", stray, "There is optimizer state for {}, but no such weights: they were lost.")


def _collision(contents: Contents) -> Iterator[Finding]:
    """Of a name that several ranks hold, stock DCP writes one copy, on the rank that has least to write so far.

    So a layer that is scattered over ranks was held by them all. Replicas hold the head too, so it would have gone
    to the least loaded rank. If it did not, the ranks were different stages with the same names.
    """
    entries = contents.entries
    if any(entry.dtype and len(entry.chunks) > 1 for entry in entries.values()):
        return
    model = contents.names(Role.MODEL)
    layers = [names for numbered in layer_lists(model).values() for names in numbered.values()]
    scattered = [names for names in layers if len({writer_of(entries[name]) for name in names}) > 1]
    ranks = {rank for names in scattered for name in names if (rank := writer_of(entries[name])) is not None}
    heads = [name for name in model if is_head(name) and writer_of(entries[name]) in ranks - {min(ranks, default=0)}]
    if not heads:
        yield from _ends_without_layers(contents, {writer_of(entries[name]) for names in layers for name in names})
        return
    sharing = {writer_of(entries[heads[0]])}
    for names in scattered:
        if sharing & (writers := {writer_of(entries[name]) for name in names}):
            sharing |= writers
    shared = [name for names in scattered for name in names if writer_of(entries[name]) in sharing]
    who = f"Ranks {fold_numbers(rank for rank in sharing if rank is not None)}"
    if len(scattered) > 1 and _written_out_of_turn(contents, sharing):
        message = (
            f"{who} all held {{}}, but not all of them held {printable(heads[0])}. That is a collision: stages "
            f"numbered their layers from 0, and DCP kept one copy of each name. {_USE_A_REFERENCE}"
        )
        yield finding_about("collision", shared, message)
    else:
        message = (
            f"{who} all held {{}}, and DCP kept one copy of each. That is right for data-parallel replicas, "
            f"and a collision if they were pipeline stages. {_USE_A_REFERENCE}"
        )
        yield finding_about("collision", shared, message, certain=False)


def _ends_without_layers(contents: Contents, layer_writers: set[int | None]) -> Iterator[Finding]:
    """With ``dedup_save_to_lowest_rank``, or an embedding larger than the layers, one rank writes them all."""
    ends = [name for name in contents.names(Role.MODEL) if is_embedding(name) or is_head(name)]
    if layer_writers and (alone := [name for name in ends if writer_of(contents.entries[name]) not in layer_writers]):
        message = (
            "The rank that wrote {} wrote no layer. If it was a pipeline stage with layers, "
            f"they were dropped in a collision. {_USE_A_REFERENCE}"
        )
        yield finding_about("collision", alone, message, certain=False)


def _written_out_of_turn(contents: Contents, ranks: set[int | None]) -> bool:
    """Whether a rank got the head, or its optimizer state, when it had more to write than another had in the end."""
    load: Counter[int | None] = Counter()
    load_before = 0
    for name, entry in contents.entries.items():  # Each rank's entries are listed in order.
        if (rank := writer_of(entry)) in ranks:
            load_before = max(load_before, load[rank]) if entry.dtype and is_head(name) else load_before
            load[rank] += entry.nbytes if entry.dtype else 1
    return load_before > min(load.values())
