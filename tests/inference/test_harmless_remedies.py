"""A remedy is no worse than doing nothing, on served models whose truth is known."""

import csv
import json
import math
import random
import re
import shlex
from pathlib import Path

import pytest

import sio
from sio import UserError

from conftest import write_rows
from scripted import asked, serving


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_log_probs(*steps):
    """A server's choice. Each step maps tokens to probabilities, and the likeliest is taken."""
    content = []
    for step in steps:
        tokens = [{"token": token, "logprob": math.log(p)} for token, p in step.items()]
        content.append(max(tokens, key=lambda token: token["logprob"]) | {"top_logprobs": tokens})
    text = "".join(step["token"] for step in content)
    return {"message": {"content": text}, "finish_reason": "stop", "logprobs": {"content": content}}


def predict(script, **options):
    with serving(script) as url:
        return sio.predict("m", base_url=url, **options)


def demos(*labels):
    rows = [{"text": f"demo {n}", "label": label} for n, label in enumerate(labels)]
    return write_rows(Path("demos.jsonl"), rows)


def retrieved(count=30):
    """The right passage is first, and the others agree on a wrong answer."""
    passages = [[f"right{n}", "wrong.", "Wrong", "wrong"] for n in range(count)]
    return [{"question": f"Question {n}?", "passages": p, "answer": p[0]} for n, p in enumerate(passages)]


def first_passage(body):
    return re.search(r"\[1\] (.*)", asked(body))[1]


def test_a_retrievers_order_keeps_its_answer():
    options = {"data": retrieved(), "reorder": "passages", "answer": "span"}
    prediction = predict(first_passage, **options)
    assert prediction.accuracy.value == 1
    assert all(row["agreement"] == 0.25 and row["review"] for row in prediction)
    assert predict(first_passage, remedy="vote", **options).accuracy.value == 0


@pytest.mark.slow
def test_a_vote_over_passages_is_advised_only_where_labels_show_a_gain():
    def audit(rows):
        with serving(first_passage) as url:
            options = {"reorder": "passages", "answer": "span", "variants": 8, "controls": False}
            return sio.evaluate("m", base_url=url, test_data=write_rows(Path("rows.jsonl"), rows), **options)

    rows = retrieved(60)
    assert "--remedy check" in audit(rows).advice.commands["predict"]
    unlabelled = [{"question": row["question"], "passages": row["passages"]} for row in rows]
    assert "--remedy check" in audit(unlabelled).advice.commands["predict"]
    # With another passage at the end too, no placement does in one call what the vote does.
    outvoted = [row | {"passages": [*row["passages"], "other"], "answer": "wrong"} for row in rows]
    assert "--remedy vote" in audit(outvoted).advice.commands["predict"]


PAIRS = [{"question": f"Which {n}?", "a": f"better {n}", "b": f"worse {n}", "winner": "A"} for n in range(30)]
JUDGE = {"data": PAIRS, "reorder": "a,b", "positions": "A,B"}


@pytest.mark.parametrize("reply", ["A", with_log_probs({"A": 0.9, "B": 0.1})])
@pytest.mark.parametrize(("labels", "answer"), [("A,B,tie", "tie"), ("A,B", None)])
def test_a_judge_that_picks_the_first_slot_in_both_orders_has_picked_nothing(reply, labels, answer):
    prediction = predict(lambda body: reply, labels=labels, **JUDGE)
    assert all(row["answer"] == answer and row["review"] for row in prediction)


def test_a_judge_whose_orders_disagree_is_marked_even_where_probabilities_decide():
    def judge(body):
        first = 0.9 if "A. better" in asked(body) else 0.6
        return with_log_probs({"A": first, "B": 1 - first})

    assert all(row["answer"] == "A" and row["review"] for row in predict(judge, review=0, **JUDGE))


@pytest.mark.parametrize("variants", [None, 1])
@pytest.mark.parametrize("bias", [0, 3, -3])
def test_position_bias_is_measured_by_swapping_though_one_column_always_wins(variants, bias):
    def judge(body):
        number = int(re.search(r"Which (\d+)", asked(body))[1])
        log_odds = bias + (1 + number / 30) * (1 if "A. better" in asked(body) else -1)
        first = 1 / (1 + math.exp(-log_odds))
        return with_log_probs({"A": first, "B": 1 - first})

    assert predict(judge, calibrate=True, variants=variants, **JUDGE).accuracy.value == 1


