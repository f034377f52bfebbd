import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import sio
from sio import Task, UserError
from sio.evaluation.intervals import estimate_difference
from sio.evaluation.metrics import estimate_all
from sio.evaluation.warnings import collapsed
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource
from sio.storage.records import Record, VariantRecord
from sio.training.batch import Batch
from sio.training.resolve import resolve
from sio.training.rollout import Replay, RolloutCollector
from sio.training.schedule import Schedule
from study.__main__ import run as run_study
from study.budget import tokens_passed
from study.exams import batch_calibration, contextual_calibration
from study.jobs import Bench
from study.parts import Study
from study.plan import Plan
from study.results import Result, Results
from study.scores import Scores
from study.tables import markdown

import tiny

SHIPPED = Path(__file__).parents[1] / "study"
RATES = [{"optimizer.learning_rate": rate} for rate in (1e-6, 0.02)]


def small_plan(base, reviews, tries=RATES):
    arms = [
        {"name": "Plain", "recipe": "sft", "baseline": True, "tries": RATES},
        {"name": "Whole", "recipe": "sio", "tries": tries},
    ]
    exams = [{"task": "reviews", "shots": 3, "wrong_demonstrations": True}]
    setting = {"name": "a", "title": "A", "aim": "flip_rate", "arms": arms}
    protocol = {"model": str(base), "teraflop": 1e-3, "shots": 3, "questions_per_draw": 2}
    return Plan.parse(
        {
            "protocol": protocol | {"validation_draws": 6, "test_draws": 8},
            "seeds": 2,
            "tasks": {"reviews": {"data": reviews.name}},
            "settings": [setting | {"trainings": [{"on": ["reviews"], "exams": exams}]}],
        }
    )


@pytest.fixture(scope="module")
def finished(base, reviews, tmp_path_factory):
    plan, out = small_plan(base, reviews), tmp_path_factory.mktemp("study")
    run_study(plan, out, reviews.parent)
    return plan, out


