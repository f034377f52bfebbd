import json

import pytest

import sio

from conftest import review_rows, write_rows
from scripted import asked, audit


def truth(body):
    return asked(body).split()[-1]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demos = write_rows(tmp_path / "demos.jsonl", [{"text": f"so {t}", "label": t} for t in ("good", "bad")])

    def evaluate(out, script=truth, rows=slice(20)):
        return audit(
            script, test_data=write_rows(tmp_path / "a.jsonl", review_rows()[rows]), demos=demos, out=out
        )

    return evaluate


def test_three_evaluations_go_by_their_folders_on_the_questions_that_all_have(stored, cli, tmp_path):
    stored("base", lambda body: "good")
    stored("a/tuned", rows=slice(4, 30))
    stored("b/tuned", lambda body: "bad", slice(18))
    code, output = cli("compare", "base", "a/tuned", "b/tuned", "--require=accuracy>=0.9", "--out=all")
    saved = json.loads((tmp_path / "all" / "comparison.json").read_text())
    assert list(saved["evaluations"]) == ["base", "a/tuned", "b/tuned"] and saved["questions"] == 14
    good = sum(row["label"] == "good" for row in review_rows()[4:18]) / 14
    assert [own["answers"]["good"]["share"]["value"] for own in saved["evaluations"].values()] == [1, good, 0]
    last = saved["evaluations"]["b/tuned"]["changes"]
    assert last["accuracy"]["difference"]["value"] == pytest.approx(1 - 2 * good)
    assert saved["metrics"] == saved["evaluations"]["a/tuned"]["changes"]
    assert saved["metrics"]["balanced_accuracy"]["difference"]["value"] == pytest.approx(0.5)
    assert code == 1 and [failure.split(":")[0] for failure in saved["unmet"]] == ["b/tuned"]
    for text in (output, (tmp_path / "all" / "report.html").read_text()):
        assert "From base to b/tuned" in text and "the 14 that they share" in text and "Macro-F1" in text


def test_two_evaluations_keep_their_keywords_and_results(stored):
    old, new = stored(None, lambda body: "good"), stored("new")
    comparison = sio.compare(before=old, after="new")
    assert comparison.metrics["accuracy"].after == new.metrics["accuracy"] and len(comparison.pairs) == 20
    assert comparison.models == ("scripted", "scripted") and comparison.warnings[0].startswith("Before: ")
    assert list(comparison.evaluations) == ["Before", "new"]
    assert list(sio.compare("new", new, "./new/", old).evaluations) == [
        "new",
        "new (2)",
        "new (3)",
        "Evaluation 4",
    ]


def test_few_shared_questions_pass_no_gate_and_none_are_refused(stored):
    first, near, far = (stored(None, rows=slice(start, start + 10)) for start in (0, 8, 10))
    assert "share only 2 of 10" in sio.compare(first, near, require="accuracy>=0.5").unmet[0]
    with pytest.raises(sio.UserError, match="none in common"):
        sio.compare(first, near, far)
