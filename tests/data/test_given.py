"""Rows from Python read as the same rows in a file do, and a run keeps them."""

import datasets
import numpy as np
import pandas as pd
import pytest

import sio
from sio import Task, UserError
from sio.data import in_memory
from sio.data.dataset import load_task

from conftest import QUICK, review_rows, weights, write_rows

ROWS = review_rows()


def forget():
    """As in a new process."""
    in_memory._packed.clear()
    in_memory._runs.clear()


@pytest.mark.parametrize("make", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_each_kind_of_table_gives_a_files_questions(make, tmp_path):
    parts = {"data": ROWS[:150], "test_data": ROWS[150:196], "demos": ROWS[196:]}
    files = {key: write_rows(tmp_path / f"{key}.jsonl", rows) for key, rows in parts.items()}
    found, expected = (
        load_task(Task(**{k: make(rows) for k, rows in parts.items()})),
        load_task(Task(**files)),
    )
    assert (found.fingerprint(), found.demonstration) == (expected.fingerprint(), expected.demonstration)
    assert (found.task.name, found.test[1].place) == ("rows", "test_data, row 2")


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
    assert [(q.target, q.items) for q in test] == [(own, ("x", "y")) for own in ("no", "yes", None)]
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


def test_a_run_keeps_its_rows(base, tmp_path, interrupt):
    job = {"data": pd.DataFrame(ROWS[4:]), "demos": ROWS[:4], "settings": QUICK | {"rollout.iterations": 2}}
    whole = sio.train(base, out=tmp_path / "whole", **job).folder
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        sio.train(base, out=tmp_path / "run", **job)
    forget()
    run = sio.train(base, out=tmp_path / "run", **job | {"data": ROWS[4:]}).folder
    assert all(tensor.equal(weights(whole)[name]) for name, tensor in weights(run).items())
    with pytest.raises(UserError, match="holds another run"):
        sio.train(base, out=run, **job | {"data": ROWS[5:]})
    expected = sio.evaluate(base, data=job["data"], demos=job["demos"], dry_run=True)

    moved = run.rename(tmp_path / "moved")
    forget()
    found = sio.evaluate(moved, dry_run=True)
    assert (found.examples, found.questions) == (expected.examples, expected.questions)
    forget()
    assert len(sio.predict(moved, data=ROWS[:2])) == 2
    forget()
    exported = sio.export(moved, out=tmp_path / "model").folder
    assert ROWS[0]["text"] in (exported / "prompt_format.json").read_text()
    first, second = (moved / "rows").iterdir()
    first.write_bytes(second.read_bytes())
    with pytest.raises(UserError, match="gone or damaged"):
        sio.evaluate(moved, dry_run=True)
