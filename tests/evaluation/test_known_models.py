"""Whole audits of scripted models, whose figures are known beforehand."""

import json
import re

import pytest

import sio
from sio.reports.tables import evaluation_tables
from sio.reports.verdicts import evaluation_verdict

from conftest import review_rows, write_rows
from scripted import CUT_OFF, asked, audit, serving


def values(evaluation, *names):
    return [evaluation.metrics[name].value for name in names]


def number(body):
    return int(re.search(r"\d+", asked(body))[0])


def truth(body):
    return asked(body).split()[-1]


@pytest.fixture
def task(tmp_path):
    demos = [{"text": f"so {label} {n}", "label": label} for n, label in enumerate(["good", "bad", "bad"])]
    return {
        "test_data": write_rows(tmp_path / "test.jsonl", review_rows()),
        "demos": write_rows(tmp_path / "demos.jsonl", demos),
        "variants": 2,
    }


@pytest.mark.slow
def test_an_interval_counts_only_the_questions_with_a_target(task):
    write_rows(
        task["test_data"], [row if n < 5 else {"text": row["text"]} for n, row in enumerate(review_rows())]
    )
    evaluation = audit(truth, **task, require="accuracy.low>=0.9")
    accuracy = evaluation.metrics["accuracy"]
    assert (accuracy.value, accuracy.n, evaluation.metrics["flip_rate"].n) == (1, 5, 200)
    assert accuracy.low == pytest.approx(0.025 ** (1 / 5)) and evaluation.unmet
    assert "right on the 5 with a target" in evaluation_verdict(evaluation)


@pytest.mark.slow
def test_a_few_changed_questions_are_no_verdict(task):
    before, after = audit(lambda body: "?" if number(body) < 4 else truth(body), **task), audit(truth, **task)
    few, none = (sio.compare(old, after).metrics["accuracy"] for old in (before, after))
    assert (few.verdict, few.difference.value) == ("cannot tell", pytest.approx(0.02))
    assert none.difference.low < -0.01 and none.difference.high > 0.01


def test_a_model_that_is_blind_to_order_has_no_position_effects(task):
    evaluation = audit(truth, **task, limit=30)
    assert [effect.value for effect in evaluation.orders.pull] == [0, 0, 0]
    assert not any("position" in title for title in evaluation_tables(evaluation))


@pytest.mark.parametrize("reply", [CUT_OFF, "No idea."])
@pytest.mark.parametrize(("answered", "questions"), [(0, 8), (3, 30)])
def test_giving_no_answer_is_not_agreement(task, reply, answered, questions, cli, tmp_path):
    # With more questions and no answer to any of the first, the audit would stop before it has figures.
    write_rows(task["test_data"], review_rows(questions))
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in task.items()]
    with serving(lambda body: truth(body) if number(body) < answered else reply) as url:
        code, output = cli(
            "eval",
            "--model=m",
            f"--base-url={url}",
            *flags,
            "--require=flip_rate<=0.1",
            f"--out={tmp_path}/out",
        )
    assert code == 1 and f"only {answered} of {questions} questions have answers to compare" in output
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())["metrics"]
    for name in ("disagreement", "flip_rate", "jaccard_distance", "accuracy_difference"):
        assert (metrics[name]["value"], metrics[name].get("n")) == ((0, 3) if answered else (None, None))
    assert (
        cli("compare", *[tmp_path / "out"] * 2, "--require=flip_rate<=0.1", f"--out={tmp_path}/both")[0] == 1
    )


@pytest.mark.parametrize(("reply", "flip_rate"), [(CUT_OFF, None), ("No idea.", 1)])
def test_an_answer_under_one_order_alone_flips_unless_the_other_was_cut_off(task, reply, flip_rate):
    evaluation = audit(
        lambda body: truth(body) if body["messages"][1]["content"] == "so good 0" else reply,
        **task | {"variants": 6},
        limit=9,
    )
    assert values(evaluation, "flip_rate") == [flip_rate]


