"""Loads a task's rows as questions, and puts each in its split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sio.answers.kinds import make_answer_kind
from sio.data.class_proportions import proportions_by_label
from sio.data.formats import ReadOptions
from sio.data.invalid_rows import first_few
from sio.data.prompt.reading import demonstrations, prompt_warnings
from sio.data.questions.column_names import (
    is_named_as_model_output,
    is_named_as_target,
    names_in_message,
    templated_messages,
)
from sio.data.questions.columns import varies_like_prose
from sio.data.questions.inference import infer
from sio.data.questions.reading import QuestionReader
from sio.data.questions.target_column import target_cells
from sio.data.questions.templates import names_in
from sio.data.requests.loading import load_log, read_sample, split_log
from sio.data.sources import DataSource, default_name, read_demonstrations, read_source
from sio.data.tables import Table
from sio.data.task import IN_PROMPT, MAX_SHOTS, Task
from sio.data.task_data import TaskData
from sio.prompts.question import Question, split_of
from sio.support.errors import UserError
from sio.support.files import bulk_reading

_MAX_NAMES_SHOWN = 100
_MIN_ROWS_PER_LABEL = 5
"""With fewer rows than this for each label, a label that occurs once is no surprise."""


@bulk_reading()
def load_task(task: Task, rows: Sequence[Table] | None = None) -> TaskData:
    """Reads a task's data, infers what the task leaves out, and splits its questions.

    `rows`, if given, take the place of the task's data.
    """
    if task.requests:
        return split_log(load_log(task))
    if task.list:
        raise UserError("--list is for a log, with --requests. Name a file's list with --reorder COLUMN.")
    if task.data is None and task.test_data is None:
        raise UserError("Say what to run on: --data FILE, --requests LOG, or --task NAME.")
    if task.data is None and task.demos is None and task.shots:
        raise UserError(
            "Say where the demonstrations come from: --data FILE or --demos FILE. Or --shots 0. If the file "
            "holds whole requests, as a Batch file or a log does, give it as --requests."
        )
    source = _read_data(task) if rows is None else DataSource(rows)
    demo_tables = _read_demo_tables(task)
    stated = task
    task = infer(stated, [*demo_tables, *source.main, *source.test])

    warnings = []
    test_tables = source.test
    unused_tables = source.spare
    if _has_targets(task, source.spare) and not _has_targets(task, source.test):
        warnings.append(f"{_names(source.test)} has no targets, so {_names(source.spare)} is tested on.")
        test_tables = source.spare
        unused_tables = source.test
        task = infer(stated, [*demo_tables, *source.main, *test_tables])
    tables = [*demo_tables, *source.main, *test_tables]

    answer_kind = make_answer_kind(task.answer or "text", task.labels or ())
    reader = QuestionReader(task, answer_kind, tables)
    splits = _read_splits(reader, demo_tables, source.main, test_tables)
    questions = [question for split in splits.values() for question in split]
    warnings += [note for table in tables for note in table.notes]
    warnings += reader.warnings()
    warnings += prompt_warnings(stated, task, tables)
    if not stated.labels and not task.positions:
        warnings += _rare_label_warnings(task, questions)
    warnings += _unshown_text_warnings(stated, reader, tables[0])

    if not task.demos:
        _check_enough_demonstrations(task, tables[0], questions, len(splits["demonstration"]))
    shots = len(splits["demonstration"]) if demo_tables else task.shots
    unused_files = [*source.unread, *(table.name for table in unused_tables)]
    return TaskData(
        _complete(task.replace(shots=shots), reader),
        answer_kind,
        demonstration=splits["demonstration"],
        train=splits["train"],
        validation=splits["validation"],
        test=splits["test"],
        warnings=warnings,
        notes=_notes(tables, unused_files, reader),
        answer_was_inferred=stated.answer is None,
    )


def reloaded(data: TaskData, task: Task) -> TaskData:
    """Loads the same questions under another kind of answer. A log is not read again."""
    return load_task(task) if data.log is None else read_sample(task, data.log)


def load_prompt(task: Task, rows: Sequence[Table]) -> TaskData:
    """Loads a task whose demonstrations are fixed, without its questions. `rows` serve only to infer it."""
    demo_tables = _read_demo_tables(task)
    tables = [*demo_tables, *rows]
    stated = task
    task = infer(stated, tables)
    answer_kind = make_answer_kind(task.answer or "text", task.labels or ())
    reader = QuestionReader(task, answer_kind, tables)
    shown = [*_read_fixed_demonstrations(reader, demo_tables), *demonstrations(task, answer_kind)]
    warnings = [note for table in demo_tables for note in table.notes]
    warnings += prompt_warnings(stated, task, tables)
    for table in rows:
        warnings += _unshown_text_warnings(stated, reader, table)
    return TaskData(
        _complete(task.replace(shots=len(shown)), reader),
        answer_kind,
        demonstration=shown,
        train=[],
        validation=[],
        test=[],
        warnings=warnings,
        answer_was_inferred=stated.answer is None,
    )


def load_tasks(tasks: Sequence[Task]) -> list[TaskData]:
    """Loads several tasks, so that none of them uses a question that another tests on."""
    loaded = [load_task(task) for task in tasks]
    names = [data.task.name for data in loaded]
    if len(set(names)) < len(names):
        raise UserError(f"Two tasks share a name ({', '.join(map(str, names))}). Give each its own `name`.")
    test_keys = {question.key for data in loaded for question in data.test}

    def untested(questions: list[Question]) -> list[Question]:
        return [question for question in questions if question.key not in test_keys]

    return [
        replace(
            data,
            train=untested(data.train),
            validation=untested(data.validation),
            demonstration=data.demonstration if data.task.demos else untested(data.demonstration),
        )
        for data in loaded
    ]


def read_options_for(task: Task) -> ReadOptions:
    """Returns how the task's files are read. Columns that it reorders or templates keep their shape."""
    as_written = names_in(task.template or "") | set(task.reorder or ())
    as_written = as_written.union(*map(names_in_message, templated_messages(task)))
    as_written -= {"input", "prompt"}  # a conversation's last question keeps these names
    return ReadOptions(
        task.encoding or "utf-8",
        task.sheet,
        named=as_written | set(task.columns),
        as_written=as_written,
        alternating_lines=task.answer == "math",
        allow_invalid_rows=True,
    )


