"""Every way to store a conversation gives the same one, and a bad record is named."""

import csv
import gzip
import json
import unicodedata
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest

from stagewise import ConfigError
from tests.unit.trainer.data.chats import chat_job, first_rows, save_tokenizer, turns, write_records
from torchtitan.stagewise.data import hub, prepare_data
from torchtitan.stagewise.data.files import json_reader
from torchtitan.stagewise.data.sources import find_corpus

PAIRS = [('Café, "x"?', "NA"), ("007", "two\nlines")]
EXPECTED = [f"<open>user\n{q}<close>\n<open>assistant\n{{{a}<close>}}\n" for q, a in PAIRS]
FORMS = {
    "messages": lambda q, a: {"id": 1, "prompt": "ignored", "messages": turns(q, a)},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "pair": lambda q, a: {"prompt": q, "completion": a},
    "pair of lists": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
    "parts": lambda q, a: {"messages": turns(*([{"type": "text", "text": text}] for text in (q, a)))},
    "capitals": lambda q, a: {"Messages": [{"Role": "User", "Content": q}, {"Role": "Assistant", "Content": a}]},
    "json string": lambda q, a: {"messages": json.dumps(turns(q, a)), "tools": "", "system": ""},
    "decomposed": lambda q, a: {"messages": turns(unicodedata.normalize("NFD", q), a)},
}


def records(form="messages"):
    return [FORMS[form](*pair) for pair in PAIRS]


@pytest.fixture(autouse=True)
def model(isolated):
    save_tokenizer("model")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_record_is_recognized_with_no_key(form):
    blank = [{}, None, dict.fromkeys(records(form)[0])]
    assert first_rows(chat_job(write_records([*blank, *records(form)])), 2) == EXPECTED


def save_as(name, rows):
    if name.endswith(".csv"):
        with open(name, "w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(rows)
    elif name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    elif name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(json.dumps(rows, indent=1).encode("utf-16")))
    else:
        datasets.Dataset.from_list(rows).save_to_disk(name)
    return name


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.csv", "pair"), ("a.csv", "json string"), ("a.parquet", "messages"), ("a.json.gz", "sharegpt"), ("d", "pair")],
)
@pytest.mark.parametrize("mode", ["cache", "stream"])
def test_each_kind_of_file_holds_conversations(name, form, mode):
    assert first_rows(chat_job(save_as(name, records(form)), dataset_mode=mode), 2) == EXPECTED


@pytest.mark.parametrize("processor", [lambda row: row, lambda row: row["messages"]])
def test_a_registered_processor_may_return_a_record_or_its_messages(processor, register):
    register("mine", lambda path: datasets.Dataset.from_list(records()), processor)
    assert first_rows(chat_job("mine"), 2) == EXPECTED


def test_conversations_on_the_hub_are_all_checked_before_the_launch(monkeypatch):
    rows = {"owner/good": records(), "owner/bad": [*records() * 1000, {"messages": turns("no answer")}]}
    monkeypatch.setattr(hub, "repository_facts", lambda name, kind: {"sha": "commit"})
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *_, **__: datasets.Dataset.from_list(rows[name]).to_iterable_dataset()
    )
    with pytest.raises(ConfigError, match="owner/bad, row 2001 has no answer"):
        prepare_data(chat_job("owner/bad"), 264)
    prepare_data(chat_job("owner/good"), 264)
    rows.clear()
    assert first_rows(chat_job("owner/good"), 2) == EXPECTED


def test_a_text_column_wins_unless_another_is_named():
    write_records([{"text": "plain", "chosen": turns(*pair), "messages": turns("q", "a")} for pair in PAIRS])
    assert list(find_corpus(chat_job(), "training").documents()) == ["plain", "plain"]
    assert first_rows(chat_job(text_column="chosen"), 2) == EXPECTED
    with pytest.raises(ConfigError, match="has no column 'choosen'"):
        first_rows(chat_job(text_column="choosen"))


