"""`sio grade` grades responses from anywhere, just as rewards and evaluations would."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from sio.answers.kinds import ANSWER_KINDS, AnswerKind, Grade, RankingKind, make_answer_kind
from sio.data.formats import ReadOptions, read_table
from sio.data.questions.targets import listed_answers
from sio.data.tables import Row, Table, cell_text, parse_cell
from sio.data.task import Task
from sio.support.errors import UserError
from sio.support.files import read_jsonl, user_path, write_jsonl
from sio.support.functions import function_name, is_function

_FORMATS_WITHOUT_LISTS = (".csv", ".tsv", ".xlsx")
_KINDS_WITH_ALIASES = ("text", "span", "meaning", "math", "label", "verdict")
_PAIRWISE_LABELS = ("A", "B", "tie")
_QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class Grading:
    """The result of `sio.grade`."""

    share_correct: float
    unparsable: int
    """How many responses gave no answer."""
    checker_failures: int
    """How many answers the math checker could not decide. They count as wrong."""
    rows: Sequence[dict[str, Any]] = field(repr=False)
    """A row for each response: the file's cells, with `extracted` and `correct`."""
    overlap: float | None = None
    """The mean token F1 of spans."""
    ndcg: float | None = None
    """The mean nDCG@10 of rankings."""


@dataclass(frozen=True)
class _GradedResponse:
    row: Row
    cells: dict[str, Any]
    """The row's cells, with this one response in place of a list of them."""
    targets: Sequence[str]
    grade: Grade


class _Column:
    """A column, or with a dotted name a field of the objects in it."""

    def __init__(self, table: Table, name: str, holds_only_text: bool) -> None:
        column, *self._fields = [name] if table.find(name) else name.split(".")
        self.name = table.column(column)
        self._holds_only_text = holds_only_text

    def read(self, row: Row) -> Any:
        value = row.cells.get(self.name)
        for key in self._fields:
            if not isinstance(value, dict) or key not in value:
                raise UserError(f"{row.place} has no '{'.'.join([self.name, *self._fields])}'.")
            value = value[key]
        spells_out_a_list = isinstance(value, str) and value.startswith(("['", '["', "[['", '[["'))
        return parse_cell(value) if self._holds_only_text and spells_out_a_list else value

    def replaced(self, row: Row, value: Any) -> dict[str, Any]:
        """Returns the row's cells, with another value in this column."""
        return _with_value(row.cells, [self.name, *self._fields], value)


