"""A task's rows as questions, in four disjoint splits."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sio.answers.kinds import AnswerKind, LabelKind, make_answer_kind
from sio.data.class_proportions import proportions_by_label
from sio.data.formats import ReadOptions
from sio.data.in_memory import is_in_memory
from sio.data.invalid_rows import first_few
from sio.data.prompt.reading import demonstrations, doubts
from sio.data.questions.columns import is_named_as_target, varies_like_prose
from sio.data.questions.inference import infer, target_cells
from sio.data.questions.reading import QuestionReader
from sio.data.questions.templates import names_in
from sio.data.sources import DataSource, read_demonstrations, read_source
from sio.data.tables import Table
from sio.data.task import IN_PROMPT, MAX_SHOTS, Task
from sio.prompts.drawing import Seen, distinct_variants, draw_demonstrations
from sio.prompts.question import Question, split_of
from sio.prompts.variant import Variant
from sio.support import functions
from sio.support.errors import UserError
from sio.support.files import bulk_reading
from sio.support.progress import log
from sio.support.seeds import digest


@dataclass(frozen=True)
class TaskData:
    task: Task
    """With nothing left to infer."""
    answer_kind: AnswerKind
    demonstration: list[Question]
    train: list[Question]
    validation: list[Question]
    test: list[Question]
    warnings: list[str]
    notes: Sequence[str] = ()
    """How the files were read: their rows, and whatever was not used."""
    answer_was_inferred: bool = False
    """Whether the answer kind was inferred, and not stated by the user."""

    @cached_property
    def strata(self) -> list[list[Question]]:
        """The demonstrations by label, in an order that the file's own does not affect."""
        strata: dict[str | None, list[Question]] = {}
        for question in sorted(self.demonstration, key=lambda question: question.key):
            strata.setdefault(question.target if self.task.labels else None, []).append(question)
        return list(strata.values())

    def answer_kind_for(self, question: Question) -> AnswerKind:
        """Its labels are the question's possible answers."""
        if not question.positions:
            return LabelKind(question.options) if question.options else self.answer_kind
        shared = [label for label in self.task.labels or () if label not in (self.task.positions or ())]
        labels = (*question.positions, *shared)
        rule = make_answer_kind(self.task.answer or "label", labels)
        rule.labels = labels  # a user's function is made without them
        return rule

    def variants(
        self, question: Question, count: int, draw: object, as_seen: Callable[[Variant], Seen]
    ) -> dict[Seen, Variant]:
        """`draw` seeds the demonstrations and their orders: questions that share it share their prefixes."""
        first = Variant.of(self.task.frame, self.shown(draw), question)
        return distinct_variants(first, self.task.noise, count, draw, as_seen)

    def shown(self, draw: object) -> list[Question]:
        return (
            self.demonstration if self.task.demos else draw_demonstrations(self.strata, self.task.shots, draw)
        )

    def fingerprint(self) -> str:
        splits = (self.demonstration, self.train, self.validation, self.test)
        rows = [sorted(map(_identity, split)) for split in splits]
        return digest(rows, *functions.fingerprint(self.task.functions))

    def announce(self) -> None:
        """Says how the data was read, so that a misreading is seen before any time is spent."""
        task = self.task
        counts = Counter(q.target for q in (*self.demonstration, *self.train, *self.validation, *self.test))
        labels = first_few([f"{label} ({counts[label]})" for label in task.labels or ()], ", ", 20)
        parts = {
            "input": "from the template" if task.template is not None else ", ".join(task.input or ()),
            "prompt from": task.prompt and task.prompt.name,
            "options in": ", ".join(task.choices or ()),
            "items in": ", ".join(task.reorder or ()),
            "right item in": task.right_item,
            "clusters by": task.cluster,
            "target": task.target or "none",
            "labels": labels,
            "answers read as": None if task.answer == "label" else task.answer,
            "questions with several accepted answers:": sum(bool(q.accepted) for q in self.train + self.test),
            "questions with no target:": task.target and counts[None],
        }
        lines = [
            f"{task.name}: {task.kind} task; " + "; ".join(f"{k} {v}" for k, v in parts.items() if v),
            *self.notes,
            *(task.prompt.notes if task.prompt else ()),
            f"Splits: {len(self.demonstration)} demonstration, {len(self.train)} train, "
            f"{len(self.validation)} validation, {len(self.test)} test",
        ]
        log.info("\n".join(lines))
        for warning in self.warnings:
            log.warning(warning)


