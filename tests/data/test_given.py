"""Rows from Python read as the same rows in a file do, and a run keeps them."""

import gzip

import datasets
import numpy as np
import pandas as pd
import pytest

import sio
from sio import Task, UserError
from sio.data import in_memory
from sio.data.dataset import load_task
from sio.data.used_columns import used_columns
from sio.storage.run import Run

from conftest import QUICK, review_rows, weights, write_rows

ROWS = review_rows()


def forget():
    """As in a new process."""
    in_memory._compressed_rows.clear()
    in_memory._run_folders.clear()


@pytest.mark.parametrize("make", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_each_kind_of_table_gives_a_files_questions(make, tmp_path):
    parts = {"data": ROWS[:150], "test_data": ROWS[150:196], "demos": ROWS[196:]}
    files = {key: write_rows(tmp_path / f"{key}.jsonl", rows) for key, rows in parts.items()}
    actual = load_task(Task(**{key: make(rows) for key, rows in parts.items()}))
    expected = load_task(Task(**files))
    assert (actual.fingerprint(), actual.demonstration) == (expected.fingerprint(), expected.demonstration)
    assert (actual.task.name, actual.test[1].place) == ("rows", "test_data, row 2")


def test_a_frames_own_kinds_of_cell_are_read_as_a_person_would():
    frame = pd.DataFrame(
        {
            "text": pd.array(["a", "b", "c", None], dtype="string"),
            "label": pd.array([0, 1, None, 1], dtype="Int64"),
            "when": pd.to_datetime(["2026-01-02", None, None, None]),
            "facts": [np.array(["x", "y"])] * 4,
            7: pd.Categorical(["u", None, "u", "u"]),
        },
        index=pd.Index([9, 8, 7, 6], name="id"),
    )
    before = frame.copy()
    test = load_task(
        Task(test_data=frame, labels="no,yes", target="label", reorder="facts", input="text")
    ).test
    assert [(q.target, q.items) for q in test] == [(target, ("x", "y")) for target in ("no", "yes", None)]
    assert [test[0].row[key] for key in ("id", "when", "7")] == [9, "2026-01-02 00:00:00", "u"]
    assert (test[1].row["when"], test[1].row["7"]) == (None, None) and frame.equals(before)


def test_a_data_set_brings_its_label_names_and_splits():
    whole = datasets.Dataset.from_list(ROWS).class_encode_column("label").with_format("torch")
    splits = datasets.DatasetDict(train=whole.select(range(190)), test=whole.select(range(199, 189, -1)))
    data = load_task(Task(data=splits))
    assert [(q.text, q.target) for q in data.test] == [(row["text"], row["label"]) for row in ROWS[:189:-1]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "data has no rows"),
        (["a text"], "a list of dicts"),
        (iter(ROWS), "a list of dicts"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns are called 'a'"),
    ],
)
def test_what_is_no_table_is_refused(rows, message):
    with pytest.raises(UserError, match=message):
        load_task(Task.of(data=rows))


def chat(row):
    return [{"role": "user", "content": row["text"]}, {"role": "assistant", "content": row["label"]}]


@pytest.mark.parametrize(
    ("reshape", "fields"),
    [
        (dict, {"demos": [{"sentence": "fine", "class": ROWS[0]["label"], "ssn": "secret"}]}),
        (lambda row: row | {"system_prompt": f"Be {len(row['text'])}.", "history": "secret"}, {}),
        (lambda row: row | {"history": [["Hello.", "Hi."]]}, {}),
        (lambda row: {"messages": chat(row)}, {}),
        (lambda row: {"prompt": chat(row)[:1], "completion": chat(row)[1:]}, {}),
        (lambda row: {"input": row["text"], "target_scores": {row["label"]: 1, "other": 0}}, {}),
        (lambda row: {"The Text": row["text"], "Label": row["label"]}, {"template": '{{ row["The Text"] }}'}),
    ],
)
def test_only_the_columns_in_use_are_kept_and_give_the_same_questions(reshape, fields, tmp_path):
    data = load_task(Task(data=[reshape(row) | {"ssn": "secret"} for row in ROWS], **fields))
    in_memory.save_in_run(tmp_path, data.task.sources, used_columns([data.task]))
    forget()
    in_memory.register_run(tmp_path)
    again = load_task(data.task)
    assert (again.task, again.fingerprint()) == (data.task, data.fingerprint())
    assert not any(b"secret" in gzip.decompress(path.read_bytes()) for path in tmp_path.rglob("*.gz"))


def test_a_template_that_loops_over_the_row_uses_every_column():
    assert used_columns([Task(data=ROWS, template="{% for key in row %}{{ key }}{% endfor %}")]) is None


def test_two_runs_may_keep_different_columns_of_the_same_rows(tmp_path):
    name = in_memory.register_rows([{"a": 1, "b": 2}])
    for column in "ab":
        in_memory.save_in_run(tmp_path / column, [name], [column])
    forget()
    for column in "aba":
        in_memory.register_run(tmp_path / column)
        assert list(in_memory.read_in_memory(name)["train"].rows[0]) == [column]


@pytest.mark.slow
def test_a_run_keeps_its_rows(base, tmp_path, interrupt):
    rows = [row | {"ssn": "secret"} for row in ROWS[4:]]
    job = {"data": pd.DataFrame(rows), "demos": ROWS[:4], "settings": QUICK | {"rollout.iterations": 2}}
    whole = sio.train(base, out=tmp_path / "whole", **job).folder
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        sio.train(base, out=tmp_path / "run", **job)
    forget()
    run = sio.train(base, out=tmp_path / "run", **job | {"data": rows}).folder
    assert all(tensor.equal(weights(whole)[name]) for name, tensor in weights(run).items())
    with pytest.raises(UserError, match="holds another run"):
        sio.train(base, out=run, **job | {"data": rows[1:]})
    expected = sio.evaluate(base, data=job["data"], demos=job["demos"], dry_run=True)

    tasks = Run(run).recipe.tasks
    in_memory.save_in_run(run, tasks[0].sources, used_columns(tasks))
    moved = run.rename(tmp_path / "moved")
    forget()
    actual = sio.evaluate(moved, dry_run=True)
    assert (actual.examples, actual.questions) == (expected.examples, expected.questions)
    forget()
    assert len(sio.predict(moved, data=ROWS[:2])) == 2
    forget()
    exported = sio.export(moved, out=tmp_path / "model", include_prompt=True).folder
    assert ROWS[0]["text"] in (exported / "prompt_format.json").read_text()
    first, second = (moved / "rows").iterdir()
    first.write_bytes(second.read_bytes())
    with pytest.raises(UserError, match="gone or damaged"):
        sio.evaluate(moved, dry_run=True)
