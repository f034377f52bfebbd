"""Multiple choice with options of its own in each row."""

import csv
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sio
from sio import UserError
from sio.data.dataset import load_task
from sio.data.task import Task

from conftest import QUICK, log, write_rows
from oracle import log_prob

ROWS = [
    (f"Which goes with {n} here?", [f"red {n}", "Blue.", f"green {n}", "none"][: 3 + n % 2], n % 3)
    for n in range(60)
]
SHAPES = {
    "arc": lambda o, i: {"choices": {"text": o, "label": list("ABCD")[: len(o)]}, "answerKey": "ABCD"[i]},
    "arc, numbered": lambda o, i: {
        "choices": {"text": o, "label": list("1234")[: len(o)]},
        "answerKey": str(i + 1),
    },
    "from 0": lambda o, i: {"choices": o, "answer": i},
    "from 1": lambda o, i: {"options": o, "answer": i + 1},
    "letters": lambda o, i: {"choices": o, "answer": "abcd"[i]},
    "text": lambda o, i: {"choices": json.dumps(o), "answer": o[i].upper()},
}


def write(path, shape):
    return write_rows(
        path, [{"question": question} | shape(options, gold) for question, options, gold in ROWS]
    )


def questions(task):
    data = load_task(task)
    return {(q.text, q.target) for q in (*data.demonstration, *data.train, *data.validation, *data.test)}


EXPECTED = {(q + "".join(f"\n- {option}" for option in options), options[gold]) for q, options, gold in ROWS}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_questions(shape, tmp_path):
    assert questions(Task(data=write(tmp_path / "a.jsonl", SHAPES[shape]), shots=2)) == EXPECTED


def test_a_column_for_each_option(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [[question, *[*options, ""][:4], "ABCD"[gold]] for question, options, gold in ROWS]
        csv.writer(file).writerows([["question", *"ABCD", "answer"], *rows])
    assert questions(Task(data=tmp_path / "a.csv", choices="a,b,c,d", shots=2)) == EXPECTED


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (lambda o, i: {"choices": o, "answer": 1}, "positions from 0 or positions from 1"),
        (lambda o, i: {"choices": o, "answer": "ABZ"[i]}, "line 3: 'Z' is none of the row's options"),
        (lambda o, i: {"choices": o[:1], "answer": "A"}, "line 1: choices must hold two or more"),
    ],
)
def test_what_cannot_be_read_one_way_is_refused(shape, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_task(Task(data=write(tmp_path / "a.jsonl", shape), shots=2))


@pytest.mark.slow
def test_options_are_scored_by_their_text_in_whatever_order_they_come(base, tmp_path):
    data = write(tmp_path / "a.jsonl", SHAPES["arc"])
    records = sio.evaluate(base, data=data, shots=0, noise="options", variants=3, limit=3).records
    model = AutoModelForCausalLM.from_pretrained(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    for record in records:
        listed = [variant.prompt.split("<end>")[-2].split("\n- ")[1:] for variant in record.variants]
        assert listed[0] == record.question.split("\n- ")[1:] and len(set(map(tuple, listed))) == 3
        for variant, options in zip(record.variants, listed, strict=True):
            scores = torch.tensor([log_prob(model, tokenizer, variant.prompt, option) for option in options])
            expected = dict(zip(options, scores.softmax(0).tolist(), strict=True))
            assert variant.probabilities == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("no_labels", [False, True])
def test_options_train(base, tmp_path, no_labels):
    data = write(tmp_path / "a.jsonl", SHAPES["arc"])
    options = {"shots": 2, "noise": "order,options", "no_labels": no_labels, "settings": QUICK}
    run = sio.train(base, data=data, **options, out=tmp_path / "run")
    assert all((step["reward"] > 0) != no_labels and step["si"] > 0 for step in log(run.folder, "step"))
    assert sio.evaluate(run.folder, limit=2).records[0].target