def grade(
    file: str | Path,
    *,
    response: str,
    target: str,
    answer: str | Callable[..., str | None] = "math",
    labels: str | Sequence[str] | None = None,
    question: str | None = None,
    out: str | Path | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Grading:
    """Grades each response in a table against its target.

    Args:
        file: A table in any format that `sio` reads.
        response: The responses' column. A dotted name reaches into nested objects. A cell that lists several
            responses gives a row for each.
        target: The targets' column, whose cells may list accepted answers. Columns of aliases may follow it,
            after commas.
        answer: The kind of answer, such as `math`, `span`, `tool`, `ranking` or `meaning`, or a function from
            a response to its answer.
        labels: The labels of the `label` and `verdict` kinds. By default, they are the targets' values.
        question: The questions' column, which helps the `meaning` kind to tell what a response claims.
        out: A JSON Lines file for the graded rows. It may replace only an earlier grading of these columns.
        encoding: A text file's encoding, if it is not UTF-8.
        sheet: A workbook's sheet.

    Returns:
        The share of responses that are correct, and each graded row.

    Example:
        grading = sio.grade("solutions.jsonl", response="model.solution", target="answer")
        wrong = [row for row in grading.rows if not row["correct"]]
    """
    if answer not in ANSWER_KINDS and not is_function(answer):
        raise UserError(f"--answer is {', '.join(ANSWER_KINDS)} or file.py:function, not '{answer}'.")
    kind_name = function_name(answer) if is_function(answer) else str(answer)
    task = Task.of(encoding=encoding, labels=labels)  # checks both as the other commands do
    file = user_path(file)
    table = read_table(file, ReadOptions(encoding or "utf-8", sheet))

    holds_only_text = file.suffix.lower() in _FORMATS_WITHOUT_LISTS
    responses = _Column(table, response, holds_only_text)
    target_names = [target] if table.find(target) else target.split(",")
    targets = [_Column(table, name.strip(), holds_only_text) for name in target_names]
    questions = None if question is None else _Column(table, question, holds_only_text=False)
    if out is not None:
        out = user_path(out).resolve()
        _check_out(out, file, {responses.name, targets[0].name})

    target_texts = [_target_texts(row, targets, kind_name) for row in table.rows]
    all_texts = [text for texts in target_texts for text in texts]
    kind = make_answer_kind(kind_name, task.labels or _labels_in(all_texts, kind_name))
    spelled_out = dict(zip(all_texts, kind.read_targets(all_texts, target), strict=True))
    graded = []
    for row, texts in zip(table.rows, target_texts, strict=True):
        answers = _right_answers(row, [spelled_out[text] for text in texts], kind, kind_name)
        graded += _grade_row(row, responses, answers, kind, kind_name)
    if kind_name == "meaning":
        graded = _regrade_by_meaning(graded, questions)

    grading = _summarise(graded)
    if out is not None:
        write_jsonl(out, grading.rows)
    return grading


def _check_out(out: Path, file: Path, columns: set[str]) -> None:
    """Only an earlier grading of these columns may be replaced."""
    if not out.exists():
        return
    if out.samefile(file):
        raise UserError("--out is the file being graded. Choose another.")
    with suppress(UserError):
        rows = [row for _, row in read_jsonl(out)] if out.is_file() else []
        are_graded = all(isinstance(row, dict) and {"extracted", "correct"} <= set(row) for row in rows)
        if are_graded and columns <= set().union(*rows):
            return
    raise UserError(f"{out} exists, and is not sio's grading of these columns. Choose another --out.")


def _target_texts(row: Row, columns: Sequence[_Column], kind_name: str) -> list[str]:
    """Returns the row's target and then its aliases, as the file has them."""
    texts = []
    for column in columns:
        cell = column.read(row)
        may_list_aliases = kind_name in _KINDS_WITH_ALIASES and isinstance(cell, list | dict)
        aliases = listed_answers(cell) if may_list_aliases else None
        if kind_name == "math" and isinstance(cell, list) and len(cell) > 1:
            if any(isinstance(entry, str) for entry in cell):
                raise UserError(f"{row.place}: a list of accepted answers needs --answer text or span.")
            aliases = None  # [1, 2] is an interval
        texts += [cell_text(cell)] if aliases is None else aliases
    return [text for text in texts if text]


def _labels_in(targets: Sequence[str], kind_name: str) -> Sequence[str]:
    if kind_name == "verdict" and set(targets) <= set(_PAIRWISE_LABELS):
        return _PAIRWISE_LABELS
    return sorted(set(targets)) if kind_name in ("label", "verdict") else ()


def _right_answers(row: Row, texts: Sequence[str], kind: AnswerKind, kind_name: str) -> list[str]:
    answers = [gold[0] for gold in map(kind.gold, texts) if gold]
    if not answers:
        quoted = ", ".join(texts)[-_QUOTED_CHARACTERS:]
        raise UserError(f"{row.place}: the '{kind_name}' kind finds no answer in the target {quoted!r}.")
    return answers


def _grade_row(
    row: Row, responses: _Column, targets: Sequence[str], kind: AnswerKind, kind_name: str
) -> list[_GradedResponse]:
    def grade_one(response: Any, cells: dict[str, Any]) -> _GradedResponse:
        return _GradedResponse(
            row, cells, targets, kind.grade(cell_text(response), targets[0], accepted=targets[1:])
        )

    cell = responses.read(row)
    if not isinstance(cell, list) or _is_one_answer(cell, targets[0], kind, kind_name):
        return [grade_one(cell, row.cells)]
    return [
        grade_one(response, responses.replaced(row, response) | {"response_index": index})
        for index, response in enumerate(cell or [None])
    ]


def _is_one_answer(cell: list[Any], target: str, kind: AnswerKind, kind_name: str) -> bool:
    """A list is several responses, unless it is a list of calls, a ranking, or the JSON asked for."""
    if kind_name == "tool":
        return all(isinstance(entry, dict) for entry in cell)
    answers = (kind.extract(cell_text(entry)) or "" for entry in cell if isinstance(entry, str | list))
    if isinstance(kind, RankingKind):
        return all(len(kind.ranked_items(answer)) <= 1 for answer in answers)
    if kind_name == "json" and target.startswith("["):
        texts = [entry for entry in cell if isinstance(entry, str)]
        holds_json_lists = any((kind.extract(text) or "").startswith("[") for text in texts)
        return kind.extract(cell_text(cell)) == target or not holds_json_lists
    return False


def _regrade_by_meaning(
    graded: Sequence[_GradedResponse], questions: _Column | None
) -> list[_GradedResponse]:
    from sio.meaning import GradedText, LocalComparer  # loads a model, which no other kind needs

    texts = []
    for response in graded:
        question = cell_text(questions.read(response.row)) if questions else ""
        texts.append(GradedText(question, response.grade.answer or "", response.targets))
    return [
        replace(response, grade=response.grade._replace(correct=is_correct))
        for response, is_correct in zip(graded, LocalComparer().is_correct(texts), strict=True)
    ]


def _summarise(graded: Sequence[_GradedResponse]) -> Grading:
    grades = [response.grade for response in graded]
    overlaps = [grade.overlap for grade in grades if grade.overlap is not None]
    ndcgs = [grade.ndcg for grade in grades if grade.ndcg is not None]
    return Grading(
        share_correct=fmean(grade.correct for grade in grades),
        unparsable=sum(grade.answer is None for grade in grades),
        checker_failures=sum(grade.checker_failed for grade in grades),
        rows=[_output_row(response) for response in graded],
        overlap=fmean(overlaps) if overlaps else None,
        ndcg=fmean(ndcgs) if ndcgs else None,
    )


def _output_row(response: _GradedResponse) -> dict[str, Any]:
    grade = response.grade
    row = response.cells | {"extracted": grade.answer, "correct": grade.correct}
    measures = {"overlap": grade.overlap, "ndcg": grade.ndcg}
    return row | {name: value for name, value in measures.items() if value is not None}


def _with_value(cells: dict[str, Any], path: Sequence[str], value: Any) -> dict[str, Any]:
    key, *rest = path
    return cells | {key: _with_value(cells[key], rest, value) if rest else value}