@pytest.fixture
def pairs(tmp_path):
    def row(n):
        responses = [f"a fine reply {n}", f"a poor reply {n}"][:: 1 if n % 4 else -1]
        return {
            "instruction": f"Do {n // 4}",
            "left": responses[0],
            "right": responses[1],
            "label": "BA"[n % 4 > 0],
        }

    data = write_rows(tmp_path / "pairs.jsonl", map(row, range(40)))
    return {"test_data": data, "reorder": "left,right", "positions": "A,B"}


def fair(body):
    return "AB"[asked(body).index("fine") > asked(body).index("poor")]


@pytest.mark.parametrize("kind", ["choice", "generation"])
def test_a_fair_judge_never_flips(pairs, kind):
    evaluation = audit(
        fair if kind == "choice" else lambda body: f"A poor one is A loss.\nVerdict: {fair(body)}",
        **pairs,
        kind=kind,
    )
    assert values(evaluation, "flip_rate", "accuracy", "worst_variant_accuracy", "first_position_share") == [
        0,
        1,
        1,
        0.5,
    ]
    assert not any("Collapse" in warning for warning in evaluation.warnings)


def test_a_judge_that_always_says_a_always_flips_and_is_half_right(pairs):
    evaluation = audit(lambda body: "A", **pairs)
    assert values(evaluation, "flip_rate", "accuracy", "worst_variant_accuracy", "first_position_share") == [
        1,
        0.5,
        0,
        1,
    ]
    assert "position 1 is chosen 100%" in evaluation_verdict(evaluation)
    assert [row[1] for row in evaluation_tables(evaluation)["As a judge"][1:]] == ["0.000", "1.000", "0.000"]


def test_a_tie_is_a_tie_in_either_order(pairs):
    rows = [json.loads(line) for line in pairs["test_data"].read_text().splitlines()]
    write_rows(pairs["test_data"], [row | {"label": "tie"} if n < 8 else row for n, row in enumerate(rows)])
    evaluation = audit(lambda body: "tie" if number(body) < 2 else fair(body), **pairs)
    assert values(evaluation, "flip_rate", "accuracy") == [0, 1]


def test_rows_of_one_cluster_are_resampled_together(pairs):
    def by_instruction(body):
        return fair(body) if number(body) % 2 else "A"

    alone, together = (
        audit(by_instruction, **pairs, cluster=name).metrics["flip_rate"] for name in (None, "instruction")
    )
    assert alone.value == together.value == 0.5
    assert (together.low, together.high) == pytest.approx((0.187, 0.813), abs=0.01) and alone.low > 0.33


def passages(path, sizes):
    def row(n, size):
        texts = [f"It is town{n}x{k}." for k in range(size)]
        return {
            "question": f"Where is {n}?",
            "passages": texts,
            "answers": [f"The town{n}x{n % size}", "there"],
        }

    return {
        "test_data": write_rows(path, (row(*pair) for pair in enumerate(sizes))),
        "reorder": "passages",
        "answer": "span",
    }


def first_passage(body):
    return re.search(r"town\w+", asked(body))[0]


@pytest.mark.parametrize("size", [3, 5])
def test_a_reader_of_the_first_passage_is_right_once_in_n(size, tmp_path):
    evaluation = audit(first_passage, **passages(tmp_path / "a.jsonl", [size] * 12), out=tmp_path / "out")
    names = (
        "accuracy",
        "token_f1",
        "flip_rate",
        "decisive_flip_rate",
        "best_variant_accuracy",
        "worst_variant_accuracy",
    )
    assert values(evaluation, *names) == pytest.approx([1 / size, 1 / size, 1, 1, 1, 0])
    found = [(own.chosen.value, own.fair_share, own.accuracy.value) for own in evaluation.orders.positions]
    assert found == [pytest.approx((int(place == 0), 1 / size, int(place == 0))) for place in range(size)]
    assert "Accuracy by the position of the right item" in (tmp_path / "out" / "report.html").read_text()


