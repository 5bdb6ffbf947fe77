"""Optimizer state follows its parameter to the new name."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from stagewise.checkpoint.format.index import Role, Shape
from stagewise.checkpoint.format.key_patterns import OptimizerKey, container_prefix, plain_name, split_optimizer_key
from stagewise.errors import ConfigError, IncompleteCheckpointError
from stagewise.names import printable, summarize_names
from stagewise.tools.repair.saved_stages import LazyEntry, SavedPart

MEMBER_LISTS = (".params", ".param_names")
_WAY_OUT = "Pass --weights-only to repair the weights without it."


def follow_parameters(
    part: SavedPart, rename: Callable[[str], str], notes: list[str]
) -> Iterator[tuple[LazyEntry, str]]:
    """Each optimizer entry of a part under its new name, with the new name of its parameter if it has one."""
    weights = part.names(Role.MODEL)
    cuts = {name: split_optimizer_key(name) for name in part.names(Role.OPTIMIZER)}
    lists = {name: part.values[name].read() for name, cut in cuts.items() if cut and _is_member_list(name)}
    lists = {name: [plain_name(m) if isinstance(m, str) else m for m in members] for name, members in lists.items()}
    listed = {member for members in lists.values() for member in members if isinstance(member, str)}
    named = listed | _parameters(cuts.values())
    nested = all(part.values[name].path[0] == "model" for name in weights)
    prefix = container_prefix(weights, named) if named else "model." if nested else ""
    cuts = {name: cut and cut.among(part.values, prefix) for name, cut in cuts.items()}
    if stray := [name for name in listed | _parameters(cuts.values()) if prefix + name not in part.values]:
        raise IncompleteCheckpointError(
            f"{printable(part.label)} has optimizer state for {summarize_names(stray)}, and no such weights. {_WAY_OUT}"
        )
    by_number = _name_numbers(part, lists, prefix, notes)

    def new(parameter: str | int) -> str:
        return rename(prefix + by_number.get(str(parameter), str(parameter))).removeprefix(prefix)

    for name, cut in cuts.items():
        value = part.values[name]
        if name in lists:
            yield value.with_value([new(member) for member in lists[name]]), ""
        elif cut is None or (cut.table == "param_groups" and cut.parameter.isdecimal()):
            yield value, ""
        elif not cut.parameter.isdecimal():
            yield value.renamed(cut.head + new(cut.parameter) + cut.slot), prefix + new(cut.parameter)
        elif cut.parameter in by_number:
            yield (
                value._replace(path=(*value.path[:-2], new(cut.parameter), value.path[-1])),
                prefix + new(cut.parameter),
            )
        else:
            raise _unnamed(part)


def _parameters(cuts: Iterable[OptimizerKey | None]) -> set[str]:
    return {cut.parameter for cut in cuts if cut and not cut.parameter.isdecimal()}


def _is_member_list(name: str) -> bool:
    return name.endswith(MEMBER_LISTS) and "param_groups." in name


def _name_numbers(part: SavedPart, lists: dict[str, list], prefix: str, notes: list[str]) -> dict[str, str]:
    """``Optimizer.state_dict()`` knows parameters by number. Find the name behind each."""
    groups = {name: members for name, members in lists.items() if members and isinstance(members[0], int)}
    if len({name.partition("param_groups.")[0] for name in groups}) > 1:
        raise _unnamed(part)
    shapes: dict[str, Shape] = {}
    for name in part.names(Role.OPTIMIZER):
        if (cut := split_optimizer_key(name)) and cut.table == "state" and part.values[name].shape:
            shapes[cut.parameter] = part.values[name].shape
    names: dict[str, str] = {}
    for group, numbers in groups.items():
        found = lists.get(group.removesuffix("params") + "param_names")
        if found is None:
            found = [name.removeprefix(prefix) for name in _by_shape(part, [shapes.get(str(n)) for n in numbers])]
            note = "Optimizer state had numbers for names. It was matched to the weights by their order and shapes."
            notes += [] if note in notes else [note]
        names |= dict(zip(map(str, numbers), found, strict=True))
    if len(set(names.values())) < len(names):
        raise _unnamed(part)
    return names


def _by_shape(part: SavedPart, shapes: Sequence[Shape | None]) -> list[str]:
    """The weights that have these shapes in this order, if there is only one such choice."""
    trainable: dict[object, LazyEntry] = {}
    for value in map(part.values.__getitem__, part.names(Role.MODEL)):
        if value.dtype and (value.dtype.is_floating_point or value.dtype.is_complex):
            trainable.setdefault(value.identity or value.name, value)

    def earliest(wanted: Sequence[Shape | None], weights: Sequence[LazyEntry]) -> list[str]:
        rest = iter(weights)
        return [next((weight.name for weight in rest if shape in (None, weight.shape)), "") for shape in wanted]

    weights = list(trainable.values())
    forwards = earliest(shapes, weights)
    if not all(forwards) or forwards != earliest(shapes[::-1], weights[::-1])[::-1]:
        raise _unnamed(part)
    return forwards


def _unnamed(part: SavedPart) -> ConfigError:
    return ConfigError(
        f"the optimizer state of {printable(part.label)} has numbers for names, and its shapes do not settle which "
        f"weight each belongs to. {_WAY_OUT}"
    )
