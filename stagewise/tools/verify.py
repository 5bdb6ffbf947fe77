"""Whether a checkpoint is whole and undamaged, and what could not be checked."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from stagewise.checkpoint.format.index import Contents, Role
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import CorruptCheckpointError
from stagewise.names import natural_key, printable, summarize_names
from stagewise.tools.data_checks import DataChecks, check_data
from stagewise.tools.findings import Finding, coverage_findings, file_findings, finding_about
from stagewise.tools.key_heuristics import guess_lost_tensors
from stagewise.tools.paths import open_step
from stagewise.tools.progress import Progress
from stagewise.tools.reference_model import ReferenceModel, Shapes


@dataclass
class Verification:
    path: str
    ok: bool = False
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    tensors: int = 0
    bytes_read: int = 0
    seconds: float = 0.0


def verify_checkpoint(
    path: PathLike | Store, against: ReferenceModel | None = None, progress: Progress | None = None
) -> Verification:
    """Read all of a checkpoint. Damage is a finding; only a path that holds no checkpoint is an error."""
    started = time.monotonic()
    try:
        stored = open_step(path)
    except CorruptCheckpointError as error:
        unread = ["anything else: without its index, the checkpoint cannot be read"]
        return Verification(str(open_store(path)), findings=[Finding("index", str(error))], not_checked=unread)
    with stored:
        contents = stored.contents
        unreadable = list(file_findings(stored))
        checks = check_data(stored, {name for finding in unreadable for name in finding.names}, progress)
    found = [*unreadable, *coverage_findings(contents), *name_findings(contents, against), *_in_data(contents, checks)]
    findings = [finding for finding in found if finding.certain]
    return Verification(
        path=str(stored.store),
        ok=not findings,
        findings=findings,
        warnings=[finding for finding in found if not finding.certain],
        checked=list(_checked(stored, against, checks)),
        not_checked=list(_not_checked(contents, against, checks)),
        tensors=sum(entry.dtype is not None for entry in contents.entries.values()),
        bytes_read=checks.bytes_read,
        seconds=time.monotonic() - started,
    )


def name_findings(contents: Contents, against: ReferenceModel | None) -> list[Finding]:
    """What the names and shapes alone show. A model to compare with settles what signs can only suggest."""
    if not contents.entries:
        return [Finding("missing", "The checkpoint holds nothing at all.")]
    signs = list(guess_lost_tensors(contents)) if contents.layout is None else []
    references = _references(contents, against)
    if not references or any(sign.kind == "prefixed" for sign in signs):
        return signs
    shapes = model_shapes(contents)
    return [*(f for each in references for f in each.compare(shapes)), *(s for s in signs if s.kind == "orphan")]


def model_shapes(contents: Contents) -> Shapes:
    """The model's keys. In a checkpoint from elsewhere, a tensor beside the model, such as a seed, is not one."""
    entries = {name: contents.entries[name] for name in contents.names(Role.MODEL)}
    if contents.format_version is None:
        nested = {name: entry for name, entry in entries.items() if entry.path[:1] == ("model",)}
        entries = nested or {name: entry for name, entry in entries.items() if "." in name} or entries
    return {name: entry.shape if entry.dtype else None for name, entry in entries.items()}


def _references(contents: Contents, against: ReferenceModel | None) -> list[ReferenceModel]:
    recorded = [ReferenceModel.from_layout("the recorded key list", contents.layout)] if contents.layout else []
    return recorded + ([against] if against else [])


def _in_data(contents: Contents, checks: DataChecks) -> Iterator[Finding]:
    if checks.damaged:
        first = checks.damaged[min(checks.damaged, key=natural_key)]
        yield finding_about(
            "checksum", checks.damaged, f"Damaged: {{}}. {first} Restore it from a copy, or use another step."
        )
    for kind, label, names in (("nan", "NaN", checks.nan), ("inf", "Inf", checks.inf)):
        names = names - checks.damaged.keys()
        trained = {name for name in names if contents.entries[name].role in (Role.MODEL, Role.OPTIMIZER)}
        if trained:
            yield finding_about(kind, trained, f"{label} in {{}}. If training diverged, go back to an earlier step.")
        if names - trained:
            yield finding_about(
                kind, names - trained, f"{label} in {{}}, outside the model and optimizer.", certain=False
            )


def _checked(stored: StoredCheckpoint, against: ReferenceModel | None, checks: DataChecks) -> Iterator[str]:
    contents = stored.contents
    yield from ("files and their lengths", "shard coverage", "NaN and Inf")
    if checks.without_crc != contents.file_lengths().keys():
        yield "checksums" if contents.format_version else "the CRCs in its files"
    for reference in _references(contents, against):
        what = "names and shapes" if reference.match_naming(model_shapes(contents)) else "layer numbers"
        yield f"{what} against {printable(reference.source)}"


def _not_checked(contents: Contents, against: ReferenceModel | None, checks: DataChecks) -> Iterator[str]:
    if not _references(contents, against):
        yield (
            "completeness: the checkpoint has no record of the unsplit model, so lost last layers would not show. "
            "Pass --against with the model's config.json or job TOML"
        )
    elif against and not against.match_naming(model_shapes(contents)):
        yield f"names and shapes within layers: {printable(against.source)} does not tell them for this model"
    if contents.format_version is None:
        yield "whether copies that DCP dropped equalled those it kept, and changes to .metadata, which has no checksum"
    if checks.without_crc:
        yield f"changed bytes in {summarize_names(checks.without_crc)}: written without CRCs"
    if checks.unopened:
        yield f"the contents of {summarize_names(checks.unopened)}: not plain data, so not opened"
