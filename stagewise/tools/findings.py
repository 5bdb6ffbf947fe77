"""What a check reports, and the checks of a checkpoint's files that read no data."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from stagewise.checkpoint.format.index import Contents, covers_once
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.errors import CorruptCheckpointError
from stagewise.names import natural_key, printable, summarize_names


@dataclass(frozen=True)
class Finding:
    kind: str
    """A word for scripts, such as ``missing`` or ``checksum``."""
    message: str
    names: tuple[str, ...] = ()
    """Every name concerned. The message only sums them up."""
    certain: bool = True
    """If false, a sound checkpoint can look like this too, and it is only a warning."""


def finding_about(kind: str, names: Iterable[str], message: str, certain: bool = True) -> Finding:
    """A finding whose message has the summary of ``names`` in place of its first ``{}``."""
    ordered = tuple(sorted(names, key=natural_key))
    return Finding(kind, message.replace("{}", summarize_names(ordered), 1), ordered, certain)


def file_findings(stored: StoredCheckpoint) -> Iterator[Finding]:
    """Data files that are missing or too short, with the names that are lost with each. A mirror makes up for one."""
    contents = stored.contents
    for file, needed in sorted(contents.file_lengths().items()):
        copies = [file, contents.mirrors[file]] if file in contents.mirrors else [file]
        lengths = {copy: stored.store.size(copy) for copy in copies}
        problems = {}
        for copy, length in lengths.items():
            if length is None or length < needed:
                problem = "is missing" if length is None else f"is cut short at {length:,} of {needed:,} bytes"
                problems[copy] = f"{printable(copy)} {problem}"
        if not problems:
            continue
        stored.require_present()
        if len(problems) < len(copies):
            yield from (mirror_finding(copy, f"{problem}.") for copy, problem in problems.items())
            continue
        readable, lost = max(length or 0 for length in lengths.values()), []
        for name, entry in contents.entries.items():
            if file not in entry.files:
                continue
            # A file that has lost its footer has lost the checksums of all its chunks.
            if stored.index or any(c.file == file and c.offset + c.length > readable for c in entry.chunks):
                lost.append(name)
        message = f"{' and '.join(problems.values())}, which loses {summarize_names(lost)}. Restore it from a copy."
        yield Finding("file", message, tuple(lost))


def index_findings(stored: StoredCheckpoint, reported: Collection[Finding]) -> Iterator[Finding]:
    """Damage to the footers, beyond what ``file_findings`` has ``reported``."""
    contents, index = stored.contents, stored.index
    if index is None:
        return
    for file, needed in sorted(contents.file_lengths().items()):
        copies = [file, contents.mirrors[file]] if file in contents.mirrors else [file]
        whole = [copy for copy in copies if not reported or (stored.store.size(copy) or 0) >= needed]
        problems = {}
        for copy in whole:
            try:
                index.check_footer(file, copy)
            except CorruptCheckpointError as error:
                problems[copy] = str(error)
        if len(problems) < len(whole):
            yield from (mirror_finding(copy, problem) for copy, problem in problems.items())
        elif problems:
            lost = [name for name, entry in contents.entries.items() if file in entry.files]
            message = f"{' '.join(problems.values())} That loses {summarize_names(lost)}. Restore it from a copy."
            yield Finding("file", message, tuple(lost))


def metadata_findings(stored: StoredCheckpoint) -> Iterator[Finding]:
    try:
        stored.check_metadata()
    except CorruptCheckpointError as error:
        yield Finding("metadata", f"{error} Stagewise still loads the step, and stock DCP may not. Restore the file.")


def mirror_finding(file: str, problem: str) -> Finding:
    """One of the two copies of a file of frozen weights is damaged. ``names`` has the file."""
    message = f"{problem} The step still loads from the file's other copy: copy that over {printable(file)}."
    return Finding("mirror", message, (file,))


def coverage_findings(contents: Contents) -> Iterator[Finding]:
    torn = []
    last: dict[object, object] = {}  # Tensors that are sharded alike may share their boxes.
    for name, entry in contents.entries.items():
        boxes = entry.boxes if entry.dtype else None
        if boxes is None or last.get((entry.shape, len(boxes))) is boxes:
            continue
        if covers_once(entry.shape, boxes):
            last[entry.shape, len(boxes)] = boxes
        else:
            torn.append(name)
    if torn:
        yield finding_about(
            "coverage", torn, "The shards of {} overlap or leave gaps: not every rank's part was saved."
        )
