"""Rows in, one at a time, and rows out."""

import csv
import json
from datetime import UTC, datetime
from pathlib import Path

import pyarrow
import pytest
from openpyxl import Workbook, load_workbook
from pyarrow import parquet

from sio import UserError
from sio.data.formats import ReadOptions, read_table
from sio.data.streaming import RowStream
from sio.data.writers import OutputTable, check_fits, write_rows
from sio.prediction import rows as prediction_rows
from sio.support.errors import InvalidRow

CASES = Path(__file__).parent / "cases"
FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", " =1", "\n=1", "\uff1d1", "#N/A"]


def stream(path, **reading):
    return RowStream(str(path), ReadOptions(**reading))


def written(path, rows, types=None):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    write_rows(path, OutputTable(columns, lambda: rows, types or {}))
    return path


@pytest.mark.parametrize("path", sorted(CASES.rglob("*.*")), ids=lambda path: path.name)
def test_a_stream_has_the_rows_of_the_whole_table(path):
    own = stream(path, encoding="cp1252" if "1252" in path.name else None)
    table, whole = own.table(list(own)), read_table(path, own.reading)
    assert (table.rows, table.label_names, table.notes) == (whole.rows, whole.label_names, list(whole.notes))


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_cells_of_several_lines_and_stray_quotes_are_read_alike_far_into_a_file(suffix, tmp_path):
    mark, path = "," if suffix == "csv" else "\t", tmp_path / f"rows.{suffix}"
    texts = [f'"line {n}\nand more"' if n % 7 == 0 else f"row {n}" for n in range(4500)]
    texts[4300:4303] = ['"stray', "between", 'quotes"']
    path.write_text(
        "".join(f"{text}{mark}{label}\n" for text, label in [("text", "label"), *((t, "a") for t in texts)])
    )
    own = stream(path)
    assert (rows := own.table(list(own)).rows) == read_table(path).rows and len(rows) == 4500


def test_empty_and_odd_lines_are_rows_too(tmp_path):
    (path := tmp_path / "rows.csv").write_text(",text,id\n0,a,1\n,,\n\n2,b,c,d\n3,short\n,---,\n,,\n,,\n")
    rows = list(stream(path))
    assert [list(row.cells.values()) for row in rows] == [
        ["0", "a", "1"],
        ["", "", ""],
        ["2", "b", "c", "d"],
        ["3", "short", None],
        ["", "---", ""],
    ]
    assert [isinstance(row.record, InvalidRow) for row in rows] == [False, True, True, False, False]
    path.write_text('text\na\n""\ntext\n""\n')
    assert [row.cells["text"] for row in stream(path)] == ["a", "", "text", ""]


def test_a_workbook_keeps_its_numbers_dates_and_gaps(tmp_path):
    book, day = Workbook(), datetime(2026, 1, 2)
    for line in (["text", "n", "day"], ["a", 1.5, day], [], ["b", 2, None]):
        book.active.append(line)
    book.save(tmp_path / "in.xlsx")
    out = written(tmp_path / "out.xlsx", [row.cells for row in stream(tmp_path / "in.xlsx")])
    assert list(load_workbook(out).active.values)[1:] == [("a", 1.5, day), (None,) * 3, ("b", 2, None)]


def test_the_sample_has_every_label_of_a_sorted_file_and_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_rows, "_SAMPLE", 10)
    (path := tmp_path / "rows.csv").write_text(
        "text,label\n" + "".join(f"r {n},l{n // 999}\n" for n in range(2000))
    )
    sample = prediction_rows.Input(stream(path), None, None, 0).sample
    assert set(sample.texts("label")) == {"l0", "l1", "l2"} and len(sample.rows) < 300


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
    own = stream(tmp_path / "in.parquet")
    rows = [row.cells for row in own]
    assert parquet.read_table(written(tmp_path / "out.parquet", rows, own.types)) == table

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
    found = parquet.read_table(written(tmp_path / "out.parquet", rows)).to_pylist()
    assert found[0] == rows[0] | {"mixed": "1", "hollow": "{}", "big": None}
    assert found[-1] == rows[-1] | {"hollow": "{}", "half": "\\ud83d", "big": str(2**70)}


def test_json_lines_are_strict_json(tmp_path):
    path = written(tmp_path / "out.jsonl", [{"a": [float("nan")], "b": "=\u2028\ud83d"}])
    assert json.loads(path.read_bytes()) == {"a": [None], "b": "=\u2028\ud83d"}
