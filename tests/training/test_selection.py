"""Training never hands back a model that its own validation shows to be worse than the base model."""

import pytest

import sio
from sio.prompts.question import Question, split_of
from sio.storage.run import Run
from sio.training.selection import summarise_run

import tiny
from conftest import log, review_rows, write_rows


def result(iteration=1, accuracy=0.7, inconsistency=0.01, **more):
    fixed = {"event": "validation", "questions": 100, "collapsed": False, "top_answer_share": 0.5}
    figures = {"accuracy": accuracy, "self_inconsistency": inconsistency, "flip_rate": 0.2}
    return fixed | {"iteration": iteration} | figures | more


def summary(*results):
    return summarise_run(results, iterations=results[-1]["iteration"])


COLLAPSED = {"collapsed": True, "top_answer_share": 1.0, "flip_rate": 0}
UNLABELLED = {"accuracy": None}
FEW_LABELS = {"teacher_agreement": 0.5, "labelled": 10}


def test_the_best_checkpoint_is_consistent_but_not_at_accuracys_cost():
    base = result(0, 0.7, 0.05)
    trained = [
        result(1, 0.9, 0.02),
        result(2, 0.88, 0.01),
        result(3, 0.8, 0.001),
        result(4, 0.9, 0, **COLLAPSED),
    ]
    assert (summary(base, *trained).best, summary(base, *trained).warnings) == (2, [])


def test_without_labels_the_last_checkpoint_that_has_not_collapsed_is_kept():
    trained = [result(1, None, 0.01), result(2, None, 0.02), result(3, None, 0, **COLLAPSED)]
    assert summary(result(0, None, 0.05), *trained).best == 2


def test_with_pseudo_labels_the_checkpoint_that_agrees_most_is_kept():
    results = [result(n, None, teacher_agreement=x, labelled=0) for n, x in enumerate([0.5, 0.9, 0.8])]
    assert summary(*results).best == 1


@pytest.mark.parametrize(
    ("base", "trained", "reason"),
    [
        ({"accuracy": 1.0}, {"accuracy": 0.45}, "accuracy fell from 100% to 45%"),
        ({}, {"accuracy": 0.62, "inconsistency": 0, "flip_rate": 0}, "accuracy fell from 70% to 62%"),
        (COLLAPSED, COLLAPSED | {"accuracy": 0.3}, "accuracy fell"),
        ({}, COLLAPSED, "one answer to 100%"),
        ({"accuracy": 0.3}, COLLAPSED | {"accuracy": 0.5}, "one answer to 100%"),
        (UNLABELLED, UNLABELLED | COLLAPSED, "one answer to 100%"),
        (UNLABELLED, UNLABELLED | {"flip_rate": 0.5}, "flip rate rose from 20% to 50%"),
        (UNLABELLED, UNLABELLED | {"inconsistency": 0.05}, "Self-Inconsistency rose"),
        (UNLABELLED | {"unparsable_share": 0}, UNLABELLED | {"unparsable_share": 0.4}, "cannot be parsed"),
        (UNLABELLED | FEW_LABELS, UNLABELLED | FEW_LABELS | {"teacher_agreement": 0.3}, "pseudo-labels fell"),
        (FEW_LABELS, FEW_LABELS | {"accuracy": 0.4, "teacher_agreement": 0.95}, "from 70% to 40%"),
        (
            {"tasks": {"a": result(), "b": result()}},
            {"tasks": {"a": result(accuracy=1.0), "b": result(accuracy=0.4)}},
            "on b, its accuracy fell",
        ),
    ],
)
def test_the_base_model_is_kept_if_training_made_it_worse(base, trained, reason):
    kept = summary(result(0, **base), result(8, **trained))
    assert kept.best == 0 and kept.after == kept.before
    (warning,) = kept.warnings
    assert reason in warning and "--checkpoint 8" in warning


