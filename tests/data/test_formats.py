"""A file as people save it gives the rows of a clean one, or a message that names the cause."""

import json

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from sio import UserError
from sio.data import formats
from sio.data.formats import read_table
from sio.data.sources import read_source

from conftest import write_rows

ROWS = [("NA", "007"), ("café, “so” good", "None"), ("two\nlines", "null")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
CLEAN = 'text,label\nNA,007\n"café, “so” good",None\n"two\nlines",null\n'


def pairs(path):
    table = read_table(path)
    return list(zip(table.texts(table.column("text")), table.texts(table.column("label")), strict=True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", "\ufeff" + CLEAN),
        ("crlf.CSV", CLEAN.replace("\n", "\r\n")),
        ("blank.csv", CLEAN.replace("007\n", "007\n\n,\n") + "\n\n"),
        ("title.csv", "Tickets of May,\n\n" + CLEAN),
        ("case.csv", CLEAN.replace("text,label", " Text , LABEL")),
        ("pasted.csv", CLEAN.replace("007\n", "007\ntext,label\n")),
        ("semicolons.csv", 'text;label\nNA;007\ncafé, “so” good;None\n"two\nlines";null\n'),
        ("tabs.tsv", 'text\tlabel\nNA\t007\ncafé, “so” good\tNone\n"two\nlines"\tnull\n'),
        ("fenced.csv", f"```csv\n{CLEAN}```\n"),
        ("list.jsonl", json.dumps(RECORDS, indent=1)),
        ("list.json", json.dumps(RECORDS, indent=1)),
        ("lines.json", "\n".join(map(json.dumps, RECORDS))),
        ("lines.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_text_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert pairs(tmp_path / name) == ROWS


def test_workbooks_and_parquet(tmp_path):
    book = openpyxl.Workbook()
    for row in [("Tickets of May",), (), ("text", "label"), *ROWS]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.xlsx") == pairs(tmp_path / "a.parquet") == ROWS


def test_a_quote_in_unquoted_tsv_is_a_character(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"Wow" he said\tgood\nfine\tbad\n')
    assert pairs(tmp_path / "a.tsv") == [('"Wow" he said', "good"), ("fine", "bad")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\ncafé,x\n".encode("latin-1"), "not UTF-8"),
        ("a.csv", b"text,label\na,x\nb, c,y\n", "line 3 has more cells"),
        ("a.csv", b'text,label\na,x\n"b,y\nc,z\n', "line 3 has a stray or unclosed quote"),
        ("a.csv", b"text,label,Text\na,x,b\n", "more than one column named 'text'"),
        ("a.csv", b"", "no rows"),
        ("a.jsonl", b'{"a": 1}\n{oops}\n', "line 2 is not valid JSON"),
        ("a.jsonl", b"[1]\n", "row 1 is not an object"),
        ("a.xlsx", b"text", "not an Excel workbook"),
        ("a.parquet", b"text", "not a Parquet file"),
        ("a.pkl", b"text", "what kind of file"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_table(tmp_path / name)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(formats.MAX_BYTES + 1)
    with pytest.raises(UserError, match="over the limit"):
        read_table(tmp_path / "a.csv")


def test_a_folder_is_tested_on_validation_if_it_has_no_test(tmp_path):
    for name in ("train.jsonl", "validation.jsonl", "label_names.json"):
        write_rows(tmp_path / name, RECORDS)
    assert [[table.name for table in side] for side in read_source(str(tmp_path))] == [
        ["train.jsonl"],
        ["validation.jsonl"],
    ]


def test_a_hub_set_brings_label_names_and_its_withheld_test_split_is_skipped(tmp_path, monkeypatch):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"])
    )
    for split, labels in {"train": [0, 1], "validation": [1, 0], "test": [-1, -1]}.items():
        rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": labels}, features)
        rows.to_parquet(tmp_path / "hub" / f"{split}.parquet")
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_: load(str(tmp_path / "hub"), cache_dir=tmp_path / "cache")
    )
    (train,), (test,) = read_source("owner/name")
    assert train.label_names == {"label": ["bad", "good"]}
    assert test.texts("label") == ["1", "0"]