def _read_data(task: Task) -> DataSource:
    options = read_options_for(task)
    source = read_source(task.data, options) if task.data else DataSource()
    if task.test_data is None:
        return source
    test_source = read_source(task.test_data, options, "test_data")
    unused_tables = [*source.test, *source.spare]
    if test_source.test:
        unused_tables += test_source.main
    unread = [*source.unread, *test_source.unread, *(table.name for table in unused_tables)]
    return DataSource(source.main, test_source.test or test_source.main, test_source.spare, unread)


def _read_demo_tables(task: Task) -> list[Table]:
    """Returns the table of the `--demos` file, or nothing if there is no such file."""
    if not task.demos or task.demos == IN_PROMPT:
        return []
    table = read_demonstrations(task.demos, read_options_for(task))
    if len(table.rows) > MAX_SHOTS:
        raise UserError(f"{table.name} is over the limit of {MAX_SHOTS} demonstrations. Give it as --data.")
    return [table]


def _read_fixed_demonstrations(reader: QuestionReader, tables: Sequence[Table]) -> list[Question]:
    questions = reader.questions(tables, fixed=True)
    for question in questions:
        if question.target is None:
            raise UserError(f"{question.place} has no target, and every demonstration needs one.")
    return questions


def _read_splits(
    reader: QuestionReader,
    demo_tables: Sequence[Table],
    main_tables: Sequence[Table],
    test_tables: Sequence[Table],
) -> dict[str, list[Question]]:
    """A repeated question stays where it is read first: among the demonstrations, or else in the test."""
    task = reader.task
    in_prompt = demonstrations(task, reader.gold.answer_kind)
    reader.seen |= {question.key: question.target for question in in_prompt}
    splits = {
        "demonstration": [*_read_fixed_demonstrations(reader, demo_tables), *in_prompt],
        "test": reader.questions(test_tables),
        "train": [],
        "validation": [],
    }
    test_clusters = {question.cluster for question in splits["test"]} - {None}
    draws_demonstrations = not (task.demos or task.prompt or (task.reorder and not task.shots))
    for question in reader.questions(main_tables):
        if question.cluster in test_clusters:
            reader.left_out["of a cluster that is tested on"].append(question.place)
            continue
        split = split_of(question)
        if split == "test" and test_tables:
            split = "train"
        if split == "demonstration" and (not draws_demonstrations or question.target is None):
            split = "train"
        splits[split].append(question)
    return splits