def test_a_call_keeps_its_own_arguments_in_sharegpts_form_and_in_parquet():
    calls = [{"name": "sky", "arguments": {"in": "Oslo"}}, {"name": "add", "arguments": {"x": 1}}]
    sharegpt = [[{"from": "human", "value": "q"}, {"from": "function_call", "value": json.dumps(c)}] for c in calls]
    write_records({"system": "S", "conversations": conversation} for conversation in sharegpt)
    openai = [[*turns("q", system="S"), {"role": "assistant", "tool_calls": [{"function": c}]}] for c in calls]
    save_as("a.parquet", [{"messages": messages} for messages in openai])
    start = "<open>system\nS<close>\n<open>user\nq<close>\n<open>assistant\n"
    expected = [start + '{sky{"in": "Oslo"}<close>}\n', start + '{add{"x": 1}<close>}\n']
    assert first_rows(chat_job(), 2) == first_rows(chat_job("a.parquet"), 2) == expected


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "asistant", "content": "a"}]}, "message 1 has the unknown role.*mean 'assistant'"),
        ({"messages": [{"content": "a"}]}, "message 1 has no role"),
        ({"messages": turns("q", None)}, 'message 2 has no "content"'),
        ({"messages": turns("q", " ")}, "an answer is empty"),
        ({"messages": turns("q")}, "has no answer"),
        ({"messages": turns("q", 42)}, "holds 42, which is not text"),
        ({"messages": turns([{"type": "image_url", "image_url": "a.png"}], "a")}, "remove any media"),
        ({"messages": turns("q", "\ud83d")}, "half of a character"),
        ({"messages": ["q", "a"]}, "is not a list of messages"),
        ({"messages": "[{'role': 'user'}]"}, "is not valid JSON"),
        ({"messages": [*turns("q"), {"role": "assistant", "tool_calls": ["sky"]}]}, "is no tool call"),
        ({"messages": [*turns("q"), {"role": "assistant", "content": "a", "weight": 0.5}]}, "the weight 0.5"),
        ({"messages": turns("q", "a"), "tools": ["sky"]}, "Give a list of JSON schemas"),
        ({"prompt": "q", "completion": None}, "has an empty completion"),
        ({"prompt": "q", "response": "a"}, "both 'prompt' and 'completion'"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(record, cause):
    with pytest.raises(ConfigError, match=f"chats.jsonl, line 3.*{cause}"):
        list(find_corpus(chat_job(write_records([*records(), record])), "training").documents())


def test_text_and_conversations_are_not_mixed():
    for rows, message in [
        ([*records(), {"text": "a"}], "record after .*line 2 is plain text"),
        ([{"text": "a"}, *records()], "line 2 is a conversation"),
    ]:
        with pytest.raises(ConfigError, match=message):
            first_rows(chat_job(write_records(rows)))


def test_conversations_in_a_file_named_as_plain_text_are_refused():
    with pytest.raises(ConfigError, match=r"Rename it to end in \.jsonl"):
        first_rows(chat_job(write_records(records(), "chats.txt")))


@pytest.mark.parametrize("indent", [None, 1])
def test_a_list_of_records_is_read_a_piece_at_a_time_and_keeps_its_lines(indent, monkeypatch):
    monkeypatch.setattr(json_reader, "_PIECE_CHARACTERS", 7)
    rows = [*records(), None, {"text": "\ufeff" * 20}]
    Path("a.json").write_text(json.dumps(rows, indent=indent, ensure_ascii=False)[:-1] + ", oops]")
    reader = json_reader.read_records(Path("a.json"), "utf-8")
    places, found = zip(*(next(reader) for _ in rows), strict=True)
    assert (list(found), places[1]) == (rows, f"a.json, line {16 if indent else 1}, record 2")
    with pytest.raises(ConfigError, match=f"line {34 if indent else 1} is not valid JSON"):
        next(reader)
