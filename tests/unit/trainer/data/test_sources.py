import os
from pathlib import Path

import datasets
import pytest

from stagewise import ConfigError
from tests.unit.trainer.data.jobs import feed, job, sentences, windows_of, write_shards
from torchtitan.stagewise.data import hub
from torchtitan.stagewise.data.sources import find_corpus


def documents(*args, **kwargs):
    return list(find_corpus(job(*args, **kwargs), "training").documents())


def write(*names):
    """Each file holds its own name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def test_a_folder_is_read_in_natural_order_without_the_files_about_it(caplog):
    write("d/10.txt", "d/2.txt", "d/sub/1.md", "d/README.md", "d/.git/x.txt", "d/._2.txt", "d/~$2.txt", "d/cover.png")
    Path("d/sub/loop").symlink_to("..")
    assert documents("d") == ["d/2.txt", "d/10.txt", "d/sub/1.md"]
    assert "no known format: cover.png" in caplog.text


def test_a_folder_that_mixes_splits_is_refused_and_a_glob_reads_either_or_both():
    write("d/wiki.train.txt", "d/wiki.valid.txt", "d/latest.txt")
    with pytest.raises(ConfigError, match=r"both training data and wiki.valid.txt.*d/\*\*/\*train\*'"):
        documents("d")
    assert documents("d/**/*train*") == ["d/wiki.train.txt"]
    assert documents("d/**/*.txt") == ["d/latest.txt", "d/wiki.train.txt", "d/wiki.valid.txt"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("é [1]/*.txt", ["é [1]/a.txt", "é [1]/b [x].txt"]),
        ("é [1]/**/c.*", ["é [1]/sub/c.raw"]),
        ("é [1]/[ab].txt", ["é [1]/a.txt"]),
        ("é [1]/b [x].txt", ["é [1]/b [x].txt"]),
        ("~/é [1]/a.txt", ["é [1]/a.txt"]),
        ("é 1*", ["é 1/a.txt"]),
    ],
)
def test_brackets_are_a_pattern_only_where_no_such_path_exists(pattern, expected, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    write("é [1]/a.txt", "é [1]/b [x].txt", "é [1]/sub/c.raw", "é 1/a.txt")
    assert documents(pattern) == expected


def test_dataset_path_takes_the_place_of_the_built_in_text():
    write("mine.txt")
    assert documents("pydoc", dataset_path="mine.txt") == ["mine.txt"]


def test_a_dataset_saved_to_disk_is_read():
    datasets.Dataset.from_dict({"body": ["one", None, "two"]}).save_to_disk("saved")
    assert documents("saved", text_column="body") == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "path"), [("c4_test", "tests/assets/c4_test"), ("c4_mini", "torchtitan/datasets/c4_mini")]
)
def test_the_test_data_of_a_checkout_is_read_if_it_is_there(name, path):
    with pytest.raises(ConfigError, match=f"{path} is not here. Pass --training.dataset pydoc for"):
        documents(name)
    Path(path).parent.mkdir(parents=True)
    texts = write_shards(path)
    assert documents(name) == texts


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("pydocs", "neither a file or folder.*Did you mean 'pydoc'"),
        ("", "neither a file or folder"),
        ("d/trian.txt", "trian.txt does not exist. Did you mean 'train.txt'"),
        ("d/more", "more does not exist"),
        ("absent/a.jsonl.gz", "a.jsonl.gz does not exist"),
        ("d/*.csv", "No data file matches"),
        ("pictures", "holds no text, JSON Lines, CSV or Parquet file, only a.png"),
        ("pipe", "is a pipe or a device"),
        ("links", "Cannot read .*gone.txt: No such file"),
    ],
)
def test_a_source_that_is_not_there_is_named(dataset, message):
    write("d/train.txt", "pictures/a.png", "links/a.txt")
    os.mkfifo("pipe")
    Path("links/gone.txt").symlink_to("nowhere")
    with pytest.raises(ConfigError, match=message):
        documents(dataset)


def test_a_registered_loader_gets_dataset_path_and_its_processor_is_used(register):
    register("mine", lambda path: datasets.Dataset.from_dict({"q": [path], "a": ["yes"]}), "{0[q]}? {0[a]}".format)
    assert documents("Mine") == ["somewhere? yes"]
    assert documents("mine", dataset_path="elsewhere") == ["elsewhere? yes"]


def test_a_changed_processor_is_not_served_from_the_old_cache(register, tokenizer):
    for processor in (lambda row: row["text"].upper(), lambda row: row["text"].lower()):
        register("mine", lambda path: datasets.Dataset.from_dict({"text": sentences(5)}), processor)
        seen, _ = feed(job("mine", shuffle=False), tokenizer, ranks=1, samples=2)
        assert seen == windows_of([processor({"text": text}) for text in sentences(5)], tokenizer)[:2]


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (lambda path: 1 / 0, r"Cannot open the data set mine \(somewhere\): ZeroDivisionError"),
        (lambda path: datasets.DatasetDict(), "returned a DatasetDict.*pass a split"),
        (lambda path: datasets.Dataset.from_dict({"body": ["a"]}), "Cannot read mine: KeyError: 'text'"),
    ],
)
def test_a_registered_loader_that_fails_is_named(loader, message, register):
    register("mine", loader)
    with pytest.raises(ConfigError, match=message):
        documents("mine")


def test_upstreams_c4_streams_from_a_local_copy_and_resumes_on_more_ranks(tokenizer):
    texts = write_shards("c4")
    Path("c4/README.md").write_text("---\nconfigs:\n- config_name: en\n  data_files: part-*.jsonl\n---\n")
    config = job("c4", dataset_path="./c4", shuffle=False)
    assert find_corpus(config, "training").streamed
    before, state = feed(config, tokenizer, ranks=1, samples=30)
    after, _ = feed(config, tokenizer, ranks=2, samples=20, state=state)
    assert before + after == windows_of(texts, tokenizer)[:50]


def test_a_stream_can_be_cached_instead(register, tokenizer):
    for texts in (sentences(9), sentences(9, start=50)):
        rows = datasets.Dataset.from_dict({"text": texts})
        register("mine", lambda path, rows=rows: rows.to_iterable_dataset(num_shards=3))
        seen, state = feed(job("mine", dataset_mode="cache", shuffle=False), tokenizer, ranks=2, samples=8)
        assert seen == windows_of(texts, tokenizer)[:8]
        assert state["cursor"] == {"per_epoch": len(windows_of(texts, tokenizer))}


def test_a_stream_with_its_own_shuffle_buffer_resumes_without_losing_the_buffer(register, tokenizer):
    rows = datasets.Dataset.from_dict({"text": sentences(1500)})
    register("mine", lambda path: rows.to_iterable_dataset().shuffle(seed=1, buffer_size=100))
    config = job("mine", seq_len=999)
    expected, _ = feed(config, tokenizer, ranks=1, samples=30)
    _, state = feed(config, tokenizer, ranks=1, samples=26)
    assert state["cursor"]["row"] > 0
    assert feed(config, tokenizer, ranks=2, samples=4, state=state)[0] == expected[26:]


@pytest.mark.parametrize(
    ("name", "section", "asked"),
    [
        ("owner/corpus", "training", (None, "train")),
        ("owner/corpus:en", "validation", ("en", "validation")),
        ("owner/corpus::test", "validation", (None, "test")),
    ],
)
def test_a_hub_name_is_streamed_with_its_subset_and_split(name, section, asked, monkeypatch):
    rows = {
        ("owner/corpus", *asked, True): datasets.Dataset.from_dict({"text": ["a", " ", "b"]}).to_iterable_dataset(2)
    }
    monkeypatch.setattr(hub, "require_dataset", lambda name: None)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda path, name, split, streaming, revision: rows[path, name, split, streaming]
    )
    config = job()
    getattr(config, section).dataset = name
    corpus = find_corpus(config, section)
    assert (corpus.streamed, list(corpus.documents())) == (True, ["a", "b"])
