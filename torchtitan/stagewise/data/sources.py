"""Decides what ``dataset`` and ``dataset_path`` stand for: built-in text, files, a registered loader or a hub name."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, replace
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from torchtitan.hf_datasets import DatasetConfig

from stagewise.errors import ConfigError
from stagewise.huggingface import could_be_hub_name
from stagewise.names import suggest
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.data import hub
from torchtitan.stagewise.data.builtin_text import CORPORA
from torchtitan.stagewise.data.corpus import Corpus, content_of
from torchtitan.stagewise.data.files.listing import find_files
from torchtitan.stagewise.data.files.readers import READERS, ReadOptions, format_suffix, read_documents
from torchtitan.stagewise.data.files.records import (
    DEFAULT_COLUMN,
    Document,
    document_in,
    document_of_arrow,
    without_nulls,
)

Section = Literal["training", "validation"]

_UPSTREAM_TABLE = "torchtitan.hf_datasets.text_datasets"
_UPSTREAM_STREAMS = ("c4", "c4_validation")
_UPSTREAM_C4 = "allenai/c4"
_ROWS_IN_VERSION = 100
_CHECKOUT_DATA = {"c4_test": "tests/assets/c4_test", "c4_mini": "torchtitan/datasets/c4_mini"}


def find_corpus(job_config: JobConfig, section: Section, revisions: Mapping[str, str] | None = None) -> Corpus:
    """The corpus of a section. Only a registered loader is called, to learn whether it streams.

    Args:
        revisions: The commit to read of each data set on the Hub; by default the newest.
    """
    corpus = _find(job_config, section, revisions or {})
    mode = job_config.training.dataset_mode
    # The mode is chosen for the size of the training data, which says nothing about the validation data.
    if mode == "auto" or section == "validation":
        return corpus
    return replace(corpus, streamed=mode == "stream", caches_chats=False)


def hub_repositories(job_config: JobConfig) -> list[str]:
    """The data sets on the Hub that a job reads."""
    sections: list[Any] = [job_config.training, *([job_config.validation] if job_config.validation.enable else [])]
    return sorted({settings.dataset.partition(":")[0] for settings in sections if _is_on_hub(settings)})


def _is_on_hub(settings: Any) -> bool:
    name = settings.dataset
    return "/" in name and not (settings.dataset_path or is_registered(name) or _is_path(name))


def is_registered(name: str) -> bool:
    """Whether upstream's table has a loader of that name, other than the one for its checkout's test data."""
    name = name.lower()
    entry = _imported_table().get(name)
    return name in _UPSTREAM_STREAMS or (entry is not None and entry.path != _CHECKOUT_DATA.get(name))


def _imported_table() -> dict[str, DatasetConfig]:
    """Whoever added a loader has imported the table. Importing it ourselves would import `datasets`."""
    return getattr(sys.modules.get(_UPSTREAM_TABLE), "DATASETS", {})


def _find(job_config: JobConfig, section: Section, revisions: Mapping[str, str]) -> Corpus:
    training, settings = job_config.training, getattr(job_config, section)
    name, path = settings.dataset, settings.dataset_path
    options = ReadOptions(training.text_column, training.text_unit, training.text_encoding, training.text_normalization)
    if is_registered(name):
        entry = import_module(_UPSTREAM_TABLE).DATASETS[name.lower()]
        return _from_loader(name, entry, path or entry.path)
    if checkout_path := _CHECKOUT_DATA.get(name.lower()):
        return _from_disk(_require_checkout_data(name, path or checkout_path, section), options)
    if not path and name.lower() in CORPORA:
        return _from_memory(name.lower(), CORPORA[name.lower()]())
    if path or _is_path(name):
        return _from_disk(path or name, options)
    if _is_on_hub(settings):
        return _from_hub(name, "train" if section == "training" else "validation", options.column, revisions)
    known = [*CORPORA, *_UPSTREAM_STREAMS, *filter(is_registered, _imported_table())]
    raise ConfigError(
        f"{section}.dataset is {name!r}, which is neither a file or folder, nor a Hugging Face name (owner/name), "
        f"nor one of {', '.join(dict.fromkeys(known))}.{suggest(name, known)}"
    )


def _is_path(name: str) -> bool:
    path = Path(name).expanduser()
    return bool(name) and (
        path.exists() or format_suffix(path) in READERS or not could_be_hub_name(name.partition(":")[0])
    )


def _require_checkout_data(name: str, location: str, section: Section) -> str:
    if Path(location).expanduser().exists():
        return location
    builtin = "pydoc" if section == "training" else "pydoc_validation"
    unset = "" if location in _CHECKOUT_DATA.values() else f' --{section}.dataset_path ""'
    raise ConfigError(
        f"{name} is test data of a torchtitan checkout, and {location} is not here. "
        f"Pass --{section}.dataset {builtin}{unset} for the built-in text, or give the path of your own files."
    )


def _from_memory(name: str, documents: list[str]) -> Corpus:
    def open_dataset() -> Any:
        return _datasets().Dataset.from_dict({"text": documents})

    return Corpus(name, lambda: documents, open_dataset, _as_read, streamed=False)


def _from_disk(location: str, options: ReadOptions) -> Corpus:
    folder = Path(location).expanduser().absolute()
    if (folder / "state.json").is_file() and (arrow_files := sorted(folder.glob("*.arrow"))):
        load = partial(_opened, location, lambda: _datasets().load_from_disk(str(folder)))
        extract = partial(document_of_arrow, options.column)
        return Corpus(location, partial(_stamps, arrow_files, options), load, extract, streamed=False)
    files = find_files(location)

    def open_dataset() -> Any:
        # from_generator() would do the same, but needs a writable Hugging Face cache and leaves a lock file in it.
        datasets = _datasets()
        rows = datasets.iterable_dataset.ExamplesIterable(_rows, {"files": files, "options": options})
        return datasets.IterableDataset(rows)

    return Corpus(location, partial(_stamps, files, options), open_dataset, _as_read, streamed=False)


def _rows(files: list[Path], options: ReadOptions) -> Iterator[tuple[int, dict[str, Document]]]:
    return enumerate({"text": document} for file in files for document in read_documents(file, options))


def _as_read(row: dict[str, Any], place: str) -> Document:
    return row["text"]


def _stamps(files: list[Path], options: ReadOptions) -> object:
    try:
        stats = [(str(file.resolve()), file.stat()) for file in files]
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from error
    # A copy that keeps size and modification time (cp -p, rsync, tar) still has a new change time.
    return astuple(options), [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _from_hub(name: str, default_split: str, column: str, revisions: Mapping[str, str]) -> Corpus:
    repository, _, rest = name.partition(":")
    subset, _, split = rest.partition(":")
    split, revision = split or default_split, revisions.get(repository)

    def load() -> Any:
        hub.require_dataset(repository)
        return _datasets().load_dataset(
            repository, subset or None, split=split, streaming=True, revision=revision or None
        )

    version = [repository, subset, split, column, *([revision] if revision else [])]
    extract = partial(document_of_arrow, column)
    return Corpus(name, lambda: version, partial(_opened, name, load), extract, streamed=True, caches_chats=True)


def _from_loader(name: str, entry: DatasetConfig, path: str) -> Corpus:
    datasets = _datasets()
    if path == _UPSTREAM_C4:
        hub.require_dataset(path)
    dataset = _opened(f"{name} ({path})", partial(entry.loader, path))
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        raise ConfigError(
            f"The loader of {name} returned a {type(dataset).__name__}, not a Dataset or an IterableDataset. "
            "If it calls load_dataset, pass a split."
        )

    def version() -> object:
        # What a processor does can also change through the functions that it calls, so its results count too.
        first_texts = _opened(name, first_contents)
        code = [_source_of(entry.loader), _source_of(entry.sample_processor)]
        return [name, path, getattr(dataset, "_fingerprint", None), code, first_texts]

    def first_contents() -> list[str]:
        rows = enumerate(islice(dataset, _ROWS_IN_VERSION), 1)
        return [content_of(extract(row, f"{name}, row {number}")) for number, row in rows]

    def extract(row: dict[str, Any], place: str) -> Document:
        result = entry.sample_processor(row)
        if isinstance(result, dict):
            return document_of_arrow(DEFAULT_COLUMN, result, place)
        return document_in(without_nulls(result), {}, "sample_processor(row)", place)

    return Corpus(name, version, lambda: dataset, extract, streamed=isinstance(dataset, datasets.IterableDataset))


def _source_of(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function.func if isinstance(function, partial) else function)
    except (OSError, TypeError):
        return ""


def _opened(name: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except ConfigError:
        raise
    except Exception as error:  # A user's loader may raise anything, and `datasets` nearly does.
        raise ConfigError(f"Cannot open the data set {name}: {type(error).__name__}: {error}") from error


def _datasets() -> Any:
    import datasets

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    return datasets
