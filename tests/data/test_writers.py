"""A written cell is kept as it is, or the writer says that it was changed."""

import csv
import json
import re
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from xml.etree import ElementTree

import pyarrow
import pytest
from openpyxl import Workbook, load_workbook
from pyarrow import parquet

from sio import UserError
from sio.data.formats import ReadOptions
from sio.data.streaming import RowStream
from sio.data.writers import OutputTable, check_fits, write_rows

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", " =1", "\n=1", "\uff1d1", "#N/A"]


def stream(path):
    return RowStream(str(path), ReadOptions())


def write(path, rows, types=None):
    """Returns the warnings."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return write_rows(path, OutputTable(columns, lambda: rows, types or {}))


def written(path, rows, types=None):
    write(path, rows, types)
    return path


def test_a_workbook_keeps_its_numbers_dates_and_gaps(tmp_path):
    book, day = Workbook(), datetime(2026, 1, 2)
    for line in (["text", "n", "day"], ["a", 1.5, day], [], ["b", 2, None]):
        book.active.append(line)
    book.save(tmp_path / "in.xlsx")
    out = written(tmp_path / "out.xlsx", [row.cells for row in stream(tmp_path / "in.xlsx")])
    assert list(load_workbook(out).active.values)[1:] == [("a", 1.5, day), (None,) * 3, ("b", 2, None)]


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_no_delimited_cell_is_a_formula_and_numbers_stay_numbers(suffix, tmp_path):
    plain = ["-5", "+1.5e3", "-", "a=b", "'quoted", "two\nlines"]
    path = written(tmp_path / f"out.{suffix}", [{"=name": text} for text in [*FORMULAS[:-1], *plain]])
    with path.open(newline="", encoding="utf-8") as file:
        cells = [cell for (cell,) in csv.reader(file, delimiter="," if suffix == "csv" else "\t")]
    assert cells == [*(f"'{text}" for text in ["=name", *FORMULAS[:-1]]), *plain]


def test_a_workbook_holds_text_as_text(tmp_path):
    others = {
        "bell\a": "bell_x0007_",
        2**60: str(2**60),
        datetime(2026, 1, 2, tzinfo=UTC): "2026-01-02 00:00:00+00:00",
    }
    path = written(tmp_path / "out.xlsx", [{"=name": value} for value in [*FORMULAS, *others]])
    cells = [cell for (cell,) in load_workbook(path).active]
    assert [cell.value for cell in cells] == ["=name", *FORMULAS, *others.values()]
    assert {cell.data_type for cell in cells} == {"s"} and cells[1].quotePrefix
    for number, text in ((1, "x" * 2**15), (2**20, "x")):
        with pytest.raises(UserError, match="line 2 does not fit a workbook"):
            check_fits(path, number, {"text": text}, "line 2")


def test_parquet_keeps_types_and_takes_any_column(tmp_path):
    table = pyarrow.table(
        {"n": pyarrow.array([1, None], "int8"), "at": [datetime(2026, 1, 2, tzinfo=UTC)] * 2}
    )
    parquet.write_table(table, tmp_path / "in.parquet")
    source = stream(tmp_path / "in.parquet")
    rows = [row.cells for row in source]
    assert parquet.read_table(written(tmp_path / "out.parquet", rows, source.types)) == table

    rows = [{"late": None, "wide": 1, "mixed": 1, "list": [], "hollow": {}, "half": "a"}] * 4096
    rows += [
        {
            "late": "x",
            "wide": 0.5,
            "mixed": "one",
            "list": ["a"],
            "hollow": {},
            "half": "\ud83d",
            "big": 2**70,
        }
    ]
    read_back = parquet.read_table(written(tmp_path / "out.parquet", rows)).to_pylist()
    assert read_back[0] == rows[0] | {"mixed": "1", "hollow": "{}", "big": None}
    assert read_back[-1] == rows[-1] | {"hollow": "{}", "half": "\\ud83d", "big": str(2**70)}


def test_json_lines_are_strict_json(tmp_path):
    path = written(tmp_path / "out.jsonl", [{"a": [float("nan")], "b": "=\u2028\ud83d"}])
    assert json.loads(path.read_bytes()) == {"a": [None], "b": "=\u2028\ud83d"}


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_cells_that_gain_a_quote_are_counted_and_the_formats_named_keep_them(suffix, tmp_path):
    rows = [{"text": text} for text in ["+1 555 0100", "- item", "@ann", "-5", "plain"]]
    (warning,) = write(tmp_path / f"out.{suffix}", rows)
    assert warning.startswith(f"3 cells in out.{suffix} had to be changed")
    suffixes = re.findall(r" (\.\w+)", warning)
    assert suffixes == [".xlsx", ".jsonl", ".parquet"]
    for other in suffixes:
        assert write(tmp_path / f"out{other}", rows) == []
        assert [row.cells for row in stream(tmp_path / f"out{other}")] == rows
    assert write(tmp_path / f"out.{suffix}", rows[3:]) == []


@pytest.mark.parametrize(
    ("name", "value", "how"),
    [
        ("out.csv", "\ud83d", "half a character"),
        ("out.parquet", 1, "written as text"),
        pytest.param("out.xlsx", "x" * 2**15, "cut at 32,767", id="long"),
    ],
)
def test_every_other_change_is_counted_too(name, value, how, tmp_path):
    (warning,) = write(tmp_path / name, [{"text": "plain"}, {"text": value}])
    assert warning.startswith("1 cell in") and how in warning and ".jsonl" in warning


def texts_as_excel_reads_them(path):
    """Excel decodes each _xHHHH_ within a run of text, and joins the runs."""
    with zipfile.ZipFile(path) as book:
        sheet = ElementTree.fromstring(book.read("xl/worksheets/sheet1.xml"))

    def decode(run):
        return re.sub(r"_x([0-9A-Fa-f]{4})_", lambda code: chr(int(code[1], 16)), run.text)

    return ["".join(map(decode, cell.iterfind(".//{*}t"))) for cell in sheet.iterfind(".//{*}c")]


def test_text_that_looks_like_a_character_code_is_kept_in_a_workbook(tmp_path):
    codes = ["_x0041_", " a _x00e9_ b ", "_x0041_x0042_", "_x005F_x0041_", "=_x0041_"]
    controls = ["_x0041\a", "one\r\ntwo"]
    path = written(tmp_path / "out.xlsx", [{"text": text} for text in codes + controls])
    assert texts_as_excel_reads_them(path)[1:] == codes + controls
    assert [row.cells["text"] for row in stream(path)] == codes + controls
    assert [cell.value for (cell,) in load_workbook(path).active][1 : 1 + len(codes)] == codes


def test_a_date_that_a_workbook_cannot_hold_is_written_as_text(tmp_path):
    exact = [datetime(1900, 3, 1), datetime(2026, 1, 2, 3, 4, 5, 6000), time(3, 4), timedelta(hours=30)]
    inexact = [date(1850, 5, 6), datetime(1899, 12, 30, 12), datetime(2026, 1, 2, 3, 4, 5, 6), timedelta(-1)]
    path = written(tmp_path / "out.xlsx", [{"day": value} for value in exact + inexact])
    assert [cell.value for (cell,) in load_workbook(path).active][1:] == [*exact, *map(str, inexact)]
