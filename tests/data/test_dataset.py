"""Inference, labels and splits."""

import subprocess
import sys

import pytest

from sio import Task, UserError
from sio.data.dataset import load_task, load_tasks
from sio.data.task_files import build_task
from sio.prompts.question import Question, sample, split_of
from sio.support.progress import log

from conftest import review_rows, write_rows

SPLITS = ("demonstration", "train", "validation", "test")


@pytest.fixture
def load(tmp_path):
    return lambda rows, **fields: load_task(
        Task(data=write_rows(tmp_path / "rows.jsonl", rows), **{"shots": 2} | fields)
    )


def everything(data):
    return [question for split in SPLITS for question in getattr(data, split)]


def targets(data):
    return {question.text: question.target for question in everything(data)}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (lambda n: {"idx": n, "sentence": f"s {n}", "label": n % 2}, (("sentence",), "label", "label")),
        (lambda n: {"Body": f"s {n}", "Team": "ab"[n % 2], "ticket_id": n}, (("Body",), "Team", "label")),
        (
            lambda n: {"text": f"s {n}", "label": n % 2, "label_text": "ab"[n % 2]},
            (("text",), "label_text", "label"),
        ),
        (lambda n: {"question": f"q {n}", "answer": f"So.\n#### {n}"}, (("question",), "answer", "math")),
        (
            lambda n: {"problem": f"q {n}", "solution": rf"\boxed{{{n}}}", "answer": n},
            (("problem",), "solution", "math"),
        ),
        (lambda n: {"question": f"q {n}", "answer": f"Town {n}"}, (("question",), "answer", "text")),
        (lambda n: {"input": f"q {n}", "output": {"a": n}}, (("input",), "output", "json")),
        (
            lambda n: {"instruction": "Do", "input": f"q {n}", "output": "ab"[n % 2]},
            (("instruction", "input"), "output", "label"),
        ),
        (
            lambda n: {
                "messages": [
                    {"role": "user", "content": f"q {n}"},
                    {"role": "assistant", "content": "ab"[n % 2]},
                ]
            },
            (("input",), "output", "label"),
        ),
    ],
)
def test_columns_and_answer_kind_are_inferred(load, row, expected):
    task = load([row(n) for n in range(60)]).task
    assert (task.input, task.target, task.answer) == expected
    assert task.kind == ("choice" if task.answer == "label" else "generation")


def test_ambiguity_lists_the_columns(load):
    rows = [{"text": f"s {n}", "coarse": n % 2, "fine": n % 5} for n in range(60)]
    with pytest.raises(UserError, match="--target: text, coarse, fine"):
        load(rows)
    assert load(rows, labels="a,b").task.target == "coarse"
    with pytest.raises(UserError, match="--input: first, second, label"):
        load([{"first": f"a {n}", "second": f"b {n}", "label": n % 2} for n in range(60)])


@pytest.mark.parametrize("values", [(0, 1), (1, 2), (-1, 1), ("0.0", "1.0"), ("NO", " yes")])
def test_labels_name_the_values(load, values):
    data = load([{"text": f"s {n}", "label": values[n % 2]} for n in range(60)], labels="no,yes")
    assert targets(data) == {f"s {n}": ["no", "yes"][n % 2] for n in range(60)}


def test_a_value_outside_the_labels_names_its_row(load):
    odd = [{"text": f"x {n}", "label": "meh"} for n in range(20)]
    data = load([*review_rows(), odd[0]], labels="good,bad")
    assert len(everything(data)) == 200 and "line 201: 'meh' is not among the labels" in data.warnings[0]
    with pytest.raises(UserError, match=r"rows\.jsonl, line 201: 'meh' is not among the labels.*20 of 220"):
        load([*review_rows(), *odd], labels="good,bad")


