"""What keys and their writers suggest about lost tensors, where there is no model to compare with.

Whatever rests on names alone is a warning. Only a collision that DCP's choice of writers gives away is a finding.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from stagewise.checkpoint.format.index import Contents, Entry, Role
from stagewise.checkpoint.format.key_patterns import (
    Layers,
    container_prefix,
    is_embedding,
    is_head,
    is_list_of_blocks,
    layer_lists,
    split_optimizer_key,
    stage_prefix,
)
from stagewise.checkpoint.format.other_writers import HF_SHARD
from stagewise.names import fold_numbers, printable
from stagewise.tools.findings import Finding, finding_about

REPAIR_PREFIXES = "`stagewise repair` restores the model's own names."

_WRITER = re.compile(r"__([0-9]+)_[0-9]+\.")
_LONGEST_GAP = 100_000
_USE_A_REFERENCE = "Check it with --against and the model's config.json or job TOML."


def guess_lost_tensors(contents: Contents) -> Iterator[Finding]:
    weights = contents.names(Role.MODEL)
    if any(map(HF_SHARD.fullmatch, contents.file_lengths())):
        message = "No file has a tensor's whole shape. A guess: each ends with its last shard, and no rank's is absent."
        yield Finding("shape", f"{message} {_USE_A_REFERENCE}", certain=False)
    if prefixed := prefixed_keys(contents):
        meaning = f"they carry a stage's prefix, and load only into the split that saved them. {REPAIR_PREFIXES}"
        yield _guess("prefixed", prefixed, "There are keys such as {}", meaning)
        return
    if absent := absent_layers(weights):
        meaning = f"a stage was not saved, unless those layers have no weights. {_USE_A_REFERENCE}"
        yield _guess("gap", absent, "There is no {}, though later layers are there", meaning)
    if lacking := _lacking_in_some_layers(weights):
        yield _guess("gap", lacking, "There is no {}, which the other layers have", "they were not saved.")
    trained = trained_parameters(contents)
    # With no name in common, the optimizer's names just follow another scheme.
    if (stray := trained.difference(weights)) and stray != trained:
        meaning = "they were lost, unless the optimizer also trains parameters outside the model."
        yield _guess("orphan", stray, "There is optimizer state for {}, but no such weights", meaning)
    if contents.format_version is None:
        yield from _collision(contents)


def prefixed_keys(contents: Contents) -> list[str]:
    return [name for name in contents.names(Role.MODEL) if stage_prefix(name) is not None]


def trained_parameters(contents: Contents) -> set[str]:
    """The names that the parameters with optimizer state have, or would have, among the weights."""
    weights = set(contents.names(Role.MODEL))
    keys = [key for key in map(split_optimizer_key, contents.names(Role.OPTIMIZER)) if key]
    prefix = container_prefix(weights, (key.parameter for key in keys))
    by_name = [key for key in keys if key.table == "state" and not key.parameter.isdecimal()]
    return {prefix + key.among(weights, prefix).parameter for key in by_name}


def absent_layers(weights: Iterable[str]) -> list[str]:
    """The numbers that lists of like layers skip. A ``Sequential`` skips those of its activations, and is none."""
    absent = []
    for head, layers in layer_lists(weights).items():
        alike = len(set(_keys_within(head, layers).values())) == 1
        if is_list_of_blocks(layers) or (alike and any(number + 1 in layers for number in layers)):
            absent += [f"{head}{number}" for number in range(min(max(layers), _LONGEST_GAP)) if number not in layers]
    return absent


def writer_of(entry: Entry) -> int | None:
    """The rank that wrote an unsharded entry, which DCP puts in the file's name."""
    found = _WRITER.match(entry.files[0]) if len(entry.chunks) == 1 else None
    return int(found[1]) if found else None


def _guess(kind: str, names: Iterable[str], fact: str, meaning: str) -> Finding:
    return finding_about(kind, names, f"{fact}. A guess from the names: {meaning}", certain=False)


def _keys_within(head: str, layers: Layers) -> dict[int, frozenset[str]]:
    within = {}
    for number, names in layers.items():
        within[number] = frozenset(name.removeprefix(f"{head}{number}") for name in names)
    return within


def _lacking_in_some_layers(weights: Iterable[str]) -> list[str]:
    lacking = []
    for head, layers in layer_lists(weights).items():
        within = _keys_within(head, layers)
        usual, count = Counter(within.values()).most_common(1)[0]
        if count > 1 and is_list_of_blocks(layers):
            for number, own in within.items():
                lacking += [f"{head}{number}{tail}" for tail in usual - own] if own < usual else []
    return lacking


def _collision(contents: Contents) -> Iterator[Finding]:
    """Of a name that several ranks hold, stock DCP writes one copy, on the rank that has least to write so far.

    So a layer that is scattered over ranks was held by them all. Replicas hold the head too, so it would have gone
    to the least loaded rank. If it did not, the ranks were different stages with the same names.
    """
    entries = contents.entries
    dealt_by_dcp = contents.world_size == 1  # It is known only of ranks that each wrote their own metadata.
    if not dealt_by_dcp or any(entry.dtype and len(entry.chunks) > 1 for entry in entries.values()):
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
        meaning = f"if it was a pipeline stage with layers, they were dropped in a collision. {_USE_A_REFERENCE}"
        yield _guess("collision", alone, "The rank that wrote {} wrote no layer", meaning)


def _written_out_of_turn(contents: Contents, ranks: set[int | None]) -> bool:
    """Whether a rank got the head, or its optimizer state, when it had more to write than another had in the end."""
    load: Counter[int | None] = Counter()
    load_before = 0
    for name, entry in contents.entries.items():  # Each rank's entries are listed in order.
        if (rank := writer_of(entry)) in ranks:
            load_before = max(load_before, load[rank]) if entry.dtype and is_head(name) else load_before
            load[rank] += entry.nbytes if entry.dtype else 1
    return load_before > min(load.values())
