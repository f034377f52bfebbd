"""A task's rows as questions, in four disjoint splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sio.errors import UserError
from sio.progress import log
from sio.seeds import digest
from sio.tasks.answers import RULES, Rule
from sio.tasks.inference import counterpart, infer
from sio.tasks.labels import as_integer, name_values
from sio.tasks.questions import Question, split_of
from sio.tasks.sources import read_source
from sio.tasks.spec import Task
from sio.tasks.tables import READERS, SYSTEM_TURN, Row, Table, cell_text, read_alternating_lines, read_table


@dataclass(frozen=True)
class TaskData:
    task: Task
    """With nothing left to infer."""
    rule: Rule
    demonstration: list[Question]
    train: list[Question]
    validation: list[Question]
    test: list[Question]
    warnings: list[str]

    @cached_property
    def strata(self) -> list[list[Question]]:
        """The demonstrations by label, in an order that the file's own does not affect."""
        strata: dict[str | None, list[Question]] = {}
        for question in sorted(self.demonstration, key=lambda question: question.key):
            strata.setdefault(question.target if self.task.labels else None, []).append(question)
        return list(strata.values())

    def fingerprint(self) -> str:
        splits = (self.demonstration, self.train, self.validation, self.test)
        return digest([sorted((q.text, q.solution or "") for q in split) for split in splits])

    def announce(self) -> None:
        """Says what was inferred, so that a wrong guess is seen before any time is spent."""
        task = self.task
        labels = task.labels or ()
        shown = ", ".join(labels[:8]) + (f", ... ({len(labels)} in all)" if len(labels) > 8 else "")
        answers = f"labels {shown}" if labels else f"answers read as {task.answer}"
        log.info(
            f"{task.name}: {task.kind} task; input {', '.join(task.input or ['from the template'])}; "
            f"target {task.target or 'none'}; {answers}\n"
            f"Splits: {len(self.demonstration)} demonstration, {len(self.train)} train, "
            f"{len(self.validation)} validation, {len(self.test)} test"
        )
        for warning in self.warnings:
            log.warning(warning)


def load_task(task: Task) -> TaskData:
    if task.data is None and (task.test_data is None or task.demos is None):
        raise UserError("Say what to run on: --data FILE, or --task NAME.")
    readers = {**READERS, ".txt": read_alternating_lines} if task.answer == "math" else READERS
    main, test = read_source(task.data, readers) if task.data else ([], [])
    if task.test_data is not None:
        held_out = read_source(task.test_data, readers)
        test = held_out.test or held_out.main
    fixed = [read_table(Path(task.demos), readers)] if task.demos else []
    tables = [*fixed, *main, *test]
    task = infer(task, tables)
    rule = RULES[task.answer or "text"](task.labels or ())
    reader = _Reader(task, rule, tables)

    splits = {
        "demonstration": reader.questions(fixed),
        "test": reader.questions(test),
        "train": [],
        "validation": [],
    }
    if unanswered := [question for question in splits["demonstration"] if question.target is None]:
        raise UserError(f"{unanswered[0].place} has no target, and every demonstration needs one.")
    for question in reader.questions(main):
        split = split_of(question)
        given_apart = (split == "test" and test) or (
            split == "demonstration" and (fixed or not question.target)
        )
        splits["train" if given_apart else split].append(question)

    pool = len(splits["demonstration"])
    if not fixed and pool < task.shots:
        raise UserError(
            f"Too few rows for {task.shots} shots: a fifth of the rows with a target are set aside as "
            f"demonstrations, and that is {pool} here. Lower --shots, add rows, or give --demos FILE."
        )
    task = task.replace(
        name=task.name or _name(task.data or task.test_data or ""),
        shots=pool if fixed else task.shots,
        instruction=rule.instruction() if task.instruction is None else task.instruction,
        system=_shared_system_text(tables[0]) if task.system is None else task.system,
    )
    return TaskData(task, rule, warnings=reader.warnings(), **splits)


def load_tasks(tasks: Sequence[Task]) -> list[TaskData]:
    """Several tasks, where no question that one of them holds out is used by another."""
    loaded = [load_task(task) for task in tasks]
    names = [data.task.name for data in loaded]
    if len(set(names)) < len(names):
        raise UserError(f"Two tasks share a name ({', '.join(map(str, names))}). Give each its own `name`.")
    tested = {question.key for data in loaded for question in data.test}
    return [
        replace(
            data,
            train=[q for q in data.train if q.key not in tested],
            validation=[q for q in data.validation if q.key not in tested],
            demonstration=[q for q in data.demonstration if q.key not in tested or data.task.demos],
        )
        for data in loaded
    ]