def rows(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def test_arms_get_equal_compute_and_results_hold_no_text(finished):
    trained = [row for row in rows(finished[1]) if row["cost"]]
    assert all(row["cost"]["teraflop"] == pytest.approx(1e-3, rel=0.05) for row in trained)
    assert len({row["cost"]["steps"] for row in trained}) > 1
    assert "it is" not in (finished[1] / "results.jsonl").read_text()


@pytest.mark.parametrize(
    ("first", "second", "chosen"),
    [
        ((0.9, 0.2, False), (0.85, 0.1, False), 1),  # as accurate, within the noise of 12 questions
        ((0.9, 0.2, False), (0.7, 0.1, False), 0),
        ((0.6, 0.2, False), (0.6, 0.0, True), 0),
    ],
)
def test_validation_alone_chooses_the_try_that_is_tested(finished, first, second, chosen):
    plan, out = finished
    study = Study(plan, plan.settings[0], Results(out / "results.jsonl"))
    for arm in study.setting.arms:
        for tried, (accuracy, flips, ruined) in zip(RATES, (first, second), strict=True):
            scores = study.results.get(study.try_of(arm, tried)).own
            scores.by_draw, scores.collapsed = {"accuracy": [accuracy], "flip_rate": [flips]}, ruined
    tested = [job.recipe for job in (*study.tests(), *study.seeds()) if job.recipe]
    assert {recipe["optimizer"]["learning_rate"] for recipe in tested} == set(RATES[chosen].values())
    assert [recipe["seed"] for recipe in tested] == [0, 0, 0, 1, 0, 1]


def test_the_finalists_choose_on_two_tasks_together(base, reviews, tmp_path):
    plan = small_plan(base, reviews)
    plain, whole = plan.settings[0].arms
    loser = whole.replace(name="Loser", recipe="gspo")
    trainings = [*plan.settings[0].trainings, {"on": ["other"], "exams": [{"task": "other"}]}]
    setting = plan.settings[0].replace(final=True, arms=[plain, whole, loser], trainings=trainings)
    plan = plan.replace(tasks={"other": {"data": "other.csv"}})
    study, wanted = Study(plan, setting, Results(tmp_path / "results.jsonl")), {}
    for arm, stage, accuracies in [
        (plain, 0, (0.6, 0.9)),
        (plain, 1, (0.9, 0.8)),  # the second task alone would choose the first try
        (whole, 0, (0.8, 0.9)),  # the lead alone would choose the second
        (whole, 1, (0.9, 0.6)),
        (loser, 0, (0.5, 0.6)),
    ]:
        wanted |= {study.try_of(arm, t, stage).key: a for t, a in zip(RATES, accuracies, strict=True)}
    for job in study.tuning():
        by_draw = {"accuracy": [wanted.pop(job.key) if job.recipe else 0.5], "self_inconsistency": [0.1]}
        by_draw |= {"flip_rate": [1 - by_draw["accuracy"][0]], "demonstration_gain": [0.0]}
        scores = Scores(by_draw=by_draw, top_answer_share=0.5, collapsed=False)
        study.results.add(Result(job=job, settings={}, cost=None, scores={"model": scores}))
    assert not wanted
    assert [study.tuned(arm) for arm in (plain, whole, loser)] == [RATES[1], RATES[0], RATES[1]]
    final = markdown([study]).partition("The final, on other's")[2]
    assert "| Whole | **learning_rate 1e-06** |" in final and "Loser" not in final


def test_a_study_resumes_from_its_results_alone(finished, reviews, tmp_path):
    plan, out = finished
    (tmp_path / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(out)[:-1]))
    with pytest.raises(UserError, match="--data-dir"):
        run_study(plan, tmp_path, None)
    run_study(plan, tmp_path, reviews.parent)
    assert len(list((tmp_path / "runs").glob("*/run.json"))) == 1
    assert [row["scores"] for row in rows(tmp_path)] == [row["scores"] for row in rows(out)]


