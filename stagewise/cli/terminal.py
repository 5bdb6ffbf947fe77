"""Output for people, pipes and scripts. Text from a checkpoint is never read as markup or sent as control codes."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stagewise import errors
from stagewise.names import printable

FINDING = STORAGE_FAILURE = 1
WRONG_USE = 2
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_PIPE_WIDTH = 100_000
_OPTIONAL = {
    "torchtitan": "the trainer, which the library alone lacks. "
    "In an environment of its own, run `pip install .` at the root of a clone of Stagewise",
    "huggingface_hub": "the Hub's client. Run `pip install huggingface_hub`",
    "transformers": "transformers. Run `pip install 'transformers>=5.27,<5.28'`",
    "peft": "peft. Run `pip install peft`",
}


def console(stderr: bool = False) -> Console:
    """In a pipe nothing is wrapped or cut, so that each line can be searched."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(
        file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else _PIPE_WIDTH
    )


def text(content: object, style: str = "") -> Text:
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(str(content)).encode(encoding, "backslashreplace").decode(encoding), style)


def say(*pieces: str | Text, stderr: bool = False) -> None:
    line = Text(" ").join(piece if isinstance(piece, Text) else text(piece) for piece in pieces)
    console(stderr).print(line, soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name begins with ``>`` is aligned to the right. With no names there is no header."""
    grid = Table(box=None, pad_edge=False, show_header=any(name.lstrip(">") for name in columns), header_style="dim")
    for name in columns:
        grid.add_column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    screen = console()
    with screen.capture() as captured:
        screen.print(grid)
    sys.stdout.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    sys.stdout.flush()


def bar(shares: Sequence[tuple[int, str]], largest: int, width: int = 24) -> Text:
    """Sizes side by side, each with its style: the first solid and the rest shaded."""
    blocks = "█░" if (sys.stdout.encoding or "").lower().startswith("utf") else "#-"
    lengths = [(math.ceil(width * size / max(1, largest)), style) for size, style in shares]
    return Text.assemble(*((blocks[min(n, 1)] * length, style) for n, (length, style) in enumerate(lengths)))


def print_json(result: object) -> None:
    print(json.dumps(_plain(result), indent=2, allow_nan=False), flush=True)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, if that is a terminal. It pulses until the size of the work is known."""
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        progress.TimeRemainingColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not sys.stderr.isatty(),
    ) as bars:
        task = bars.add_task(printable(label), total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)


@contextlib.contextmanager
def errors_as_one_line(as_json: bool) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # The reader of a pipe has seen enough, and typer ends quietly.
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _OPTIONAL:  # The library can be installed without those.
            raise
        _fail(errors.ConfigError(f"this needs {_OPTIONAL[package]}."), as_json)
    except (errors.StagewiseError, OSError) as error:
        _fail(error, as_json)


def _fail(error: Exception, as_json: bool) -> None:
    message = " ".join(line.strip() for line in str(error).splitlines())
    if as_json:
        print_json({"error": type(error).__name__, "message": message})
    say(text("error:", "bold red"), message, stderr=True)
    raise typer.Exit(_exit_status(error)) from None


def _exit_status(error: Exception) -> int:
    if isinstance(error, errors.StorageError | errors.CheckpointRemovedError | OSError):
        return STORAGE_FAILURE
    if isinstance(error, errors.CheckpointNotFoundError):
        return WRONG_USE
    findings = errors.CorruptCheckpointError, errors.IncompleteCheckpointError, errors.KeyCollisionError
    return FINDING if isinstance(error, findings) else WRONG_USE


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