class _Reader:
    """Turns rows into questions. A text that was read before is not read again, so splits stay disjoint."""

    def __init__(self, task: Task, rule: Rule, tables: Sequence[Table]) -> None:
        self.task, self.rule = task, rule
        self.seen: dict[str, str | None] = {}
        self.conflicts: list[str] = []
        self.blank: list[str] = []
        self.unreadable: list[str] = []
        self.tolerated = sum(len(table.rows) for table in tables) // 1000
        values = {value for table in tables for value in self._targets(table) if value}
        self.names = name_values(values, task.labels) if task.answer == "label" and task.labels else None

    def questions(self, tables: Sequence[Table]) -> list[Question]:
        questions = []
        for table in tables:
            render = self._renderer(table)
            for row, cell in zip(table.rows, self._targets(table), strict=True):
                target, solution = self._gold(row, cell)
                question = Question(render(row), target, solution, row.place)
                if not question.text:
                    self.blank.append(row.place)
                elif question.key not in self.seen:
                    self.seen[question.key] = target
                    questions.append(question)
                elif None not in (target, earlier := self.seen[question.key]) and target != earlier:
                    self.conflicts.append(row.place)
        return questions

    def warnings(self) -> list[str]:
        warnings = [f"{problem} It is used without a target." for problem in self.unreadable[:3]]
        if self.blank:
            warnings.append(
                f"Rows with no input were left out: {len(self.blank)}, the first at {self.blank[0]}."
            )
        if self.conflicts:
            warnings.append(
                f"Rows that repeat a question with another target were left out: {len(self.conflicts)}, "
                f"the first at {self.conflicts[0]}."
            )
        labels = self.task.labels or ()
        if self.names and (unused := [label for label in labels if label not in self.names.values()]):
            warnings.append(f"No row has these labels: {', '.join(unused)}.")
        if labels and all(as_integer(label) is not None for label in labels):
            warnings.append(
                "The labels are bare integers. Name them with --labels, so the model can read them."
            )
        return warnings

    def _targets(self, table: Table) -> list[str]:
        column = counterpart(table, self.task.target) if self.task.target else None
        return table.texts(column) if column else [""] * len(table.rows)

    def _gold(self, row: Row, cell: str) -> tuple[str | None, str | None]:
        if not cell:
            return None, None
        if self.names is None:
            if (gold := self.rule.gold(cell)) is not None:
                return gold
            # A stray one is a flaw in the data (MATH has empty boxes). More mean the wrong rule or column.
            self.unreadable.append(
                f"{row.place}: the '{self.task.answer}' rule finds no answer in {cell[-60:]!r}."
            )
            if len(self.unreadable) > self.tolerated:
                raise UserError(self.unreadable[0])
            return None, None
        if cell not in self.names:
            raise UserError(
                f"{row.place}: {cell[:60]!r} is not among the labels ({', '.join(self.rule.labels)})."
            )
        return self.names[cell], self.names[cell]

    def _renderer(self, table: Table) -> Callable[[Row], str]:
        if self.task.template is not None:
            return _template_renderer(self.task.template)
        columns = {name: counterpart(table, name) or table.column(name) for name in self.task.input or ()}

        def render(row: Row) -> str:
            texts = {
                name: text for name, column in columns.items() if (text := cell_text(row.cells.get(column)))
            }
            return "\n".join(f"{name}: {text}" if len(columns) > 1 else text for name, text in texts.items())

        return render


def _template_renderer(source: str) -> Callable[[Row], str]:
    try:
        template = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=cell_text).from_string(
            source
        )
    except TemplateError as error:
        raise UserError(f"The task's template is not valid Jinja: {error}.") from None

    def render(row: Row) -> str:
        try:
            return template.render({"row": row.cells} | row.cells).strip()
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise UserError(
                f"The task's template failed on {row.place}: {error}. Its columns: {', '.join(row.cells)}."
            ) from None

    return render


def _shared_system_text(table: Table) -> str | None:
    texts = set(table.texts(column)) if (column := table.find(SYSTEM_TURN)) else {""}
    if len(texts) > 1:
        raise UserError(
            f"The rows of {table.name} have different system texts, and a task has one. Set `system` in a "
            "task file, and put what varies in its template."
        )
    return texts.pop() or None


def _name(source: str) -> str:
    path = Path(source)
    return path.parent.name if path.stem in ("train", "test", "validation", "data") else path.stem