@bulk_reading()
def load_task(task: Task, rows: Sequence[Table] | None = None) -> TaskData:
    """`rows`, if given, stand for its data."""
    if task.data is None and task.test_data is None:
        raise UserError("Say what to run on: --data FILE, or --task NAME.")
    if task.data is None and task.demos is None and task.shots:
        raise UserError("Say where the demonstrations come from: --data FILE or --demos FILE. Or --shots 0.")
    source = _read(task) if rows is None else DataSource(rows)
    fixed = _read_demonstrations(task)
    main, test, unread = source.main, source.test, [*source.unread, *(table.name for table in source.spare)]
    asked, task, warnings = task, infer(task, [*fixed, *main, *test]), []
    if _has_targets(task, source.spare) and not _has_targets(task, test):
        warnings.append(f"{_names(test)} has no targets, so {_names(source.spare)} is tested on.")
        test, unread = source.spare, [*source.unread, *(table.name for table in test)]
        task = infer(asked, [*fixed, *main, *test])
    tables = [*fixed, *main, *test]
    rule = make_answer_kind(task.answer or "text", task.labels or ())
    reader = QuestionReader(task, rule, tables)

    written = demonstrations(task, rule)
    reader.seen |= {question.key: question.target for question in written}
    splits = {
        "demonstration": [*_answered(reader, fixed), *written],
        "test": reader.questions(test),
        "train": [],
        "validation": [],
    }
    tested = {question.cluster for question in splits["test"]} - {None}
    needless = {"test": test, "demonstration": task.demos or task.prompt or (task.reorder and not task.shots)}
    for question in reader.questions(main):
        split = split_of(question)
        if question.cluster in tested:
            reader.left_out["of a cluster that is tested on"].append(question.place)
        elif needless.get(split) or (split == "demonstration" and question.target is None):
            splits["train"].append(question)
        else:
            splits[split].append(question)
    warnings += [note for table in tables for note in table.notes] + reader.warnings()
    warnings += doubts(asked, task, tables)
    if not asked.labels and not task.positions:
        warnings += _lone_labels(task, [question for split in splits.values() for question in split])
    if not asked.input and task.input and not task.reorder:
        warnings += _lost_text(tables[0], reader)

    pool = len(splits["demonstration"])
    if task.shots and not task.demos and not any(q.target for split in splits.values() for q in split):
        raise UserError(
            f"No row of {tables[0].name} has a target (its columns: {', '.join(tables[0].columns)}), so none "
            "can be a demonstration. Name the column with --target, or give --demos FILE."
        )
    if not task.demos and pool < task.shots:
        raise UserError(
            f"Too few rows for {task.shots} shots: a fifth of the rows with a target are set aside as "
            f"demonstrations, and that is {pool} here. Lower --shots, add rows, or give --demos FILE."
        )
    task = _finished(task.replace(shots=pool if fixed else task.shots), reader)
    return TaskData(task, rule, warnings=warnings, notes=_notes(tables, unread, reader), **splits)


def load_prompt(task: Task, rows: Sequence[Table]) -> TaskData:
    """A task that draws no demonstrations, without its questions. `rows` serve only to infer it."""
    fixed = _read_demonstrations(task)
    asked, task = task, infer(task, tables := [*fixed, *rows])
    rule = make_answer_kind(task.answer or "text", task.labels or ())
    reader = QuestionReader(task, rule, tables)
    shown = [*_answered(reader, fixed), *demonstrations(task, rule)]
    warnings = [note for table in fixed for note in table.notes] + doubts(asked, task, tables)
    for table in rows if task.input and not (asked.input or task.reorder) else ():
        reader.columns(table)
        warnings += _lost_text(table, reader)
    return TaskData(_finished(task.replace(shots=len(shown)), reader), rule, shown, [], [], [], warnings)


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


