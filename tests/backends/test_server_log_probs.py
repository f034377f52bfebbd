"""Label probabilities from a server's top log-probs."""

import math

import pytest

from sio.answers.kinds import LabelKind
from sio.backends.server.completion import GeneratedToken
from sio.backends.server.label_probabilities import label_probabilities

import faulty_server
from faulty_server import completion, last_label, warned

server = faulty_server.server
audit = faulty_server.audit


def generated_tokens(*tops):
    """Each maps tokens to probabilities, and its first is the one taken."""
    rows = [[{"token": token, "logprob": math.log(p)} for token, p in top.items()] for top in tops]
    return [row[0] | {"top_logprobs": row} for row in rows]


@pytest.mark.parametrize("chat", [True, False])
def test_labels_get_probabilities_from_the_top_tokens(audit, server, chat):
    def reply(body):
        if body.get("top_logprobs" if chat else "logprobs") > 5:
            return 400, "logprobs must be at most 5"
        label = last_label(body).split()[0]
        top = {f" {label}": 0.6, "bad" if label == "good" else "good": 0.2, "The": 0.1}
        logs = {token: math.log(p) for token, p in top.items()}
        plain = {"tokens": [f" {label}"], "token_logprobs": [math.log(0.6)], "top_logprobs": [logs]}
        return completion(label, logprobs={"content": generated_tokens(top)} if chat else plain)

    server.fault = reply
    evaluation = audit(chat=chat)
    for variant in (variant for record in evaluation.records for variant in record.variants):
        assert (variant.probabilities[variant.demonstration_labels[-1]], variant.label_mass) == pytest.approx(
            (0.75, 0.8)
        )
    assert evaluation.metrics["self_inconsistency"].value > 0
    assert warned(evaluation, "top 3 tokens") and not warned(evaluation, "unavailable")


@pytest.mark.parametrize(
    ("labels", "tops", "expected"),
    [
        ("good,bad", [{"good": 0.5, " Good": 0.1, "b": 0.2, "badge": 0.1}], {"good": 0.6, "bad": 0.2}),
        ("good,bad", [{"**": 0.5, "bad": 0.1}, {"good": 0.8, "bad": 0.2}], {"good": 0.4, "bad": 0.2}),
        ("good,bad", [{"go": 0.5, "bad": 0.1}, {" away": 0.8, "od": 0.2}], {"good": 0.1, "bad": 0.1}),
        ("not ok,not bad", [{"not": 0.5}, {" ok": 0.8, " bad": 0.2}], {"not ok": 0.4, "not bad": 0.1}),
        ("not ok,not bad,ok", [{"ok": 0.6, "not": 0.4}], None),
        ("neutral,negative", [{"neutral": 0.6, "neg": 0.3, "ne": 1e-6}], {"neutral": 0.6, "negative": 0.3}),
        ("1,2,10", [{"1": 0.5, "2": 0.2}, {"<|im_end|>": 0.8, "0": 0.2}], {"1": 0.4, "2": 0.2, "10": 0.1}),
        ("1,2,10", [{"1": 0.5, "2": 0.2}], None),
        ("1,2,10", [{"2": 0.5, "1": 0.2}], None),
        ("good,bad", [{"The": 0.9}], None),
    ],
)
def test_a_token_counts_only_for_the_one_label_that_it_begins(labels, tops, expected):
    response = "".join(next(iter(top)) for top in tops)
    probabilities = label_probabilities(
        [GeneratedToken(**token) for token in generated_tokens(*tops)], LabelKind(labels.split(",")), response
    )
    assert probabilities == (expected and pytest.approx(expected))


def test_a_token_may_be_part_of_a_character():
    yes, no = ({"token": "?", "bytes": list(label.encode()[:2])} for label in "好坏")
    top = [yes | {"logprob": math.log(0.7)}, no | {"logprob": math.log(0.2)}]
    probabilities = label_probabilities(
        [GeneratedToken(**top[0], top_logprobs=top)], LabelKind(["好", "坏"]), "好"
    )
    assert probabilities == pytest.approx({"好": 0.7, "坏": 0.2})
