"""What a rank prints: the log of the ranks in ``LOG_RANK``, less upstream's noise, and each error once."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import xxhash

from stagewise.errors import ConfigError, LayoutError, StagewiseError

# Stagewise says these things itself, or they say nothing that a user can act on.
_SUPERSEDED = re.compile(
    r"\[GC\]|Building (device mesh|\S+ \S+with)|Successfully created|Model \S+ \S+ size|(validate )?step: |Sleeping 2|"
    r"Pipeline Parallel loss is not visible|Synchronizing and adjusting|ENV\[|Training completed|Applied HSDP|"
    r"Mixed precision training |Setting validation steps to -1|Error running lspci|Total parameter count"
)
_GPU_TALK = re.compile(r"Peak (FLOPS|flops)|CPU (capacity|memory usage)|Failed to use grouped mm")
_HARMLESS_WARNINGS = (
    r"(?s)In (CPU|CUDA|cuda|cpu) autocast, but the target dtype is not supported",  # Float32 needs no autocast.
    r"DTensor random operators may not have complete support on cpu",
    r"(?s).*`?torch.distributed.\S+`? is deprecated",
    r"(?s).*_set_pg_timeout",
)


def set_up_logging(local_rank: int, on_cpu: bool) -> None:
    shown = local_rank in logged_ranks()
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(f"[rank{os.environ.get('RANK', 0)}] %(asctime)s %(label)s%(message)s", "%T"))
    handler.addFilter(lambda record: _label_and_keep(record, on_cpu))
    logging.basicConfig(level=logging.INFO if shown else logging.CRITICAL, handlers=[handler], force=True)
    for library in ("httpx", "httpx2", "botocore", "aiobotocore"):
        logging.getLogger(library).setLevel(logging.WARNING if shown else logging.CRITICAL)
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    for message in _HARMLESS_WARNINGS if shown else ("",):
        warnings.filterwarnings("ignore", message=message)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For reading a config in the launcher. The ranks will say all that there is to say about it."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def logged_ranks() -> set[int]:
    """The local ranks whose log is shown, as in torchtitan."""
    text = os.environ.get("LOG_RANK", "").strip() or "0"
    if not re.fullmatch(r"[0-9]+( *, *[0-9]+)*", text):
        raise ConfigError(
            f"LOG_RANK is {text!r}. Give the ranks whose log to show, such as LOG_RANK=0 or LOG_RANK=0,1."
        )
    return set(map(int, text.split(",")))


def report(error: StagewiseError) -> int:
    """Print an error, unless another rank of this node just has, and return the exit status for it."""
    message = f"{type(error).__name__}: {error}"
    if _first_to_say(message):
        print(message, file=sys.stderr, flush=True)
    return 2 if isinstance(error, ConfigError | LayoutError) else 1


def _first_to_say(message: str) -> bool:
    """torchrun gives the ranks of one attempt sibling folders for their error files."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name == "error.json":
        with contextlib.suppress(OSError):
            try:
                (error_file.parent.parent / xxhash.xxh3_64_hexdigest(message.encode(errors="replace"))).touch(
                    exist_ok=False
                )
            except FileExistsError:
                return False
    return True


def _label_and_keep(record: logging.LogRecord, on_cpu: bool) -> bool:
    record.label = f"{record.levelname}: " if record.levelno > logging.INFO else ""
    if record.name != "root":  # Upstream logs to the root logger.
        return True
    message = re.sub(r"\x1b\[[0-9;]*m", "", record.getMessage())
    return not (_SUPERSEDED.match(message) or (on_cpu and _GPU_TALK.match(message)))
