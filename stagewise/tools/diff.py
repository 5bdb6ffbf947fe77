"""Comparing two checkpoints name by name, however each was split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from stagewise.checkpoint.format.index import Contents, Role
from stagewise.checkpoint.format.key_patterns import MODEL_CONTAINERS, container_prefix, matches
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.tensor_bytes import same_bits
from stagewise.checkpoint.storage import PathLike, Store
from stagewise.errors import ConfigError, UnsupportedCheckpointError
from stagewise.names import natural_key, printable, suggest
from stagewise.tools.paths import open_step
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.tensors import dtype_name, read_tensor, same_value, slabs


class Tolerance(NamedTuple):
    """Elements agree if ``|a - b| <= atol + rtol * |b|``."""

    rtol: float = 0.0
    atol: float = 0.0


@dataclass(frozen=True)
class Difference:
    name: str
    kind: str
    """``values``, ``shape`` or ``dtype``."""
    detail: str
    elements: int | None = None
    max_abs: float | None = None


@dataclass
class Comparison:
    a: str
    b: str
    equal: bool = False
    compared: int = 0
    different: list[Difference] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    not_compared: dict[str, str] = field(default_factory=dict)
    """Names, each with the reason."""


def diff_checkpoints(
    a: PathLike | Store,
    b: PathLike | Store,
    *,
    tolerance: Tolerance | None = None,
    only: Sequence[str] = (),
    progress: Progress | None = None,
) -> Comparison:
    """Compare bit for bit, or within ``tolerance``. ``only`` takes shell patterns, module names and roles."""
    if tolerance and not all(0 <= bound < math.inf for bound in tolerance):
        raise ConfigError(f"rtol and atol must be 0 or more, and are {tolerance.rtol} and {tolerance.atol}.")
    with open_step(a) as first, open_step(b) as second:
        result = Comparison(str(first.store), str(second.store))
        ours, theirs = _selected(first.contents, second.contents, only)
        if not only and _split_of(first.contents) != _split_of(second.contents):
            for contents, names in ((first.contents, ours), (second.contents, theirs)):
                for name in contents.names(Role.PER_RANK):
                    result.not_compared[names.pop(name)] = "state of single ranks, and the ranks differ"
        result.only_in_a = sorted((ours[name] for name in ours.keys() - theirs.keys()), key=natural_key)
        result.only_in_b = sorted((theirs[name] for name in theirs.keys() - ours.keys()), key=natural_key)
        pairs = [(ours[name], theirs[name]) for name in sorted(ours.keys() & theirs.keys(), key=natural_key)]
        meter = Meter(sum(first.contents.entries[name].nbytes for name, _ in pairs), progress)
        known: dict[object, tuple[object, ...] | None] = {}
        for name, other in pairs:
            entry = first.contents.entries[name]
            stored_as = entry.chunks, second.contents.entries[other].chunks, entry.dtype, entry.shape
            try:
                if stored_as not in known:  # Tied weights and equal hyperparameters share their bytes.
                    known[stored_as] = _compare(first, name, second, other, tolerance)
                result.compared += 1
                if found := known[stored_as]:
                    result.different.append(Difference(name, *found))  # type: ignore[arg-type]
            except UnsupportedCheckpointError:
                result.not_compared[name] = "not plain data, so not opened"
            meter.advance(entry.nbytes)
    result.equal = not (result.different or result.only_in_a or result.only_in_b)
    return result


def _split_of(contents: Contents) -> object:
    return contents.world_size, {name: degree for name, degree in contents.degrees.items() if degree > 1}


def _selected(a: Contents, b: Contents, only: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Each side's stored names, by the name that they are compared under: one may nest its model in ``model``."""
    sides, used = [], set()
    for own, prefix in zip((a, b), _model_prefixes(a, b), strict=True):
        names = {}
        for name, entry in own.entries.items():
            short = name.removeprefix(prefix) if entry.role is Role.MODEL else name
            hits = {p for p in only if p == entry.role or matches(name, p) or matches(short, p)}
            if hits or not only:
                names[short] = name
            used |= hits
        sides.append(names)
    for pattern in only:
        if pattern not in used:
            hint = suggest(pattern, a.entries) or " `stagewise inspect --keys` lists the names."
            raise ConfigError(f"--only {pattern!r} matches nothing in either checkpoint.{hint}")
    return sides[0], sides[1]


def _model_prefixes(a: Contents, b: Contents) -> tuple[str, str]:
    """What to take off each side's model keys so that most of them pair up, and no two of one side become one."""

    def shortened(contents: Contents, prefix: str) -> set[str]:
        names = {name.removeprefix(prefix) for name in contents.names(Role.MODEL)}
        others = {name for name, entry in contents.entries.items() if entry.role is not Role.MODEL}
        return names if len(names | others) == len(contents.entries) else set()

    candidates = [("", "")]
    for start in ("", *(".".join(container) + "." for container in MODEL_CONTAINERS)):
        candidates.append((container_prefix(a.names(Role.MODEL), shortened(b, start)), start))
        candidates.append((start, container_prefix(b.names(Role.MODEL), shortened(a, start))))
    return max(candidates, key=lambda pair: len(shortened(a, pair[0]) & shortened(b, pair[1])))


def _compare(
    first: StoredCheckpoint, name: str, second: StoredCheckpoint, other: str, tolerance: Tolerance | None
) -> tuple[object, ...] | None:
    """The fields of a ``Difference`` after its name, or ``None`` if there is none."""
    a, b = first.contents.entries[name], second.contents.entries[other]
    if a.dtype is None and b.dtype is None:
        one, two = first.read(name), second.read(other)
        floats = isinstance(one, float) and isinstance(two, float)
        if tolerance and floats and abs(one - two) <= tolerance.atol + tolerance.rtol * abs(two):
            return None
        return None if same_value(one, two) else ("values", f"{_brief(one)} and {_brief(two)}")
    if a.dtype is None or b.dtype is None or (a.dtype != b.dtype and not tolerance):
        return "dtype", f"{dtype_name(a.dtype)} and {dtype_name(b.dtype)}"
    if a.shape != b.shape:
        return "shape", f"{list(a.shape)} and {list(b.shape)}"
    whole, count, largest = read_tensor(first, name), 0, 0.0
    for region, slab in slabs(second, other):
        if not same_bits(whole[region], slab):
            differing, gap = _measure(whole[region], slab, tolerance)
            count, largest = count + differing, max(largest, gap)
    detail = f"{count:,} of {whole.numel():,} elements, by up to {largest:.3g}"
    return ("values", detail, count, largest) if count else None


def _measure(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance | None) -> tuple[int, float]:
    """How many elements differ, and the largest gap among them. NaN against a number is an infinite gap."""
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    x, y = a.to(wide).reshape(-1), b.to(wide).reshape(-1)
    if tolerance and any(each.is_floating_point() or each.is_complex() for each in (a, b)):
        differs = ~torch.isclose(x, y, tolerance.rtol, tolerance.atol, equal_nan=True)
    elif a.dtype == b.dtype:
        bits = [each.reshape(-1).contiguous().view(torch.uint8).view(-1, each.itemsize) for each in (a, b)]
        differs = (bits[0] != bits[1]).any(dim=1)
    else:
        differs = x != y
    gaps = (x - y).abs_().masked_fill_(~differs, 0).nan_to_num_(math.inf, math.inf)
    return int(differs.sum()), float(gaps.max())


def _brief(value: object) -> str:
    text = printable(repr(value))
    return text if len(text) <= 40 else f"{text[:37]}..."
