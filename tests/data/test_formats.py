"""A file as people save it gives the rows of a clean one, or a message that names the cause."""

import gzip
import json
import tracemalloc
import zipfile

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from sio import UserError
from sio.data import formats, shapes
from sio.data.formats import ReadOptions, read_table
from sio.data.sources import read_source
from sio.data.streaming import RowStream
from sio.support import files

from conftest import write_rows

ROWS = [("NA", "007"), ("café, “so” good", "None"), ("two\nlines", "null")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
CLEAN = 'text,label\nNA,007\n"café, “so” good",None\n"two\nlines",null\n'


def pairs(path, **fields):
    """Returns each row's text and label, having checked that a stream gives the same rows."""
    options = ReadOptions(**fields)
    table = read_table(path, options)
    stream = RowStream(str(path), options)
    assert stream.table(row for row in stream if isinstance(row.record, dict)).rows == table.rows
    return list(zip(table.texts(table.column("text")), table.texts(table.column("label")), strict=True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", "\ufeff" + CLEAN),
        ("crlf.CSV", CLEAN.replace("\n", "\r\n")),
        ("blank.csv", CLEAN.replace("007\n", "007\n\n,\n") + "\n\n"),
        ("title.csv", "Tickets of May,\n\n" + CLEAN),
        ("dated.csv", "Exported by,Ann\nOn,2026-03-01,,\n" + CLEAN),
        ("hinted.csv", "sep=,\n" + CLEAN),
        ("case.csv", CLEAN.replace("text,label", " Text , LABEL")),
        ("pasted.csv", CLEAN.replace("007\n", "007\ntext,label\n")),
        ("semicolons.csv", 'text;label\nNA;007\ncafé, “so” good;None\n"two\nlines";null\n'),
        ("tabs.tsv", 'text\tlabel\nNA\t007\ncafé, “so” good\tNone\n"two\nlines"\tnull\n'),
        ("fenced.csv", f"```csv\n{CLEAN}```\n"),
        ("list.jsonl", json.dumps(RECORDS, indent=1)),
        ("list.json", json.dumps(RECORDS, indent=1)),
        ("wrapped.json", json.dumps({"version": 1, "data": RECORDS}, indent=1)),
        ("columns.json", json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]})),
        (
            "pandas.json",
            json.dumps({key: dict(enumerate(row[key] for row in RECORDS)) for key in RECORDS[0]}),
        ),
        ("split.json", json.dumps({"columns": ["text", "label"], "data": ROWS})),
        ("by-id.json", json.dumps(dict(enumerate(RECORDS)))),
        ("fenced.json", f"```json\n{json.dumps(RECORDS, indent=1)}\n```"),
        ("commas.jsonl", ",\n".join(map(json.dumps, RECORDS))),
        ("lines.json", "\n".join(map(json.dumps, RECORDS))),
        ("lines.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_text_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content.encode()))
    assert pairs(tmp_path / name) == pairs(tmp_path / f"{name}.gz") == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_never_guessed(tmp_path, encoding):
    (tmp_path / "a.csv").write_text(CLEAN, encoding)
    with pytest.raises(UserError, match="--encoding"):
        pairs(tmp_path / "a.csv", encoding="utf-8")
    assert pairs(tmp_path / "a.csv", encoding=encoding) == ROWS


def test_one_of_several_sheets_is_named(tmp_path):
    book = openpyxl.Workbook()
    for sheet, rows in {book.active: ROWS[:1], book.create_sheet("May"): ROWS}.items():
        for row in [("text", "label"), *rows]:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx", sheet="may") == ROWS
    for sheet, message in {None: "--sheet", "June": "Its sheets: Sheet, May"}.items():
        with pytest.raises(UserError, match=message):
            pairs(tmp_path / "a.xlsx", sheet=sheet)


@pytest.mark.parametrize(
    ("content", "columns", "count"),
    [
        ("text\nhello, world\nso, there\n", ["text"], 2),
        ("Body\nlate; again\nbroken\nlost\n", ["Body"], 3),
        ("Export,2026-03-01\nBody,Team\nit is late,a\nit is lost,a\n", ["Body", "Team"], 2),
        (
            "What did you think of it?,Stars\nI liked it a lot.,5\nIt was too dear.,2\n",
            ["What did you think of it?", "Stars"],
            2,
        ),
        ("Body,spam\nwin a big prize,spam\nsee you at noon,ham\n", ["Body", "spam"], 2),
        (
            "what time is it,question\nshut the door now,order\nwho are you,question\n",
            ["column1", "column2"],
            3,
        ),
        ('text,label\n"a,x\nb,y\nc 15",x\nd,x\ne,y\n', ["text", "label"], 5),
        ('text,label\n"Hello, Bob\nThanks",x\nd,x\ne,y\n', ["text", "label"], 3),
    ],
)
def test_no_row_is_lost_to_a_header_a_delimiter_or_a_quote(tmp_path, content, columns, count):
    (tmp_path / "a.csv").write_text(content)
    table = read_table(tmp_path / "a.csv")
    assert (table.columns, len(table.rows)) == (columns, count)


def test_workbooks_and_parquet(tmp_path):
    book = openpyxl.Workbook()
    for row in [("Tickets of May",), (), ("text", "label"), *ROWS]:
        book.active.append(row)
    remarks = book.create_sheet("Read me", 0)
    remarks["A1"], remarks["A2"] = "Exported in June.", "Ask Ann."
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
        ("a.json", b'{"train": [{"a": 1}], "test": [{"a": 2}]}', "several keys"),
        ("a.json", b"[" * 10**5, "nested too deeply"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}', mtime=0)[:-9], "Cannot read"),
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
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(UserError, match="over the limit"):
        read_table(tmp_path / "a.csv")


def test_what_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    (tmp_path / "joined.csv.gz").write_bytes(gzip.compress(b"a\n" * 300) * 2)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a" * 1001))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", "a" * 1001)
    for name in ("a.csv.gz", "joined.csv.gz", "a.xlsx"):
        with pytest.raises(UserError, match="unpacks to over the limit"):
            read_table(tmp_path / name)


