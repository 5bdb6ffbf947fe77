"""Whether a checkpoint is whole and undamaged, and what could not be checked."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from stagewise.checkpoint.format.index import PER_RANK_KEY, Contents, Role
from stagewise.checkpoint.format.key_patterns import is_random_state
from stagewise.checkpoint.format.keys import find_model_keys, has_guessed_roles, likely_model_keys
from stagewise.checkpoint.format.other_writers import CONFLICTS
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import CheckpointNotFoundError, CheckpointRemovedError, CorruptCheckpointError
from stagewise.names import natural_key, printable, summarize_names
from stagewise.tools.data_checks import DataChecks, check_data
from stagewise.tools.findings import (
    Finding,
    coverage_findings,
    file_findings,
    finding_about,
    index_findings,
    metadata_findings,
    mirror_finding,
)
from stagewise.tools.key_heuristics import REPAIR_PREFIXES, guess_lost_tensors, prefixed_keys, trained_parameters
from stagewise.tools.paths import open_step
from stagewise.tools.progress import Progress
from stagewise.tools.reference_model import ReferenceModel, Shapes

_MOST_LISTINGS = 3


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


def verify_steps(
    run: RunFolder, against: ReferenceModel | None = None, progress: Progress | None = None
) -> Iterator[tuple[int, Verification | None]]:
    """Each committed step with its result, oldest first. It is ``None`` if the step was removed while it was read."""
    for _ in range(_MOST_LISTINGS):  # If every step was removed, the job has saved newer ones.
        steps, verified_any = run.steps(), False
        if not steps:
            raise CheckpointNotFoundError(f"{run.store} has no committed step. `stagewise inspect` lists what it has.")
        for step in steps:
            try:
                result, verified_any = verify_checkpoint(run.step(step), against, progress), True
            except CheckpointNotFoundError:
                if run.step(step).is_link:  # Retention leaves links alone.
                    raise
                result = None
            yield step, result
        if verified_any:
            return
    raise CheckpointRemovedError(
        f"every step of {run.store} was removed while it was read. Have the job keep more steps, or verify a copy."
    )


def verify_checkpoint(
    path: PathLike | Store, against: ReferenceModel | None = None, progress: Progress | None = None
) -> Verification:
    """Read all of a checkpoint. Damage is a finding; only a path that holds no checkpoint is an error."""
    started = time.monotonic()
    try:
        stored = open_step(path)
        if stored.index:
            stored.index.check_pages()
    except CorruptCheckpointError as error:
        unread = ["anything else: without its index, the checkpoint cannot be read"]
        return Verification(str(open_store(path)), findings=[Finding("index", str(error))], not_checked=unread)
    with stored:
        contents = stored.contents
        unreadable = list(file_findings(stored))
        unreadable += [*index_findings(stored, tuple(unreadable)), *metadata_findings(stored)]
        checks = check_data(stored, {name for finding in unreadable for name in finding.names}, progress)
    for file, damage in sorted(checks.damaged_copies.items()):
        if not any(file in finding.names for finding in unreadable):
            unreadable.append(mirror_finding(file, damage))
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
    """What the names and shapes alone show. Where there is a model to compare with, nothing is guessed."""
    if not contents.entries:
        return [Finding("missing", "The checkpoint holds nothing at all.")]
    references = _references(contents, against)
    # As in likely_model_keys, a name with no dot lies in no module.
    conflicts = [name for name in contents.details.get(CONFLICTS, ()) if "." in name and not is_random_state(name)]
    found = []
    if conflicts:
        message = (
            f"The ranks wrote different values under {{}}, so no one model can be read. Each rank's is under "
            f"{PER_RANK_KEY}.N. If they were stages that each numbered their layers from 0, that is a collision."
        )
        found.append(finding_about("collision", conflicts, message))
    if not references:
        return found or list(guess_lost_tensors(contents))
    for reference in references:
        found += reference.compare(model_shapes(contents, reference))
    if contents.layout is None and any(finding.certain for finding in found) and (prefixed := prefixed_keys(contents)):
        message = f"{{}} are not the model's names, and seem to carry a stage's prefix. {REPAIR_PREFIXES}"
        return [finding_about("prefixed", prefixed, message)]
    return found


def model_shapes(contents: Contents, reference: ReferenceModel | None = None) -> Shapes:
    """The shapes of the model's keys. ``reference`` shows which those are, as the live model does in a load."""
    shapes = {name: entry.shape if entry.dtype else None for name, entry in contents.entries.items()}
    likely = {name: shapes[name] for name in likely_model_keys(contents)}
    fit = reference.match_naming(likely) if reference and has_guessed_roles(contents) else None
    if fit is None:
        return likely
    naming, prefix = fit
    keys = find_model_keys(contents, naming.shapes, prefix)
    # A name with no dot, such as rng_state, lies in no module.
    return {key: shapes.get(key) for key in keys if key in likely or key.removeprefix(prefix) in naming.shapes}


def _references(contents: Contents, against: ReferenceModel | None) -> list[ReferenceModel]:
    recorded = [ReferenceModel.from_layout("the recorded key list", contents.layout)] if contents.layout else []
    return recorded + ([against] if against else [])


def _in_data(contents: Contents, checks: DataChecks) -> Iterator[Finding]:
    if checks.damaged:
        first = checks.damaged[min(checks.damaged, key=natural_key)]
        yield finding_about(
            "checksum", checks.damaged, f"Damaged: {{}}. {first} Restore it from a copy, or use another step."
        )
    nan = checks.nan - checks.damaged.keys()
    trained = nan & _trained_state(contents) if nan else nan
    if trained:
        yield finding_about("nan", trained, "NaN in {}. If training diverged, go back to an earlier step.")
    if nan - trained:
        message = "NaN in {}. A guess: no optimizer here trains it, so it may be meant."
        yield finding_about("nan", nan - trained, message, certain=False)
    if inf := checks.inf - checks.damaged.keys():
        message = "Inf in {}. A guess: training diverged, unless it is a mask or a bound."
        yield finding_about("inf", inf, message, certain=False)


def _trained_state(contents: Contents) -> set[str]:
    """Optimizer state, and the weights that have some. If none has, any of the model's keys may be trained."""
    weights = trained_parameters(contents) & contents.entries.keys() or likely_model_keys(contents)
    return {*weights, *contents.names(Role.OPTIMIZER)}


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
