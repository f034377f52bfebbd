import re
from pathlib import Path

import pytest

from sio.support.settings import read_toml
from study.few_labels.__main__ import run, stored
from study.few_labels.plan import Plan
from study.few_labels.tables import Result, markdown

from conftest import review_rows, write_rows

SHIPPED = Path(__file__).parents[1] / "study" / "few_labels"


def small(base, folder):
    write_rows(folder / "rows.jsonl", review_rows(120))
    tasks = {"reviews": {"task": {"data": "rows.jsonl"}, "mix": [1, 2]}}
    return Plan(model=str(base), pool=40, test=10, draws=2, arms=("untrained", "e5"), tasks=tasks)


def test_the_shipped_tables_are_those_of_the_shipped_results():
    page = markdown(Plan.parse(read_toml(SHIPPED / "plan.toml")), stored(SHIPPED))
    assert page == (SHIPPED / "tables.md").read_text()


def test_draws_share_their_test_rows_and_no_row_has_two_roles(base, tmp_path):
    one, other = (small(base, tmp_path).rows("reviews", draw, tmp_path) for draw in (0, 1))
    assert one.test == other.test and set(one.examples) != set(other.examples)
    assert sorted(own.target for own in one.examples) == ["bad"] * 4 + ["good"] * 4
    assert len({*one.examples, *one.pool, *one.test}) == 8 + 40 + 10


def test_the_test_rows_are_as_skewed_as_the_pool(tmp_path):
    write_rows(tmp_path / "rows.jsonl", review_rows(1600))
    tasks = {"reviews": {"task": {"data": "rows.jsonl"}, "mix": [1, 4]}}
    rows = Plan(model="", pool=400, test=400, draws=1, arms=(), tasks=tasks).rows("reviews", 0, tmp_path)
    for own in (rows.pool, rows.test):
        assert sum(row.target == rows.labels[0] for row in own) / 400 == pytest.approx(0.2, abs=0.05)


def test_the_figures(base, tmp_path):
    result = Result(
        task="reviews", draw=0, arm="e5", seconds=0, targets="aaab", answers={"M": ["aaab", "aaaa"]}
    )
    page = markdown(small(base, tmp_path), [result])
    # F1 is 12/13 for a and 2/3 for b. One answer in eight is wrong, and one row in four flips.
    assert [line.split()[3] for line in page.splitlines() if line.startswith("| M")] == [
        "0.795",
        "0.875",
        "0.250",
    ]


def test_a_lead_is_paired_by_row_and_by_draw(base, tmp_path):
    def result(draw, **answers):
        return Result(task="reviews", draw=draw, arm="e5", seconds=0, targets="ab" * 200, answers=answers)

    ours, worse = ["ab" * 180 + "ba" * 20], ["ab" * 160 + "ba" * 40]
    results = [result(0, **{"`sorted`": ours}, same=ours, worse=worse), result(1, **{"`sorted`": worse})]
    same, lower = (
        line.split("|")[2].strip() for line in markdown(small(base, tmp_path), results).splitlines()[-2:]
    )
    assert same == "+0.0 [+0.0, +0.0]"
    # They differ on a tenth of 400 rows, so the standard error is 1.5 points.
    assert list(map(float, re.findall(r"[\d.]+", lower))) == pytest.approx([10, 7.1, 12.9], abs=0.3)


def test_a_study_does_nothing_twice_and_trains_on_no_target(base, tmp_path):
    for _ in range(2):
        run(small(base, tmp_path), tmp_path, tmp_path, lambda task, draw, arm: draw == 0)
    assert [own.arm for own in stored(tmp_path)] == ["untrained", "e5"]
    assert (tmp_path / "runs" / "reviews-0" / "data.jsonl").read_text().count('"label": ""') == 40
