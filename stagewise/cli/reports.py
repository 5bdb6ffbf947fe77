"""The pieces that several commands' reports share."""

from collections.abc import Iterable, Mapping

from stagewise import tools
from stagewise.cli.terminal import say, text
from stagewise.names import fold_names, format_bytes, summarize_names

_RANK_COLORS = ("cyan", "magenta", "green", "yellow", "blue", "red")


def show_written(written: "tools.Written") -> None:
    files = f" in {summarize_names(written.files, limit=4)}" if len(written.files) > 1 else ""
    say(
        text("Wrote", "bold green"),
        f"{written.path}: {plural(written.tensors, 'tensor')}, {format_bytes(written.bytes)}{files}",
    )
    show_notes(written.notes)


def show_findings(findings: Iterable["tools.Finding"]) -> None:
    for finding in findings:
        say(text("problem:", "red") if finding.certain else text("warning:", "yellow"), finding.message)


def show_ties(ties: Iterable[Iterable[str]]) -> None:
    for tie in ties:
        say(text("tied:", "dim"), " = ".join(fold_names(tie)))


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(text("note:", "yellow"), note)


def show_heading(title: str) -> None:
    say()
    say(text(title, "bold"))


def format_degrees(degrees: Mapping[str, int]) -> str:
    return " x ".join(f"{name} {degree}" for name, degree in degrees.items() if degree != 1)


def rank_color(rank: int) -> str:
    return _RANK_COLORS[rank % len(_RANK_COLORS)]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
