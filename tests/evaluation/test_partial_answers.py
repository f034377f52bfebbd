"""Credit for part of an answer: the fields of JSON, and a span among other words."""

import json

import pytest

import sio

from conftest import write_rows
from scripted import CUT_OFF, asked, audit


@pytest.fixture
def slots(tmp_path):
    def rows(numbers):
        return [{"text": f"{n}", "slots": json.dumps({"city": f"c{n}", "day": "Monday"})} for n in numbers]

    return {
        "test_data": write_rows(tmp_path / "test.jsonl", rows(range(8))),
        "demos": write_rows(tmp_path / "demos.jsonl", rows([98, 99])),
        "target": "slots",
        "answer": "json",
        "variants": 2,
        "samples": 1,
    }


def extract(body):
    """The day is wrong in the second order, and one question gets prose there."""
    first = body["messages"][1]["content"] == "98"
    if asked(body) == "0" and not first:
        return "It is c0."
    return json.dumps({"city": f"c{asked(body)}", "day": "Monday" if first else "Friday"})


def test_each_field_has_its_accuracy_and_flips(slots, tmp_path):
    evaluation = audit(extract, **slots, out=tmp_path / "out", controls=True, require="field_flip_rate<=0.5")
    found = [
        evaluation.metrics[name].value for name in ("field_accuracy", "field_flip_rate", "valid_json_share")
    ]
    assert found == pytest.approx([(7 * 0.75 + 0.5) / 8, (7 * 0.5 + 1) / 8, 15 / 16]) and evaluation.unmet
    assert evaluation.controls["field_flip_rate"].value == 0
    stored = json.loads((tmp_path / "out" / "metrics.json").read_text())["fields"]
    assert {name: (own["accuracy"]["value"], own["flip_rate"]["value"]) for name, own in stored.items()} == {
        "city": (15 / 16, 1 / 8),
        "day": (0.5, 1),
    }
    assert "Each field" in (tmp_path / "out" / "report.html").read_text()


def test_an_evaluation_from_before_fields_were_scored_compares_on_them(slots, tmp_path):
    evaluation = audit(extract, **slots, out=tmp_path / "out")
    write_rows(
        tmp_path / "out" / "records.jsonl", [r.model_dump(exclude={"form"}) for r in evaluation.records]
    )
    settings = tmp_path / "out" / "evaluation.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"format": 1}))
    change = sio.compare(tmp_path / "out", evaluation).metrics["field_accuracy"]
    assert change.before == change.after == evaluation.metrics["field_accuracy"]


def test_no_json_is_not_agreement_and_text_has_no_fields(slots):
    silent = audit(lambda body: "No idea.", **slots).metrics
    assert [silent[name].value for name in ("field_flip_rate", "field_accuracy", "valid_json_share")] == [
        None,
        0,
        0,
    ]
    assert audit(extract, **slots | {"answer": "text"}).metrics["field_accuracy"].value is None


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        ("It is in NEW York, I think.", 1),
        ("the Big Apple", 1),
        ("A New Yorker knows.", 0),
        ("<think>New York?</think>Boston", 0),
        (CUT_OFF | {"message": {"content": "New York, which is"}}, 1),
        ("", 0),
    ],
)
def test_a_response_contains_an_accepted_answer_as_whole_words(reply, share, tmp_path):
    rows = [
        {"question": f"{n}?", "passages": ["p", "q"], "answers": ["New York", "Big Apple"]} for n in range(2)
    ]
    data = write_rows(tmp_path / "a.jsonl", rows)
    evaluation = audit(lambda body: reply, test_data=data, reorder="passages", answer="span")
    assert evaluation.metrics["contains_answer"].value == share