@pytest.mark.parametrize(
    ("base", "trained"),
    [
        ({}, {"accuracy": 0.68, "inconsistency": 0.001}),
        ({}, {"accuracy": 0.9, "flip_rate": 0.5, "inconsistency": 0.1}),
        (COLLAPSED, {"flip_rate": 0.5, "inconsistency": 0.1}),
        (FEW_LABELS | {"accuracy": 1, "labelled": 1}, FEW_LABELS | {"accuracy": 0, "labelled": 1}),
        (FEW_LABELS, FEW_LABELS | {"accuracy": 1, "teacher_agreement": 0.2}),
    ],
    ids=[
        "within noise",
        "more accurate",
        "out of collapse",
        "one labelled row",
        "labels outrank the teacher",
    ],
)
def test_a_checkpoint_that_is_not_shown_to_be_worse_is_kept(base, trained):
    assert summary(result(0, **base), result(8, **trained)).best == 8


def test_an_early_checkpoint_is_kept_if_only_the_later_ones_are_worse():
    assert summary(result(0), result(1, 0.68), result(2, 0.64, 0.0001)).best == 1


def test_what_training_did_not_mend_is_named():
    assert len(summary(result(0, **COLLAPSED), result(1, **COLLAPSED)).warnings) == 2
    (warning,) = summary(result(0, flip_rate=1), result(1, inconsistency=0.001, flip_rate=1)).warnings
    assert "flip as often as before" in warning


@pytest.fixture(scope="module")
def accurate(base, reviews, tmp_path_factory):
    """A model that labels the reviews rightly."""
    folder = tmp_path_factory.mktemp("accurate")
    settings = {"rollout.iterations": 60, "validation.every": 60, "optimizer.learning_rate": 0.01}
    sio.train(base, data=reviews, shots=3, settings=settings, out=folder / "run")
    sio.export(folder / "run", out=folder / "model")
    return folder / "model"


def rewards_bad(completions, **columns):
    return [10.0 * (turn["content"] == "bad") for (turn,) in completions]


def favours_bad(posterior, ids, **other_views):
    first_token = tiny.tokenizer().encode("bad", add_special_tokens=False)[0]
    return -1000 * posterior[..., first_token].mean(0) * (ids == first_token)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (None, {"optimizer.learning_rate": 0.02}),
        ("gspo", {"optimizer.learning_rate": 0.2, "rollout.rewards": rewards_bad}),
        ("unlabelled", {"optimizer.learning_rate": 0.05, "objective.token_loss": favours_bad}),
    ],
    ids=["wrong labels", "a bad reward", "no labels"],
)
def test_a_run_that_ruins_an_accurate_model_hands_back_that_model(
    accurate, tmp_path, caplog, recipe, settings
):
    rows = [
        row | {"label": "bad"} if split_of(Question(row["text"])) == "train" else row for row in review_rows()
    ]
    settings = settings | {"rollout.iterations": 12, "rollout.questions": 8, "validation.every": 12}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run = sio.train(accurate, recipe=recipe, data=data, shots=3, settings=settings, out=tmp_path / "run")
    assert log(run.folder, "validation")[-1]["collapsed"]
    assert run.best == 0 and "The base model is kept" in run.warnings[0]
    assert sio.evaluate(run.folder, variants=2, controls=False).metrics["accuracy"].value > 0.95
    assert "--checkpoint 12" in caplog.text
    assert Run(run.folder).source(checkpoint=12).checkpoint.file.name == "000012.safetensors"


def test_a_users_reward_chooses_the_checkpoint_and_rules_out_one_that_earns_less():
    def rewarded(iteration, reward, inconsistency):
        return result(iteration, None, inconsistency, reward=reward, reward_error=0.1)

    base = rewarded(0, 1, 0.05)
    assert summary(base, rewarded(1, 3, 0.2), rewarded(2, 2, 0.001)).best == 1
    assert summary(base, rewarded(1, 3, 0.2), rewarded(2, 2.95, 0.01)).best == 2
    worse = summary(base, rewarded(1, 0.5, 0.001))
    assert worse.best == 0 and "reward fell from 1 to 0.5" in worse.warnings[0]
