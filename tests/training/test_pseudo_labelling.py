"""Training a choice task on a few examples and a pool of rows."""

import json
import logging

import pytest
import torch

import sio
from sio import UserError
from sio.storage.run import Run
from sio.training import pseudo_labelling
from sio.training.teacher import Teacher

from conftest import QUICK, weights, write_rows

pytestmark = pytest.mark.slow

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
        files = {name: write_rows(tmp_path / f"{name}.jsonl", written) for name, written in files.items()}
        options |= {"settings": QUICK | (settings or {}), "out": tmp_path / out}
        return sio.train(base, no_labels=True, **files, **options)

    return run


def pseudo_labels_of(run):
    return json.loads((run.folder / "readings.json").read_text())["sorted"].popitem()[1]


def test_a_skewed_pool_is_learnt_and_its_mix_is_told(train, caplog):
    caplog.set_level(logging.INFO, "sio")
    settings = {"rollout.iterations": 60, "rollout.questions": 8, "validation.every": 60}
    # A tiny random model needs a head to say a label with, and cannot also spare its width for consistency.
    settings |= {"adapter.value_head": True, "objective.hidden_si": 1, "rollout.single_share": 0}
    run = train(pool(), settings=settings | {"optimizer.learning_rate": 0.01, "validation.questions": 24})
    assert pseudo_labels_of(run)["mix"] == pytest.approx([0.2, 0.8], abs=0.04)
    assert (
        "Class proportions, estimated: g 8" in caplog.text
        or "Class proportions, estimated: g 7" in caplog.text
    )
    assert run.after["accuracy"] is None and run.after["teacher_agreement"] > 0.9 and not run.warnings
    assert sio.predict(run.folder, data=pool(300)).accuracy.value > 0.9


def test_a_mix_that_is_given_is_kept(train):
    stored = pseudo_labels_of(train(pool(), class_mix="b=50%", settings={"teacher.encoder": "none"}))
    assert stored["mix"] == [0.5, 0.5]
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
    assert 10 < len(labelled) < 25 and {tuple(pseudo_labels_of(run)["rows"][key]) for key in labelled} == {
        ("b", 1)
    }
    assert run.before["accuracy"] is not None
    assert sio.predict(run.folder, data=rows).accuracy.n == 30 - len(labelled)
    for name, written in {"all": pool(300), "none": pool()}.items():
        train(written, name)
    torch.testing.assert_close(weights(tmp_path / "all"), weights(tmp_path / "none"), atol=0, rtol=0)


def test_a_resumed_run_labels_nothing_again(train, interrupt, monkeypatch, tmp_path):
    train(pool(count=80), "whole")
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        train(pool(count=80))
    monkeypatch.delattr(pseudo_labelling, "pseudo_label")
    train(pool(count=80))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_model_that_training_made_worse_is_not_kept(train, base, monkeypatch, tmp_path):
    pseudo_labels = Teacher.pseudo_labels
    opposite = {"g": "b", "b": "g"}
    # Validation is made to want the opposite of what is taught.
    monkeypatch.setattr(
        Teacher, "pseudo_labels", lambda self: {key: opposite[x] for key, x in pseudo_labels(self).items()}
    )
    settings = {"rollout.iterations": 60, "validation.every": 60, "optimizer.learning_rate": 0.02}
    run = train(pool(), settings=settings | {"rollout.questions": 8, "validation.questions": 48})
    assert run.best == 0 and "The base model is kept" in run.warnings[0]
    options = {"data": pool(count=20), "demos": tmp_path / "demos.jsonl", "variants": 1}
    kept, untrained = (
        [row["confidence"] for row in sio.predict(model, **options)] for model in (run.folder, base)
    )
    assert kept == pytest.approx(untrained, abs=1e-4)


def test_one_answer_is_no_collapse_where_nearly_all_rows_have_one_pseudo_label(train, monkeypatch):
    def collapsed_before_training(label_of, out):
        monkeypatch.setattr(
            Teacher, "pseudo_labels", lambda self: {key: label_of(key) for key in pseudo_labels(self)}
        )
        return train(pool(), out, settings={"rollout.iterations": 1}).before["collapsed"]

    pseudo_labels = Teacher.pseudo_labels
    assert collapsed_before_training(lambda key: "gb"[int(key, 16) % 2], "even")
    assert not collapsed_before_training(lambda key: "g", "skewed")
