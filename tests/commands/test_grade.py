import json

import pytest

import sio
from sio.support.errors import UserError
from sio.support.files import read_jsonl

from conftest import write_rows


@pytest.fixture
def grade(tmp_path):
    def grade(reply, gold, **options):
        file = write_rows(tmp_path / "in.jsonl", [{"reply": reply, "gold": gold}])
        return sio.grade(file, response="reply", target="gold", **options)

    return grade


def test_grade_writes_each_row_back(tmp_path):
    rows = [
        {"model": {"reply": reply}, "gold": "#### 7"} for reply in ("A: 7", "A: 8", "no idea", r"\boxed{7.0}")
    ]
    result = sio.grade(
        write_rows(tmp_path / "a.jsonl", rows), response="model.reply", target="gold", out=tmp_path / "b"
    )
    assert (result.share_correct, result.unparsable) == (0.5, 1)
    assert read_jsonl(tmp_path / "b")[1][1] == rows[1] | {"extracted": "8", "correct": False}


def test_each_response_of_a_list_is_graded(grade):
    result = grade([rf"\boxed{{{n}}}" for n in (1, 2, 3, 4)], "4")
    assert result.share_correct == 0.25
    last = {"reply": r"\boxed{4}", "gold": "4", "response_index": 3, "extracted": "4", "correct": True}
    assert result.rows[3] == last
    assert grade([], "4").unparsable == 1


@pytest.mark.parametrize("cell", ["\"['A: 3', 'A: 4']\"", '"[""A: 3"", ""A: 4""]"'])
def test_a_list_in_a_spreadsheet(tmp_path, cell):
    (tmp_path / "in.csv").write_text(f"reply,gold\n{cell},4\n")
    rows = sio.grade(tmp_path / "in.csv", response="reply", target="gold").rows
    assert [row["correct"] for row in rows] == [False, True]


def test_a_list_may_be_one_answer(grade):
    calls = [{"name": "f", "arguments": {}}, {"name": "g", "arguments": {}}]
    assert [row["correct"] for row in grade(calls, calls[::-1], answer="tool").rows] == [True]
    assert [row["correct"] for row in grade(list(map(json.dumps, calls)), "g", answer="tool").rows] == [0, 1]
    assert [row["correct"] for row in grade(["a", "b"], ["a", "b"], answer="json").rows] == [True]
    assert [row["correct"] for row in grade(['["a"]', '["b"]'], ["b"], answer="json").rows] == [False, True]


def test_a_list_of_targets_is_the_accepted_answers(grade):
    assert grade(["Kettle", "urn", "red pot"], ["kettle", "urn"], answer="text").share_correct == 2 / 3
    result = grade(["The urn", "red urn"], ["kettle", "urn"], answer="span")
    assert (result.share_correct, result.overlap) == (0.5, pytest.approx(5 / 6))
    with pytest.raises(UserError, match="--answer text or span"):
        grade("A: 1", ["1", "2"])


def test_out_replaces_an_earlier_grading(grade, tmp_path):
    for reply in ("A: 3", "A: 3", "A: 4"):
        grade(reply, "4", out=tmp_path / "out.jsonl")
    assert [row["correct"] for _, row in read_jsonl(tmp_path / "out.jsonl")] == [True]


@pytest.mark.parametrize(
    "content",
    [b"notes", b"", b"\xff", b'{"reply": 1, "gold": 1}\n', b'{"extracted": "1", "correct": true}\n'],
)
def test_out_leaves_other_files_alone(grade, tmp_path, content):
    (tmp_path / "mine").write_bytes(content)
    with pytest.raises(UserError, match="Choose another --out"):
        grade("A: 4", "4", out=tmp_path / "mine")
    assert (tmp_path / "mine").read_bytes() == content


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_out_is_never_the_input(grade, tmp_path, link):
    graded, alias = tmp_path / "graded.jsonl", tmp_path / "alias.jsonl"
    grade("A: 4", "4", out=graded)
    getattr(alias, link)(graded)
    for out in (graded, alias, tmp_path / "missing" / ".." / "graded.jsonl"):
        with pytest.raises(UserError, match="the file being graded"):
            sio.grade(graded, response="reply", target="gold", out=out)


@pytest.mark.parametrize(
    ("kind", "right", "wrong", "target"),
    [
        ("label", "Good.", "bad", ["good"]),
        ("verdict", "Both do. [[A=B]]", "[[B]]", "tie"),
        ("score", "Score: 8/10", "[[7]]", 8),
        ("ranking", "[2] > [1]", [1, 2], [0, 1]),
        ("span", "urn", "pot", {"aliases": ["kettle", "urn"]}),
    ],
)
def test_every_kind(grade, kind, right, wrong, target):
    assert [row["correct"] for row in grade([right, wrong], target, answer=kind).rows] == [True, False]


def test_a_ranking_gets_its_ndcg(grade):
    assert grade([3, 1, 2], [0, 1, 0], answer="ranking").ndcg == 0.5


def test_labels_that_no_target_has(grade):
    assert grade("bad", "good", answer="label", labels="good,bad").rows[0]["extracted"] == "bad"


def test_a_column_of_aliases(tmp_path):
    file = write_rows(tmp_path / "in.jsonl", [{"reply": "urn", "gold": "kettle", "aliases": ["pot", "urn"]}])
    assert sio.grade(file, response="reply", target="gold,aliases", answer="span").share_correct == 1


@pytest.mark.slow
def test_sentences_are_graded_by_meaning(tmp_path):
    replies = ["That novel was written by Jane Austen.", "It is by Charles Dickens."]
    file = write_rows(
        tmp_path / "in.jsonl", [{"asked": "Who wrote Emma?", "reply": replies, "gold": "Austen"}]
    )
    grading = sio.grade(file, response="reply", target="gold", question="asked", answer="meaning")
    assert [row["correct"] for row in grading.rows] == [True, False]