def read_as_stream(path):
    return list(RowStream(str(path), ReadOptions(alternating_lines=True)))


def read_whole(path):
    return read_table(path, ReadOptions(alternating_lines=True))


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 2**23)
    monkeypatch.setattr(files, "MAX_LINE", 2**12)
    monkeypatch.setattr(formats, "MAX_LINE", 2**12)


@pytest.mark.parametrize("read", [read_whole, read_as_stream])
@pytest.mark.parametrize("size", [2**22, 2**24], ids=["under the file limit", "over it"])
@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.csv", "", "a"),
        ("a.csv", "text,label\nfine,x\n", "a,"),
        ("a.tsv", "text\tlabel\n", "a"),
        ("a.txt", "", "a"),
        ("a.jsonl", '{"text": "', "a"),
        ("a.jsonl", '{"text": "', '\\"'),
        ("a.jsonl", '{"text": "fine"}\n{"text": "', "a"),
        ("a.json", '[{"text": "', "a"),
    ],
)
def test_a_huge_line_is_refused_without_being_held(small_limits, tmp_path, name, start, filler, size, read):
    content = (start + filler * (size // len(filler))).encode()
    (tmp_path / name).write_bytes(content)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content, compresslevel=1))
    for path in (tmp_path / name, tmp_path / f"{name}.gz"):
        tracemalloc.start()
        try:
            with pytest.raises(UserError, match="over the limit"):
                read(path)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < size / 4


@pytest.mark.parametrize("small_rows", [0, 500])
def test_a_huge_row_in_a_small_parquet_file_is_refused(small_limits, tmp_path, small_rows):
    parquet.write_table(pyarrow.table({"text": ["a"] * small_rows + ["a" * 2**16]}), tmp_path / "a.parquet")
    for read in (read_whole, read_as_stream):
        with pytest.raises(UserError, match="has a row over the limit"):
            read(tmp_path / "a.parquet")


def test_many_rows_on_one_long_line_are_read(small_limits, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(RECORDS * 500))
    assert pairs(tmp_path / "a.json") == ROWS * 500


def test_only_a_file_with_a_row_a_line_is_streamed_past_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    assert len(read_as_stream(write_rows(tmp_path / "a.jsonl", RECORDS * 10))) == 30
    (tmp_path / "a.json").write_text(json.dumps(RECORDS * 10))
    with pytest.raises(UserError, match="over the limit"):
        read_as_stream(tmp_path / "a.json")


def test_a_cell_over_the_limit_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 1 has a cell over the limit"):
        read_table(write_rows(tmp_path / "a.jsonl", [{"text": "a" * (shapes.MAX_CELL + 1)}]))


def test_a_folder_is_tested_on_validation_if_it_has_no_test(tmp_path):
    for name in ("train.jsonl", "validation.jsonl", "label_names.json"):
        write_rows(tmp_path / name, RECORDS)
    (train,), (test,), _, unread = read_source(str(tmp_path))
    assert (train.name, test.name, unread) == ("train.jsonl", "validation.jsonl", ["label_names.json"])


def test_a_folder_may_have_a_folder_for_each_split(tmp_path):
    for name in ("train/0.jsonl", "train/1.jsonl", "test/0.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / name, RECORDS)
    source = read_source(str(tmp_path))
    assert (len(source.main), len(source.test), source.unread) == (2, 1, [])


@pytest.mark.slow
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
    (train,), (test,), *_ = read_source("owner/name")
    assert train.label_names == {"label": ["bad", "good"]}
    assert test.texts("label") == ["1", "0"]