def test_withheld_test_labels_are_no_targets(load, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", [{"text": "held out", "label": -1}])
    data = load([{"text": f"s {n}", "label": n % 2} for n in range(60)], labels="no,yes", test_data=test)
    assert [question.target for question in data.test] == [None]


def test_splits_hold_when_the_file_grows_or_is_reordered(load):
    small, large = load(review_rows(100)), load(review_rows(300)[::-1], shots=5)
    for split in SPLITS:
        assert set() < set(getattr(small, split)) < set(getattr(large, split))


def test_the_split_of_a_text_never_changes():
    assert "".join(split_of(Question(f"question {n}"))[:2] for n in range(8)) == "trtrdetrtrtrtrtr"


def test_respelled_and_test_questions_are_in_one_split_only(load, tmp_path):
    rows = review_rows(100)
    respelled = [{"text": "  " + row["text"].upper(), "label": row["label"]} for row in rows]
    data = load(rows + respelled, test_data=write_rows(tmp_path / "test.jsonl", respelled[:30]))
    assert len(data.test) == 30
    assert len(everything(data)) == len({question.key for question in everything(data)}) == 100


def test_one_tasks_test_questions_are_kept_out_of_another(reviews, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", review_rows(50))
    first, second = load_tasks([Task(name="a", data=reviews, test_data=test), Task(name="b", data=reviews)])
    assert not set(first.test) & {*second.train, *second.validation, *second.demonstration}


def test_a_sample_is_seeded_nested_and_spread_over_a_sorted_file():
    questions = [Question(f"q {n}") for n in range(1000)]
    assert sample(questions, 10, 0) == sample(questions[::-1], 50, 0)[:10] != sample(questions, 10, 1)
    assert max(map(questions.index, sample(questions, 10, 0))) > 500


def test_a_file_with_no_header_keeps_its_first_row(tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"{row['text']},{row['label']}\n" for row in review_rows()))
    data = load_task(Task(data=tmp_path / "a.csv"))
    assert targets(data) == {row["text"]: row["label"] for row in review_rows()}
    assert "no header" in data.warnings[0]


@pytest.mark.parametrize(
    ("values", "labels", "expected"),
    [
        ((1, 3), "a,b,c", "ac"),
        ((2, 3), "a,b,c", "bc"),
        ((0, 2), "a,b,c", "ac"),
        ((1, 2), "1=a,2=b,3=c", "ab"),
        ((1, 2), "0=a,1=b,2=c", "bc"),
        ((1, 5), "5=a,1=b", "ba"),
    ],
)
def test_a_label_does_not_shift_when_a_file_lacks_one(load, values, labels, expected):
    rows = [{"text": f"s {n}", "label": values[n % 2]} for n in range(60)]
    data = load(rows, labels=labels)
    assert targets(data) == targets(load_task(data.task)) == {f"s {n}": expected[n % 2] for n in range(60)}


def test_labels_that_could_count_from_0_or_1_are_refused(load):
    with pytest.raises(UserError, match="--labels 1=a,2=b,3=c"):
        load([{"text": f"s {n}", "label": 1 + n % 2} for n in range(60)], labels="a,b,c")


@pytest.mark.parametrize(
    ("value", "kept"), [("refund", True), ("biling", False), ("ask the team lead about it", False)]
)
def test_a_rare_label_is_kept_and_a_stray_one_is_not(load, value, kept):
    rows = [{"text": f"s {n}", "label": ["billing", "shipping"][n % 2]} for n in range(60)]
    data = load([*rows, {"text": "odd", "label": value}])
    assert (value in data.task.labels) == kept and "line 61" in data.warnings[0]


def test_many_numbered_classes_are_labels(load):
    assert len(load([{"text": f"s {n}", "label": n % 50} for n in range(200)]).task.labels) == 50


def test_a_broken_line_is_left_out_unless_it_is_a_fixed_demonstration(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", review_rows(30))
    path.write_text(path.read_text() + '{"text": "cut sh')
    data = load_task(Task(data=path, shots=2))
    assert len(everything(data)) == 30 and "1 of 31. a.jsonl, line 31 is not valid JSON" in data.warnings[0]
    with pytest.raises(UserError, match="line 31 is not valid JSON"):
        load_task(Task(data=path, demos=path))


def test_too_many_fixed_demonstrations(load, tmp_path):
    with pytest.raises(UserError, match="limit of 1024 demonstrations"):
        load(review_rows(), demos=write_rows(tmp_path / "demos.jsonl", review_rows(1025)))


def test_how_the_data_was_read_is_announced(load, monkeypatch):
    logged = []
    for level in ("info", "warning"):
        monkeypatch.setattr(log, level, logged.append)
    load(
        [{"id": n, "text": f"s {n}", "title": f"On {n}", "label": "aab"[n % 3]} for n in range(60)]
    ).announce()
    assert "labels a (40), b (20)\nRows: 60 in rows.jsonl\nColumns used: text, label\n" in logged[0]
    assert "Columns not used: id, title\n" in logged[0] and "not shown the text in title" in logged[1]


def test_chat_rows_bring_their_system_text(load):
    def rows(system):
        turns = [
            zip(("system", "user", "assistant"), (system(n), f"q {n}", "ab"[n % 2]), strict=True)
            for n in range(60)
        ]
        return [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]

    assert load(rows(lambda n: "Be brief.")).task.system == "Be brief."
    data = load(rows(str))
    assert data.task.system is None and all(q.text == f"q {q.system}" for q in everything(data))


def test_half_a_character_names_its_row(load):
    data = load([{"text": "cut \ud83d", "label": "good"}, *review_rows()])
    assert len(everything(data)) == 200 and "line 1 holds half a character" in data.warnings[0]


def test_too_few_rows(load):
    with pytest.raises(UserError, match="Too few rows for 2 shots"):
        load(review_rows(3), labels="good,bad")
    with pytest.raises(UserError, match=r"No row of rows\.jsonl has a target"):
        load([{"text": row["text"]} for row in review_rows()])


def test_a_task_file_with_a_template_and_a_path_of_its_own(tmp_path):
    write_rows(
        tmp_path / "pairs.jsonl", [{"a": f"{{{{ {n} }}}}", "b": "x", "label": n % 2} for n in range(60)]
    )
    (tmp_path / "pairs.toml").write_text('data = "pairs.jsonl"\ntemplate = "{{ a }} => {{ b }}"\nshots = 2')
    assert "{{ 7 }} => x" in targets(load_task(build_task(tmp_path / "pairs.toml", Task())))


@pytest.mark.parametrize("template", ["{{ nothing }}", "{{ text.__class__.__mro__ }}", "{{ text"])
def test_templates_are_strict_and_sandboxed(load, template):
    with pytest.raises(UserError, match="template"):
        load(review_rows(), template=template)


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{% set s = namespace(x=text) %}{% for _ in range(30) %}{% set s.x = s.x ~ s.x %}{% endfor %}",
        "{{ text * 10**8 }}",
        "{{ 9 ** (9 ** 7) }}",
        "{{ text | center(10**9) }}",
        "{{ text.ljust(10**9) }}",
        "{{ '%0999999999d' % 1 }}",
        "{{ '{:>999999999}'.format(1) }}",
        "{{ ('a' * 30000).replace('a', 'b' * 30000) }}",
        "{{ range(30000) | join('b' * 30000) }}",
    ],
)
def test_a_templates_work_is_limited(load, template):
    with pytest.raises(UserError, match=r"template .* over the limit"):
        load(review_rows(), template=template)


