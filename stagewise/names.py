"""Dotted names and sizes as people read them: ordered, folded and safe to print."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable

_NUMBER = re.compile(r"([0-9]{1,18})")
_LAYER_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,17})(?![^.])")


def natural_key(name: str) -> list[str | int]:
    """Sort key that puts ``layers.2`` before ``layers.10``."""
    return [int(piece) if position % 2 else piece for position, piece in enumerate(_NUMBER.split(name))]


def split_at_layer(name: str) -> tuple[str, int, str] | None:
    """Cut ``layers.3.wq`` into ``("layers.", 3, ".wq")`` at its first all-digit part, if it has one."""
    found = _LAYER_NUMBER.search(name)
    return (name[: found.start()], int(found[0]), name[found.end() :]) if found else None


def fold_numbers(numbers: Iterable[int]) -> str:
    """Write ``[0, 1, 2, 5]`` as ``0..2,5``."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}..{high}" for low, high in runs)


def fold_names(names: Iterable[str]) -> list[str]:
    """Merge the names that differ only in their layer number, as in ``layers.{0..15}.wq``. Order is kept."""
    groups: dict[tuple[str, str | None], set[int]] = defaultdict(set)
    for name in names:
        if cut := split_at_layer(name):
            groups[cut[0], cut[2]].add(cut[1])
        else:
            groups[name, None] = set()
    return [head if tail is None else head + _braced(numbers) + tail for (head, tail), numbers in groups.items()]


def summarize_names(names: Iterable[str], limit: int = 6) -> str:
    """One printable line for any number of names, such as ``layers.{0..15}.*, norm.weight``."""
    ordered = sorted(names, key=natural_key)
    folded = fold_names(ordered)
    if len(folded) > 3:
        folded = fold_names(f"{cut[0]}{cut[1]}.*" if (cut := split_at_layer(n)) and cut[2] else n for n in ordered)
    more = f" and {len(folded) - limit} more" if len(folded) > limit else ""
    return printable(", ".join(folded[:limit])) + more


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of ``known``, with a space before it; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_bytes(count: float) -> str:
    """Write a size in decimal units, such as ``7.0 GB``."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def _braced(numbers: set[int]) -> str:
    return fold_numbers(numbers) if len(numbers) == 1 else f"{{{fold_numbers(numbers)}}}"