def test_lists_may_differ_in_length_and_one_item_shows_no_flip(tmp_path):
    evaluation = audit(first_passage, **passages(tmp_path / "a.jsonl", [1, 2, 3, 4] * 3))
    assert sorted(len(record.variants) for record in evaluation.records) == sorted([1, 2, 3, 4] * 3)
    assert values(evaluation, "accuracy", "flip_rate") == pytest.approx([25 / 48, 1])
    assert evaluation.metrics["flip_rate"].n == len(sio.compare(evaluation, evaluation).pairs) - 3 == 9


def test_a_flip_between_wrong_answers_decides_nothing(tmp_path):
    evaluation = audit(lambda body: f"not {first_passage(body)}", **passages(tmp_path / "a.jsonl", [3] * 6))
    assert values(evaluation, "flip_rate", "decisive_flip_rate") == [1, 0]
    assert any(
        warning.startswith("33% of responses hold the right answer") for warning in evaluation.warnings
    )


def test_a_reader_that_is_blind_to_order_gets_its_fair_share_in_unbalanced_orders(tmp_path):
    options = passages(tmp_path / "a.jsonl", [5] * 8)
    positions = audit(
        lambda body: min(re.findall(r"town\w+", asked(body))), **options, variants=2
    ).orders.positions
    assert positions[0].chosen.value == 0.5 and [own.excess.value for own in positions] == [0] * 5


@pytest.mark.parametrize("noise", ["options", "order"])
def test_always_picking_the_first_option_is_collapse(tmp_path, noise):
    rows = [
        {"question": f"Which {n}?", "choices": [f"{c} {n}" for c in "xyz"], "answer": "ABC"[n % 3]}
        for n in range(90)
    ]
    options = {"data": write_rows(tmp_path / "a.jsonl", rows), "shots": 3, "noise": noise}
    first = audit(lambda body: asked(body).split("\n- ")[1], **options)
    right = audit(lambda body: f"{'xyz'[number(body) % 3]} {number(body)}", **options)
    assert [any(w.startswith("Collapse") for w in own.warnings) for own in (first, right)] == [True, False]


def test_passages_move_beside_options_that_stay(tmp_path):
    rows = [
        {"question": f"{n}?", "facts": [f"It is {c}." for c in "pqr"], "choices": ["p", "q"], "answer": "A"}
        for n in range(4)
    ]
    options = {"test_data": write_rows(tmp_path / "a.jsonl", rows), "reorder": "facts", "choices": "choices"}
    evaluation = audit(
        lambda body: "pq"[asked(body).index("is p") > 9] * asked(body).endswith("?\n- p\n- q"), **options
    )
    assert values(evaluation, "accuracy", "flip_rate", "unparsable_share") == pytest.approx([1 / 3, 1, 0])


def test_a_gate_on_accuracy_fails_if_most_requests_were_refused(task):
    write_rows(task["test_data"], review_rows(20))
    filtered = {"message": {"content": ""}, "finish_reason": "content_filter"}
    evaluation = audit(
        lambda body: truth(body) if number(body) % 3 == 0 else filtered, **task, require="accuracy>=0.9"
    )
    assert values(evaluation, "accuracy", "flip_rate") == [1, 0] and "only 7 of 20" in evaluation.unmet[0]


def test_a_reader_that_quotes_a_passage_only_when_it_comes_first_exceeds_its_fair_share(tmp_path):
    options = passages(tmp_path / "a.jsonl", [4] * 20)
    first, *_ = audit(
        lambda body: town if (town := first_passage(body)).endswith("x0") else "Who knows", **options
    ).orders.positions
    assert (first.chosen.value, first.fair_share) == (1, 0.25) and first.excess.low > 0