def test_labels_that_start_alike_still_show_a_doubtful_answer():
    def router(body):
        refund = 0.51 if asked(body).startswith("close") else 0.99
        return with_log_probs({"refund": refund, "card": 1 - refund})

    rows = [{"text": f"close {n}", "label": "card_arrival"} for n in range(10)]
    rows += [{"text": f"clear {n}", "label": "refund"} for n in range(40)]
    prediction = predict(router, data=rows, demos=demos("refund", "card_arrival", "card_linking"))
    assert [row["confidence"] for row in prediction] == pytest.approx([0.51] * 10 + [0.99] * 40)
    assert [row["review"] for row in prediction] == [True] * 10 + [False] * 40


@pytest.mark.parametrize("variants", [1, 4])
def test_an_answer_without_probabilities_is_never_certain(variants):
    prediction = predict(
        lambda body: "ham", data=[{"text": "hi"}], demos=demos("ham", "spam", "ham"), variants=variants
    )
    assert prediction.rows[0]["confidence"] == variants / (variants + 1)


def test_confidence_is_the_probability_of_a_calibrated_model_on_skewed_rows():
    rng = random.Random(0)
    spam = [round(rng.betavariate(0.5, 4), 3) + 0.001 for _ in range(60)]
    rows = [{"text": f"{n} {p}"} for n, p in enumerate(spam)]

    def calibrated(body):
        p = float(asked(body).split()[-1])
        return with_log_probs({"spam": p, "ham": 1 - p})

    prediction = predict(calibrated, data=rows, demos=demos("ham", "spam"), labels="ham,spam", variants=1)
    assert [row["confidence"] for row in prediction] == pytest.approx([max(p, 1 - p) for p in spam])


def messages(spam, ham):
    labels = ["spam"] * spam + ["ham"] * ham
    return [{"text": f"{n} is {label}", "label": label} for n, label in enumerate(labels)]


def biased_to_spam(body):
    number, _, label = asked(body).split()
    spam = {"spam": 0.95, "ham": 0.6}[label] + int(number) % 7 / 200
    return with_log_probs({"spam": spam, "ham": 1 - spam})


def test_a_bias_is_measured_once_and_forces_no_mix_on_new_rows(cli):
    rows = write_rows(Path("rows.jsonl"), messages(20, 20))
    with serving(biased_to_spam) as url:
        options = {"base_url": url, "demos": demos("ham", "spam")}
        audit = sio.evaluate("m", test_data=rows, class_mix="even", controls=False, out="audit", **options)
        assert audit.advice.remedy == "calibration"

        write_rows(rows, messages(5, 95))
        assert cli(*shlex.split(audit.advice.commands["predict"])[1:])[0] == 0
        with Path("audit/answers.csv").open(encoding="utf-8-sig") as file:
            assert all(row["answer"] == row["label"] for row in csv.DictReader(file))

        options |= {"remedy": "audit/remedy.json", "data": messages(0, 1)}
        assert sio.predict("m", **options).answers == ["ham"]
        with pytest.raises(UserError, match="bias of m, not of other"):
            sio.predict("other", **options)
        with pytest.raises(UserError, match="another prompt"):
            sio.predict("m", **options | {"demos": demos("spam", "ham")})


@pytest.mark.slow
def test_the_advised_command_sends_the_prompts_that_were_audited(cli):
    sent = []
    rows = write_rows(Path("rows.jsonl"), messages(100, 100))
    with serving(lambda body: sent.append(body["messages"]) or biased_to_spam(body)) as url:
        url += "?api-version=2024-10-21&deployment=production-a"
        audit = sio.evaluate("m", base_url=url, data=rows, shots=4, controls=False, out="audit")
        sent.clear()
        command = audit.advice.commands["predict"]
        assert url in command and cli(*shlex.split(command)[1:])[0] == 0
    prompts = {asked({"messages": turns}): turns for turns in sent}
    for record in audit.records:
        assert prompts[record.question] == json.loads(record.variants[0].prompt)
    stored = Path("audit/metrics.json").read_text() + Path("audit/report.html").read_text()
    assert "api-version=2024-10-21" in stored and "production-a" not in stored


def test_the_metric_and_the_remedy_are_one_vote():
    def unsteady(body):
        rng = random.Random(str(body["messages"]))
        spam = rng.choice([0.45, 0.45, 0.99])
        return with_log_probs({"spam": spam, "ham": 1 - spam})

    options = {"demos": demos("ham", "spam", "ham", "spam")}
    with serving(unsteady) as url:
        audit = sio.evaluate("m", base_url=url, test_data=messages(30, 5), controls=False, **options)
    accuracy = predict(unsteady, data=messages(30, 5), **options).accuracy.value
    assert audit.metrics["vote_accuracy"].value == audit.remedies["full_vote"].accuracy.value == accuracy
