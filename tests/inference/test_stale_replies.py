"""An old reply never passes for a new one, nothing is paid for twice, and no one's edits are lost."""

import json

import pytest

import sio
from sio import UserError

from conftest import review_rows, write_rows
from scripted import CUT_OFF, asked, serving

DEMOS = [{"text": f"demo {n}", "label": label} for n, label in enumerate(["good", "bad", "bad", "good"])]


class Model:
    """It is always right until it is replaced, and it counts its calls."""

    def __init__(self):
        self.calls = []
        self.script = lambda body: asked(body).split()[-1]

    def __call__(self, body):
        self.calls.append(body)
        return self.script(body)

    def replace(self):
        self.script = lambda body: "bad" if asked(body).endswith("good") else "good"
        self.calls.clear()


@pytest.fixture
def model():
    model = Model()
    with serving(model) as url:
        model.url = url
        yield model


@pytest.fixture(params=["eval", "predict"])
def job(request, model, tmp_path):
    """Runs either command on the same rows, and returns its accuracy."""
    rows = write_rows(tmp_path / "rows.jsonl", review_rows(25))
    shared = {"base_url": model.url, "demos": write_rows(tmp_path / "demos.jsonl", DEMOS), "concurrency": 1}

    def run(**changes):
        if request.param == "eval":
            options = shared | {"test_data": rows, "controls": False, "out": run.out} | changes
            return sio.evaluate("m", **options).metrics["accuracy"].value
        return sio.predict("m", **shared | {"data": rows, "out": run.out} | changes).accuracy.value

    run.out = tmp_path / ("audit" if request.param == "eval" else "answers.csv")
    run.result = run.out / "metrics.json" if request.param == "eval" else run.out
    return run


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [False, True])
def test_a_finished_jobs_replies_are_used_again_only_on_request(job, model, deleted):
    assert job() == 1
    model.replace()
    if deleted:
        job.result.unlink()
    with pytest.raises(UserError, match=r"finished job.*--overwrite.*--reuse"):
        job()
    assert job(reuse=True) == 1 and not model.calls
    with pytest.raises(UserError, match="finished job"):
        job()
    assert job(overwrite=True) == 0 and len(model.calls) == 100


def stop_after(model, job, count):
    right = model.script
    model.script = lambda body: right(body) if len(model.calls) <= count else {}
    with pytest.raises(UserError, match="no message"):
        job()
    model.script = right
    model.calls.clear()


def test_an_unfinished_job_resumes(job, model):
    stop_after(model, job, 30)
    assert job() == 1 and len(model.calls) == 70


def test_overwrite_discards_an_unfinished_jobs_replies_too(job, model):
    stop_after(model, job, 30)
    model.replace()
    assert job(overwrite=True) == 0 and len(model.calls) == 100


@pytest.mark.parametrize("flags", [{}, {"reuse": True}])
def test_another_query_is_another_model_but_another_key_is_not(job, model, flags):
    job(base_url=f"{model.url}?deployment=old&key=first")
    with pytest.raises(UserError, match=r"another model's replies: server\.query"):
        job(base_url=f"{model.url}?deployment=new&key=first", **flags)
    model.calls.clear()
    assert job(base_url=f"{model.url}?key=second&deployment=old", reuse=True) == 1 and not model.calls


def test_a_higher_limit_asks_again_only_for_what_was_cut_off(job, model):
    right = model.script
    model.script = lambda body: (
        CUT_OFF if asked(body).startswith("7 ") and body["max_tokens"] < 50 else right(body)
    )
    assert job(max_new_tokens=20) == 24 / 25
    model.calls.clear()
    assert job(max_new_tokens=99, reuse=True) == 1 and len(model.calls) == 4


def test_replies_are_read_anew_under_another_answer_kind_and_gate(model, tmp_path):
    rows = [
        {"question": f"Where is {n}?", "passages": ["One.", "Two."], "answer": "Hague"} for n in range(12)
    ]
    options = {"base_url": model.url, "test_data": rows, "reorder": "passages", "out": tmp_path}
    model.script = lambda body: "The Hague"
    assert sio.evaluate("m", answer="text", require="accuracy>=1", **options).unmet
    model.calls.clear()
    with pytest.raises(UserError, match="--reuse"):
        sio.evaluate("m", answer="span", **options)
    assert not sio.evaluate("m", answer="span", require="accuracy>=1", reuse=True, **options).unmet
    assert (
        not model.calls and json.loads((tmp_path / "evaluation.json").read_text())["task"]["answer"] == "span"
    )


def test_a_local_models_replies_are_read_anew_without_loading_it(base, sums, tmp_path, monkeypatch):
    options = {"data": sums, "shots": 2, "samples": 2, "max_new_tokens": 6, "limit": 3, "out": tmp_path}
    first = sio.evaluate(base, **options)
    records = tmp_path / "records.jsonl"
    misread = [{**json.loads(line), "self_inconsistency": 0.5} for line in records.read_text().splitlines()]
    write_rows(records, misread)
    monkeypatch.delattr("sio.model.source.ModelSource.policy")
    assert sio.evaluate(base, **options, reuse=True).records == first.records


@pytest.mark.parametrize("job", ["predict"], indirect=True)
class TestTheOutputFile:
    @pytest.mark.parametrize("overwrite", [False, True])
    def test_edits_saved_during_a_run_are_kept(self, job, model, overwrite):
        right = model.script
        model.script = lambda body: job.out.write_text("my edits") and right(body)
        with pytest.raises(UserError, match="was changed while sio was running"):
            job(overwrite=overwrite)
        assert job.out.read_text() == "my edits"
        job.out.rename(job.out.with_name("mine.csv"))
        model.calls.clear()
        assert job() == 1 and not model.calls

    def test_edits_saved_after_a_failed_write_are_kept(self, job, monkeypatch):
        job()
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("sio.commands.predict.write_rows", lambda *_: 1 / 0)
            job(reuse=True)
        job.out.write_text("my edits")
        with pytest.raises(UserError, match="not as sio wrote it"):
            job(reuse=True)

    @pytest.mark.parametrize("reuse", [False, True])
    def test_a_sample_does_not_replace_all_the_answers(self, job, reuse):
        job()
        answers = job.out.read_text()
        with pytest.raises(UserError, match="holds 25 rows, and this command would leave 3"):
            job(limit=3, reuse=reuse)
        assert job.out.read_text() == answers
