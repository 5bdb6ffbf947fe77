import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from stagewise import ConfigError
from tests.unit.trainer.data.jobs import job, take, tokens_of
from torchtitan.stagewise.data import build_dataloader
from torchtitan.stagewise.data.files.readers import ReadOptions, read_documents

TEXTS = [
    'Café, "naïve"; Größe | 1,5',
    "NA",
    "2024-01-02",
    "007",
    "    indented",
    "Привет 日本語 مرحبا 👩‍🔧",
    "a\u2028b\x0cc",
]
PLAIN = "".join(f"{text}\n" for text in TEXTS)
JSON_LINES = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))


def table(header=("id", "text", "score"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows(
        [header, *((n, text, 0.5) for n, text in enumerate(TEXTS))]
    )
    return out.getvalue()


def parquet(**columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, row_group_size=2)
    return out.getvalue()


def workbook():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return out.getvalue()


def read(name, content, column="text", unit="line", encoding="utf-8", normalization="nfc"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    documents = read_documents(Path(name), ReadOptions(column, unit, encoding, normalization))
    return [text for text in documents if text.strip()]


CLEAN = {"a.txt": PLAIN, "a.jsonl": JSON_LINES, "a.csv": table(), "a.tsv": table(delimiter="\t")}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank-lines": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "no-last-newline": lambda text: text[:-1],
    "ctrl-z": lambda text: text + "\x1a",
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *CLEAN.items(),
        ("a.parquet", parquet(id=range(7), text=TEXTS)),
        ("a.JSONL.gz", gzip.compress(JSON_LINES.encode())),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_format_gives_the_tokens_of_its_text(name, content, tokenizer):
    path = Path("mes données [2024]", name)
    path.parent.mkdir()
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    tokens = tokens_of(TEXTS, tokenizer)
    config = job(path, seq_len=len(tokens) - 1, local_batch_size=1)
    assert take(build_dataloader(1, 0, tokenizer, config), 1) == [tuple(tokens)]


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_saved_another_way_gives_the_same_text(name, form):
    assert read(name, SAVED_AS[form](CLEAN[name])) == TEXTS


@pytest.mark.parametrize("name", CLEAN)
def test_files_joined_end_to_end_give_both_texts(name):
    assert read(name, CLEAN[name].encode("utf-8-sig") * 2) == TEXTS * 2


TWINS = {
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Export of 3 May,,\n,,\n" + table(),
    "empty-rows.csv": table().replace("\n", "\n,,\n9,,1\n"),
    "empty-columns.csv": table().replace("\n", ",,\n"),
    "header-case.csv": table(header=("ID", "Text ", "Score")),
    "index-column.csv": table(header=("", "text", "score")),
    "one-column.csv": "text\n" + PLAIN,
    "empty-records.jsonl": JSON_LINES.replace("\n", '\n{"text": null}\n{"text": ""}\n{}\nnull\n'),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "lines.json": JSON_LINES,
    "trailing-spaces.txt": PLAIN.replace("\n", " \t\n"),
    "no-suffix": PLAIN,
    "unpacked-on-its-way.jsonl.gz": JSON_LINES,
    "misnamed.txt.gz": lzma.compress(PLAIN.encode()),
    "two-members.txt.gz": gzip.compress(PLAIN.encode()[:9]) + gzip.compress(PLAIN.encode()[9:]),
    "two-frames.txt.zst": b"".join(pyarrow.compress(f"{text}\n".encode(), "zstd", asbytes=True) for text in TEXTS),
    "nulls.parquet": parquet(Text=[None, *TEXTS, ""]),
    "categories.parquet": parquet(text=pyarrow.array(TEXTS).dictionary_encode()),
    "parquet-without-suffix": parquet(text=TEXTS),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_file_laid_out_another_way_gives_the_same_text(name):
    assert read(name, TWINS[name]) == TEXTS


def test_lines_above_the_header_are_not_dropped_in_silence(caplog):
    read("title.csv", TWINS["title.csv"])
    assert "Taking line 3 of title.csv for the header" in caplog.text


def test_a_cell_may_hold_line_breaks_and_a_megabyte():
    assert read("a.csv", f'id, text\r\n1, "one\r\n\r\ntwo"\r\n2, {"x" * 2**20}\r\n') == ["one\n\ntwo", "x" * 2**20]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_column_under_another_name_is_offered_and_then_read(name):
    content = CLEAN[name].replace("text", "body") if name in CLEAN else parquet(id=range(7), body=TEXTS)
    with pytest.raises(
        ConfigError, match=rf"{name}.* has no column 'text'; it has 'id', 'body'.*--training.text_column"
    ):
        read(name, content)
    assert read(name, content, column="body") == TEXTS


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\n\nc"])],
)
def test_a_text_file_is_cut_into_the_chosen_unit(unit, documents):
    assert read("a.txt", "\r\na\r\n b\r\n\r\n\r\nc\r\n", unit=unit) == documents


def test_a_named_encoding_is_used_unless_the_file_has_a_mark():
    assert read("a.txt", "café €".encode("cp1252"), encoding="cp1252") == ["café €"]
    assert read("a.txt", "café €".encode("utf-8-sig"), encoding="cp1252") == ["café €"]
    with pytest.raises(ConfigError, match="'ansi!', which is not the name of an encoding"):
        read("a.txt", "a", encoding="ansi!")


def test_normalization_can_be_turned_off():
    assert read("a.txt", "e\u0301", normalization="none") == ["e\u0301"]


REFUSED = {
    "ansi.txt": ("fine\ncafé\n".encode("cp1252"), r"line 2 is not valid utf-8 \(byte 0xe9\).*text_encoding"),
    "unmarked.txt": ("hello".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    "halved.txt": ("hello".encode("utf-16")[:-1], "not valid utf-16"),
    "cut.txt.gz": (gzip.compress(PLAIN.encode())[:-12], "cut short"),
    "cut.txt.zst": (pyarrow.compress(PLAIN.encode(), "zstd", asbytes=True)[:-12], "cut short"),
    "cut.txt.xz": (lzma.compress(PLAIN.encode())[:-12], "cut short"),
    "garbled.txt.gz": (gzip.compress(PLAIN.encode())[:10] + b"\xff" * 40, "damaged"),
    "records.txt": (JSON_LINES, "Rename it to end in .jsonl"),
    "unicode-text.txt": (table(delimiter="\t").encode("utf-16"), "header of a table"),
    "sheet.xlsx": (workbook(), "save it as CSV"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.jsonl": (JSON_LINES[:-9], "line 7 is not valid JSON"),
    "comma.json": ('\n[{"text": "a"},\n{"text": "b",}]', "line 3 is not valid JSON"),
    "strings.jsonl": ('"hello"\n', "line 1 is not a record"),
    "number.jsonl": ('{"text": "a"}\n{"text": 7}\n', "line 2: 'text' holds 7, which is not text"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}\n', "line 1: 'text' holds half of a character"),
    "unquoted.csv": ("id,text\n1,fine\n2,one, two\n", "line 3 does not fit the header in line 1: 3 cells for 2"),
    "spilled.csv": ("id,text,\n1,one, two\n", "line 2 does not fit the header"),
    "short.csv": ("id,text\n1,one\nand two\n", "line 3 does not fit the header"),
    "open-quote.csv": ('id,text\n1,"one\n2,two\n', "line 2 has a double quote that is not closed"),
    "twice.csv": ("text,text\na,b\n", "2 columns named 'text'"),
    "headless.csv": ("1,hello\n2,world\n", "no column 'text'; it has '1', 'hello'"),
    "value.csv": ("id,kind,body\n1,text,hello\n2,code,world\n", "no column 'text'; it has 'id', 'kind', 'body'"),
    "fenced.csv": ("```csv\ntext\nhello\n```\n", "Markdown code fence"),
    "cut.parquet": (parquet(text=TEXTS)[:-20], "not a whole"),
    "lists.parquet": (parquet(text=[["a"]]), r"row 1: 'text' holds \['a'\]"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_could_be_misread_is_refused_by_name_and_cause(name):
    content, cause = REFUSED[name]
    with pytest.raises(ConfigError, match=f"{name}.*{cause}"):
        read(name, content)
