"""A stream yields every row of a file, and agrees with the whole table."""

from pathlib import Path

import pytest

from sio.data.formats import ReadOptions, read_table
from sio.data.streaming import RowStream
from sio.prediction import rows as prediction_rows
from sio.support.errors import InvalidRow

CASES = Path(__file__).parent / "cases"


def stream(path, **fields):
    return RowStream(str(path), ReadOptions(**fields))


@pytest.mark.parametrize("path", sorted(CASES.rglob("*.*")), ids=lambda path: path.name)
def test_a_stream_has_the_rows_of_the_whole_table(path):
    source = stream(path, encoding="cp1252" if "1252" in path.name else None)
    table = source.table(list(source))
    whole = read_table(path, source.options)
    assert (table.rows, table.label_names, table.notes) == (whole.rows, whole.label_names, list(whole.notes))


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_cells_of_several_lines_and_stray_quotes_are_read_alike_far_into_a_file(suffix, tmp_path):
    mark = "," if suffix == "csv" else "\t"
    path = tmp_path / f"rows.{suffix}"
    texts = [f'"line {n}\nand more"' if n % 7 == 0 else f"row {n}" for n in range(4500)]
    texts[4300:4303] = ['"stray', "between", 'quotes"']
    path.write_text(
        "".join(f"{text}{mark}{label}\n" for text, label in [("text", "label"), *((t, "a") for t in texts)])
    )
    source = stream(path)
    rows = source.table(list(source)).rows
    assert rows == read_table(path).rows and len(rows) == 4500


def test_empty_and_odd_lines_are_rows_too(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(",text,id\n0,a,1\n,,\n\n2,b,c,d\n3,short\n,---,\n,,\n,,\n")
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


def test_the_sample_has_every_label_of_a_sorted_file_and_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_rows, "_SAMPLE_ROWS", 10)
    path = tmp_path / "rows.csv"
    path.write_text("text,label\n" + "".join(f"r {n},l{n // 999}\n" for n in range(2000)))
    sample = prediction_rows.InputRows(stream(path), None, None, 0).sample
    assert set(sample.texts("label")) == {"l0", "l1", "l2"} and len(sample.rows) < 300