def _check_enough_demonstrations(task: Task, table: Table, questions: Sequence[Question], pool: int) -> None:
    if task.shots and not any(question.target for question in questions):
        raise UserError(
            f"No row of {table.name} has a target (its columns: {', '.join(table.columns)}), so none "
            "can be a demonstration. Name the column with --target, or give --demos FILE."
        )
    if pool < task.shots:
        raise UserError(
            f"Too few rows for {task.shots} shots: a fifth of the rows with a target are set aside as "
            f"demonstrations, and that is {pool} here. Lower --shots, add rows, or give --demos FILE."
        )


def _complete(task: Task, reader: QuestionReader) -> Task:
    """Gives an inferred task its default name and instruction."""
    task = task.replace(name=task.name or default_name(task.data or task.test_data or ""))
    if task.class_mix is not None:
        proportions_by_label(task.class_mix, task.labels or ())  # it refuses proportions of other labels
    if task.instruction is None:
        return task.replace(instruction="" if reader.has_tools else task.default_instruction)
    return task


def _has_targets(task: Task, tables: Sequence[Table]) -> bool:
    return any(cell not in ("", "-1") for table in tables for cell in target_cells(task, table))


def _names(tables: Sequence[Table]) -> str:
    return first_few([table.name for table in tables], ", ")


def _notes(tables: Sequence[Table], unused_files: list[str], reader: QuestionReader) -> list[str]:
    row_counts = [f"{len(table.rows) + len(table.invalid_rows)} in {table.name}" for table in tables]
    if reader.repeats:
        row_counts.append(f"{reader.repeats} repeated, and kept once")
    columns = dict.fromkeys(column for table in tables for column in table.columns)
    notes = {
        "Rows": row_counts,
        "Files not used": unused_files,
        "Columns used": [column for column in columns if column in reader.used],
        "Columns not used": [column for column in columns if column not in reader.used],
    }
    return [f"{title}: {first_few(names, ', ', _MAX_NAMES_SHOWN)}" for title, names in notes.items() if names]


def _rare_label_warnings(task: Task, questions: Sequence[Question]) -> list[str]:
    counts = Counter(question.target for question in questions)
    if not task.labels or len(questions) - counts[None] < _MIN_ROWS_PER_LABEL * len(task.labels):
        return []
    rare = [f"{q.target!r} at {q.place}" for q in questions if q.target and counts[q.target] == 1]
    return [f"These labels have one row each, and may be slips: {first_few(rare)}."] if rare else []


def _unshown_text_warnings(stated: Task, reader: QuestionReader, table: Table) -> list[str]:
    """If the input was inferred, warns of other columns of prose that it leaves out."""
    if stated.input or not reader.task.input or reader.task.reorder:
        return []
    reader.columns(table, fixed=True)  # it records the columns that are used
    unshown = []
    for column in table.columns:
        holds_answers = is_named_as_target(column) or is_named_as_model_output(column)
        if column not in reader.used and not holds_answers and varies_like_prose(table.texts(column)):
            unshown.append(column)
    if not unshown:
        return []
    return [f"The model is not shown the text in {', '.join(unshown)}. To show it, use --input."]