def test_nothing_is_tested_before_it_is_tuned_and_tuning_is_equal(base, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(Bench, "do", pytest.fail)
    with pytest.raises(UserError, match="'tuning' first"):
        run_study(small_plan(base, reviews), tmp_path, reviews.parent, ["tests"])
    with pytest.raises(UserError, match="same number of tries"):
        small_plan(base, reviews, RATES[:1])


def test_intervals_are_of_paired_differences(finished):
    plan, out = finished
    results = Results(out / "results.jsonl")
    study, (training,) = Study(plan, plan.settings[0], results), plan.settings[0].trainings
    for arm, lead in zip(study.setting.arms, (0.0, 0.125), strict=True):
        for seed, job in enumerate(study.seeded(arm, training, study.setting.lead)):
            results.get(job).own.by_draw["accuracy"] = [draw / 10 + lead + seed / 10 for draw in range(8)]
    paired = estimate_difference([0.125] * 8, reach=None)
    assert (
        f"| Whole | 2 | 0.525 (seeds 0.475 to 0.575) [{paired.low:+.3f}, {paired.high:+.3f}] |"
        in markdown([study])
    )


def test_a_result_is_not_used_once_a_default_that_it_trained_with_has_changed(finished, monkeypatch):
    plan, out = finished
    study = Study(plan, plan.settings[0], Results(out / "results.jsonl"))
    (job, untrained) = study.try_of(study.setting.arms[1], RATES[0]), study.validation(0)
    folder = job.run_key
    assert study.results.get(job)
    monkeypatch.setattr("study.plan.default_layers", lambda *_: [{"optimizer": {"weight_decay": 0.5}}])
    later = Results(out / "results.jsonl")
    assert later.get(job) is None and later.get(untrained) and job.run_key != folder


def test_the_shipped_tables_are_those_of_the_shipped_results():
    plan, results = Plan.read(SHIPPED / "plan.toml"), Results(SHIPPED / "results.jsonl")
    assert markdown([Study(plan, s, results) for s in plan.settings]) == (SHIPPED / "tables.md").read_text()


@pytest.mark.parametrize(("setting", "labels"), [(0, True), (1, False)])
def test_labelled_and_unlabelled_are_the_winners(reviews, setting, labels):
    plan = Plan.read(SHIPPED / "plan.toml")
    study = Study(plan, plan.settings[setting], Results(SHIPPED / "results.jsonl"))
    winner = study.best(baseline=False)
    flags = {"model": "any", "use_labels": labels, "rollout.iterations": 1}
    won, _ = resolve("sio", None, Task(data=reviews), flags, study.try_of(winner, study.tuned(winner)).recipe)
    assert resolve("labelled" if labels else "unlabelled", None, Task(data=reviews), flags)[0] == won


@pytest.mark.parametrize(
    ("recipe", "labels"),
    [("sft", True), ("gspo", True), ("sio", True), ("sio", False), ("unlabelled", False)],
)
def test_the_counted_tokens_are_those_that_the_model_runs(base, reviews, recipe, labels):
    flags = {"model": str(base), "use_labels": labels, "memory.batch_tokens": 10**6}
    resolved, (data,) = resolve(recipe, None, Task(data=reviews, shots=3), flags)
    (items,) = Schedule(resolved, [PromptEncoder(ModelSource(base), data)]).batches(0)
    policy, passed = tiny.policy("llama"), []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: passed.append(ids[0].numel() * (1 + torch.is_grad_enabled()))
    )
    (groups,) = RolloutCollector(resolved, policy, None, Replay(0, {}), 0).roll_out([items])
    Batch(policy, groups, resolved.objective, resolved.memory).backward(1.0)
    assert tokens_passed(items, resolved.objective)[0] == sum(passed)


@pytest.mark.parametrize("trained", [False, True])
def test_scores_are_those_of_an_evaluation(base, run, reviews, trained):
    records = sio.evaluate(run if trained else base, task=Task(data=reviews, shots=3), controls=False).records
    scores = Scores.of([records])
    expected = estimate_all(records)
    for name in ("accuracy", "flip_rate", "self_inconsistency", "vote_accuracy"):
        assert scores.mean(name) == pytest.approx(expected[name].value, abs=1e-5), name
    assert scores.top_answer_share == pytest.approx(expected["top_answer_share"].value, abs=1e-4)
    assert scores.collapsed == collapsed(records)


def test_votes_flips_and_the_gain_from_demonstrations():
    def record(shares):
        variants = [
            VariantRecord(prompt="", answers=["ab"[p > 0.5]], probabilities={"a": 1 - p, "b": p})
            for p in shares
        ]
        return Record(question="", target="b", variants=variants)

    second = [[0.9, 0.6, 0.4, 0.3], [0.6, 0.6, 0.6, 0.01], [0.2, 0.2, 0.3, 0.1]]
    scores = Scores.of([list(map(record, second))], [[record([1 - p for p in own[:2]]) for own in second]])
    wanted = {"accuracy": 5 / 12, "flip_rate": 2 / 3, "vote_accuracy": 2 / 3, "demonstration_gain": 1 / 3}
    assert {name: scores.mean(name) for name in wanted} == pytest.approx(wanted, abs=1e-6)


def test_each_calibration_takes_out_each_orders_own_label_bias():
    signal, biases = np.array([[[[0.0, 1]], [[1, 0]]]]), np.array([[[[5.0, 0], [0, 3]]]])
    seen, wanted = log_softmax(signal + biases, -1), log_softmax(signal, -1).repeat(2, 2)
    assert contextual_calibration(seen, log_softmax(biases, -1).repeat(3, 1)) == pytest.approx(wanted)
    assert batch_calibration(seen) == pytest.approx(wanted)