def test_a_template_has_jinjas_loops_filters_and_methods(load):
    template = (
        "{% for a, b in [(1, 'x'), (2, 'y')] %}{{ loop.index ~ b * a }}{{ ',' if not loop.last }}"
        "{% endfor %} "
        "{{ text.split() | map('upper') | join('-') }} {{ '%s:{}'.format(2 ** 3) % 'n' }} "
        "{{ [text] | tojson }}"
    )
    (question,) = everything(load([{"text": "a b"}], template=template, shots=0))
    assert question.text == '1x,2yy A-B n:8 ["a b"]'


@pytest.mark.slow
def test_tasks_and_the_command_line_import_no_torch():
    code = "import sys, sio.cli, sio.prompts.drawing, sio.commands.grade; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("column", "rows_per_label"), [("label", 2), ("label", 5), ("team", 3)])
def test_too_many_labels_never_pass_for_free_text(load, column, rows_per_label):
    def rows(label_count):
        count = label_count * rows_per_label
        return [{"text": f"ticket {n}", column: f"queue_{n % label_count}"} for n in range(count)]

    assert load(rows(200)).task.kind == "choice"
    with pytest.raises(UserError, match=r"201 labels, and at most 200 .* --labels .* --kind generation"):
        load(rows(201))
    assert load(rows(201), kind="generation").task.answer == "text"
    assert load(rows(201), labels=[f"queue_{n}" for n in range(201)]).task.kind == "choice"


def test_many_short_answers_of_which_some_recur_are_free_text(load):
    answers = ["yes", "no"] * 300 + [f"Town {n}" for n in range(300)]
    rows = [{"question": f"q {n}", "answer": answer} for n, answer in enumerate(answers)]
    assert load(rows).task.answer == "text"


def test_the_data_records_whether_the_answer_kind_was_inferred(load):
    assert load(review_rows()).answer_was_inferred
    assert not load(review_rows(), answer="label").answer_was_inferred
