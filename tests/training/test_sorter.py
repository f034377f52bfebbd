"""Training a choice task on a few examples and a pool of rows."""

import json
import logging

import pytest
import torch

import sio
from sio import UserError
from sio.storage.run import Run
from sio.training import pseudo_labelling
from sio.training.validation import best, harm

from conftest import QUICK, weights, write_rows

WORDS = {"g": "good good good", "b": "bad bad bad"}
DEMOS = [{"text": f"{900 + n} {WORDS[label]}", "label": label} for n, label in enumerate("gbbg")]


def pool(labelled=0, count=300):
    """Four in five are good."""
    labels = ["g" if n % 5 else "b" for n in range(count)]
    return [{"text": f"{n} {WORDS[x]}", "label": x if n < labelled else ""} for n, x in enumerate(labels)]


@pytest.fixture
def train(base, tmp_path):
    def run(rows, out="run", settings=None, **options):
        files = {"data": rows, "demos": DEMOS}
        files = {name: write_rows(tmp_path / f"{name}.jsonl", own) for name, own in files.items()}
        options |= {"settings": QUICK | (settings or {}), "out": tmp_path / out}
        return sio.train(base, no_labels=True, **files, **options)

    return run


def sorted_in(run):
    return json.loads((run.folder / "readings.json").read_text())["sorted"].popitem()[1]


def test_a_skewed_pool_is_learnt_and_its_mix_is_told(train, caplog):
    caplog.set_level(logging.INFO, "sio")
    settings = {"rollout.iterations": 60, "rollout.questions": 8, "validation.every": 60}
    # A tiny random model needs a head to say a label with, and cannot also spare its width for consistency.
    settings |= {"adapter.value_head": True, "objective.hidden_si": 1, "rollout.single_share": 0}
    run = train(pool(), settings=settings | {"optimizer.learning_rate": 0.01, "validation.questions": 24})
    assert sorted_in(run)["mix"] == pytest.approx([0.2, 0.8], abs=0.04)
    assert "Class mix, estimated: g 8" in caplog.text or "Class mix, estimated: g 7" in caplog.text
    assert run.after["accuracy"] is None and run.after["teacher_agreement"] > 0.9 and not run.warnings
    assert sio.predict(run.folder, data=pool(300)).accuracy.value > 0.9


def test_a_mix_that_is_given_is_kept(train):
    found = sorted_in(train(pool(), class_mix="b=50%", settings={"teacher.encoder": "none"}))
    assert found["mix"] == [0.5, 0.5]
    with pytest.raises(UserError, match="names 'x', and the labels are b, g"):
        train(pool(), class_mix="x=50%", dry_run=True)


def test_a_mistyped_encoder_leaves_no_run(train, tmp_path):
    with pytest.raises(UserError, match="Cannot load the encoder"):
        train(pool(), settings={"teacher.encoder": str(tmp_path)})
    assert not (tmp_path / "run").exists()


def test_a_few_labels_train_and_check_and_many_are_not_read(train, tmp_path):
    rows = [row | {"label": "b"} if n < 30 else row for n, row in enumerate(pool())]
    run = train(rows)
    labelled = Run(run.folder).manifest.labelled
    assert 10 < len(labelled) < 25 and {tuple(sorted_in(run)["rows"][key]) for key in labelled} == {("b", 1)}
    assert run.before["accuracy"] is not None
    assert sio.predict(run.folder, data=rows).accuracy.n == 30 - len(labelled)
    for name, own in {"all": pool(300), "none": pool()}.items():
        train(own, name)
    torch.testing.assert_close(weights(tmp_path / "all"), weights(tmp_path / "none"), atol=0, rtol=0)


def test_a_resumed_run_sorts_nothing_again(train, interrupt, monkeypatch, tmp_path):
    train(pool(count=80), "whole")
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        train(pool(count=80))
    monkeypatch.delattr(pseudo_labelling, "pseudo_label")
    train(pool(count=80))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_model_that_training_made_worse_is_not_kept(train, base, monkeypatch, tmp_path):
    from sio.training import teacher

    labels, turn = teacher.Teacher.labels, {"g": "b", "b": "g"}
    # The check is made to want the opposite of what is taught.
    monkeypatch.setattr(teacher.Teacher, "labels", lambda own: {k: turn[v] for k, v in labels(own).items()})
    settings = {"rollout.iterations": 60, "validation.every": 60, "optimizer.learning_rate": 0.02}
    run = train(pool(), settings=settings | {"rollout.questions": 8, "validation.questions": 48})
    assert run.best == 0 and "The base model is kept" in run.warnings[0]
    options = {"data": pool(count=20), "demos": tmp_path / "demos.jsonl", "variants": 1}
    kept, untrained = (
        [row["confidence"] for row in sio.predict(own, **options)] for own in (run.folder, base)
    )
    assert kept == pytest.approx(untrained, abs=1e-4)


def result(iteration, accuracy, agreement, labelled=10, top=0.5, due=0.5):
    figures = {"accuracy": accuracy, "teacher_agreement": agreement, "labelled": labelled}
    figures |= {"top_answer_share": top, "teacher_top_share": due, "collapsed": top > 0.9}
    return {"iteration": iteration, "questions": 48, **figures}


def test_labels_overrule_the_teacher_but_one_row_does_not():
    assert "from 90% to 60%" in harm(result(0, 0.9, 0.5), result(8, 0.6, 0.95))
    assert not harm(result(0, 1, 0.5, labelled=1), result(8, 0, 0.95, labelled=1))
    assert best([result(0, 0.5, 0.9), result(8, 0.9, 0.6)])["iteration"] == 8
    assert best([result(0, None, 0.5), result(8, None, 0.9), result(16, None, 0.8)])["iteration"] == 8


def test_one_answer_is_harm_unless_the_rows_are_so_skewed():
    base = result(0, None, 0.5, labelled=0)
    assert "one answer" in harm(base, result(8, None, 0.8, 0, top=1, due=0.8))
    assert not harm(base, result(8, None, 0.96, 0, top=0.95, due=0.94))


def test_a_setting_of_calibrated_di_selects_the_recipe_that_has_it(train):
    found = train(pool(), settings={"objective.sharpen": 2.0}, dry_run=True).settings["objective"]
    assert found["calibrated_di"] > 0 == found["sft"]
