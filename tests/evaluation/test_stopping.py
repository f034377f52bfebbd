"""An audit may stop early, and its intervals still hold."""

import numpy as np
import pytest
from made_records import evaluation_of, record

from benchmarks.coverage_stopping import exact_gate, exact_stopping, simulate_stopping
from sio.evaluation.gates import parse_requirements
from sio.evaluation.intervals import TAIL
from sio.evaluation.stopping import next_look, should_stop, tail_after_stopping

GATE = parse_requirements("disagreement<=0.2")


def questions(count, second=None):
    """Both variants are right, unless the `second` is given."""
    return [record(target, target, second or target) for target in "ab" * (count // 2)]


@pytest.mark.slow
def test_stopping_at_a_margin_covers_every_rate_even_with_a_look_after_each_question():
    outcomes = exact_stopping(np.arange(1001) / 2000)
    assert min(outcome.covered for outcome in outcomes) >= 0.95
    assert max(outcome.questions for outcome in outcomes) < 500


@pytest.mark.slow
def test_stopping_at_a_gate_covers_every_rate_and_is_early_only_far_from_the_bound():
    outcomes = exact_gate(np.arange(51) / 100, "disagreement<=0.1", total=200)
    assert min(outcome.covered for outcome in outcomes) >= 0.95
    assert outcomes[10].questions > 195 and outcomes[50].questions < 55


def test_a_long_log_costs_what_a_short_one_does():
    short, long = (simulate_stopping(0.1, 4, trials=2, total=total) for total in (2000, 100_000))
    assert short == long and short.questions < 200


def test_the_interval_that_is_reported_is_the_one_that_reached_the_margin():
    records = questions(40) + questions(20, second="c")
    while not (reason := should_stop(records, 0.05, (), 2000)):
        records += questions(10)
    evaluation = evaluation_of(records, tail=tail_after_stopping(records, 0.05, (), 2000))
    stopped = evaluation.metrics["disagreement"]
    ordinary = evaluation_of(records).metrics["disagreement"]
    assert ordinary.high - ordinary.low < stopped.high - stopped.low <= 0.1 and evaluation.confidence > 0.95
    assert reason == f"The margin of 0.05 was reached after {len(records)} of 2000 questions."


@pytest.mark.parametrize(("second", "holds"), [(None, True), ("c", False), ("!", False)])
def test_a_gate_stops_the_audit_either_way_and_the_report_agrees(second, holds):
    records = questions(50, second)
    assert should_stop(records, None, GATE, 2000) == "Every gate was decided after 50 of 2000 questions."
    tail = tail_after_stopping(records, None, GATE, 2000)
    assert (not evaluation_of(records, GATE[0].text, tail=tail).unmet) == holds


def test_it_goes_on_between_looks_and_while_any_gate_is_open():
    assert [next_look(count) for count in (0, 49, 50, 100, 399)] == [50, 50, 100, 200, 400]
    assert should_stop(questions(60), None, GATE, 2000) is None
    assert should_stop(questions(50), None, GATE + parse_requirements("accuracy>=0.99"), 2000) is None
    assert should_stop([record("a", "-", "-")] * 100, 0.05, (), 2000) is None
    assert should_stop(questions(50), 0.5, GATE, 50) is None


def test_all_the_looks_together_spend_no_more_than_one_interval():
    looks = [tail_after_stopping(questions(50 * 2**k), None, GATE, 10**6) for k in range(5)]
    at_the_end = tail_after_stopping(questions(2), None, GATE, 10**6)
    never_looked_at = looks[-1] * 3  # the sum of the geometric series that follows
    assert sum(looks) + never_looked_at + at_the_end == pytest.approx(TAIL)
    assert tail_after_stopping(questions(2), None, (), 10**6) == TAIL
