"""Lists and objects come back as they were, whichever library saved them."""

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sio import Task
from sio.data.dataset import load_task
from sio.data.formats import read_table
from sio.data.sources import read_source
from sio.data.tables import parse_cell

from conftest import write_rows


def tool(name, parameter, kind):
    parameters = {"type": "object", "properties": {parameter: {"type": kind}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("book_room", "floor", "integer"), tool("send_note", "to", "string")]
TOOL_ROWS = [
    {"question": "Book floor 2.", "tools": TOOLS, "call": {"name": "book_room", "arguments": {"floor": 2}}},
    {"question": "Write to Ann.", "tools": TOOLS, "call": {"name": "send_note", "arguments": {"to": "Ann"}}},
]
NESTED = {
    "texts": ['say "a" "b"', "it's", "two\nlines", "array([1], dtype=object)", "a long passage " * 9],
    "one": ["alone"],
    "integers": [1, -2, 30],
    "floats": [0.5, -1e-9],
    "flags": [True, False],
    "gaps": ["a", None],
    "lists": [["a", "b"], ["c"], []],
    "objects": [{"title": "a", "lines": ["x", "y"]}, {"title": "b", "lines": ["z"]}],
    "columns": {"text": ["a", "b"], "label": [1, 2]},
}


@pytest.mark.parametrize("make", [datasets.Dataset.from_list, pd.DataFrame])
def test_nested_cells_come_back_from_a_csv_file(make, tmp_path):
    make([{"text": "a question"} | NESTED]).to_csv(tmp_path / "rows.csv", index=False)
    (row,) = read_table(tmp_path / "rows.csv").rows
    assert {column: parse_cell(row.cells[column]) for column in NESTED} == NESTED


def test_passages_saved_by_a_data_set_are_reordered(tmp_path):
    rows = [
        {"question": f"Is it {n}?", "contexts": [f"It is {n}.", "No."], "answer": "yes"} for n in range(4)
    ]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")
    questions = load_task(Task(test_data=tmp_path / "rows.csv", reorder="contexts", answer="span")).test
    assert [list(question.items) for question in questions] == [row["contexts"] for row in rows]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text(max_size=20), max_size=5))
def test_any_texts_come_back_from_both_reprs(texts):
    assert parse_cell(repr(texts)) == texts
    assert parse_cell(str(pd.Series(texts, dtype=object).to_numpy())) == texts


def test_numpy_scalars_in_a_list_are_read():
    assert parse_cell("[np.str_('a'), np.float64(1.5), np.True_, nan]") == ["a", 1.5, True, None]


@pytest.mark.parametrize(
    "text",
    [
        "[0 1 2 ... 1198 1199]",
        "[1 000, 2 000]",
        "[1] [2]",
        "[2] > [1]",
        "[1 - 2]",
        "[see above]",
        "['a''b']",
        "{'a' 'b'}",
        "[1, 2)",
        "[print('a')]",
        pytest.param("[" * 10_000, id="deep"),
    ],
)
def test_text_that_only_looks_like_a_list_stays_text(text):
    assert parse_cell(text) == text


def test_arrow_padding_is_dropped(tmp_path):
    dataset = datasets.Dataset.from_list(TOOL_ROWS)
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.to_json(tmp_path / "rows.jsonl")
    dataset.to_csv(tmp_path / "rows.csv")
    for data in (dataset, dataset.to_pandas(), *tmp_path.iterdir()):
        (table,) = read_source(Task(data=data).data).main
        assert [row.cells for row in table.rows] == TOOL_ROWS


def test_a_null_default_of_a_tool_is_kept(tmp_path):
    tools = [{"name": "find", "parameters": {"properties": {"city": {"default": None}}}}]
    path = write_rows(tmp_path / "rows.jsonl", [{"question": "Where?", "tools": tools}])
    assert read_table(path).rows[0].cells["tools"] == tools


def test_a_null_that_json_spells_out_is_kept(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "Ann", "target": {"email": null}}')
    assert read_table(tmp_path / "rows.jsonl").rows[0].cells["target"] == {"email": None}