def read_options_for(task: Task) -> ReadOptions:
    as_written = names_in(task.template or "") | set(task.reorder or ())
    as_written -= {"input", "prompt"}  # a conversation's last question keeps these names
    return ReadOptions(
        task.encoding or "utf-8",
        task.sheet,
        named=as_written | set(task.columns),
        as_written=as_written,
        alternating_lines=task.answer == "math",
        keeps_odd_rows=True,
    )


def _read(task: Task) -> DataSource:
    reading = read_options_for(task)
    source = read_source(task.data, reading) if task.data else DataSource()
    if task.test_data is not None:
        own = read_source(task.test_data, reading, "test_data")
        passed_over = [table.name for table in (*source.test, *source.spare, *(own.main if own.test else ()))]
        source = DataSource(
            source.main, own.test or own.main, own.spare, [*source.unread, *own.unread, *passed_over]
        )
    return source


def _read_demonstrations(task: Task) -> list[Table]:
    named = task.demos != IN_PROMPT and task.demos
    fixed = [read_demonstrations(named, read_options_for(task))] if named else []
    if fixed and len(fixed[0].rows) > MAX_SHOTS:
        raise UserError(
            f"{fixed[0].name} is over the limit of {MAX_SHOTS} demonstrations. Give it as --data."
        )
    return fixed


def _answered(reader: QuestionReader, fixed: Sequence[Table]) -> list[Question]:
    questions = reader.questions(fixed, fixed=True)
    if unanswered := [question for question in questions if question.target is None]:
        raise UserError(f"{unanswered[0].place} has no target, and every demonstration needs one.")
    return questions


def _finished(task: Task, reader: QuestionReader) -> Task:
    task = task.replace(name=task.name or _name(task.data or task.test_data or ""))
    if task.class_mix is not None:
        proportions_by_label(task.class_mix, task.labels or ())  # refuses a mix of other labels
    if task.instruction is None:
        return task.replace(instruction="" if reader.has_tools else task.default_instruction)
    return task


def _has_targets(task: Task, tables: Sequence[Table]) -> bool:
    return any(cell not in ("", "-1") for table in tables for cell in target_cells(task, table))


def _names(tables: Sequence[Table]) -> str:
    return first_few([table.name for table in tables], ", ")


def _notes(tables: Sequence[Table], unread: Sequence[str], reader: QuestionReader) -> list[str]:
    rows = [f"{len(table.rows) + len(table.odd)} in {table.name}" for table in tables]
    columns = dict.fromkeys(column for table in tables for column in table.columns)
    notes = {
        "Rows": rows + [f"{reader.repeats} repeated, and kept once"] * bool(reader.repeats),
        "Files not used": list(unread),
        "Columns used": [column for column in columns if column in reader.used],
        "Columns not used": [column for column in columns if column not in reader.used],
    }
    return [f"{what}: {first_few(names, ', ', 100)}" for what, names in notes.items() if names]


def _lone_labels(task: Task, questions: Sequence[Question]) -> list[str]:
    counts = Counter(question.target for question in questions)
    lone = [f"{q.target!r} at {q.place}" for q in questions if counts[q.target] == 1 and q.target]
    if not lone or not task.labels or len(questions) - counts[None] < 5 * len(task.labels):
        return []
    return [f"These labels have one row each, and may be slips: {first_few(lone)}."]


def _lost_text(table: Table, reader: QuestionReader) -> list[str]:
    unused = [column for column in table.columns if column not in reader.used]
    lost = [c for c in unused if not is_named_as_target(c) and varies_like_prose(table.texts(c))]
    return [f"The model is not shown the text in {', '.join(lost)}. To show it, use --input."] * bool(lost)


def _identity(question: Question) -> tuple[str, ...]:
    """Stored runs hold a digest of it, so what most questions lack adds nothing to theirs."""
    more = (question.tools, question.system, question.history, question.accepted, question.right_item)
    rest = [repr(more)] if question.items or any(more) else []
    return question.text, question.solution or "", *rest


def _name(source: str) -> str:
    path = Path("rows" if is_in_memory(source) else source)
    stem = Path(path.name.removesuffix(".gz")).stem
    return path.parent.name if stem in ("train", "test", "validation", "data") else stem
