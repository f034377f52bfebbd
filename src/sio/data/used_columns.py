"""This module works out which columns a run must keep of the rows that it was given from Python."""

import re
from collections.abc import Iterable

from sio.answers.kinds import make_answer_kind
from sio.data.dataset import read_options_for
from sio.data.in_memory import is_in_memory, read_in_memory
from sio.data.questions.column_names import templated_messages
from sio.data.questions.reading import QuestionReader
from sio.data.shapes import reshaped_columns
from sio.data.sources import read_source
from sio.data.task import Task

# `{{ row }}`, `row[key]` and `row.items()` may reach any column, unlike `row.text` and `row["two words"]`.
_READS_WHOLE_ROW = re.compile(r"""\{[{%][^}]*\brow\b(?!\[\s*['"]|\.(?!items|values|keys))""")


def used_columns(tasks: Iterable[Task]) -> set[str] | None:
    """Returns the columns that resolved tasks read from rows given from Python, or None if they may read any.

    That is more than a task names: a row may bring its own system text, or hold its input in `messages`.
    """
    columns: set[str] = set()
    for task in tasks:
        for source in filter(is_in_memory, task.sources):
            if any(map(_READS_WHOLE_ROW.search, [task.template or "", *templated_messages(task)])):
                return None
            columns |= _columns_read_from(source, task)
    return columns


def _columns_read_from(source: str, task: Task) -> set[str]:
    options = read_options_for(task)
    splits = read_source(source, options)
    tables = [*splits.main, *splits.test, *splits.spare]
    reader = QuestionReader(task, make_answer_kind(task.answer or "text", task.labels or ()), tables)
    for table in tables:
        reader.columns(table, source == task.demos)
    columns = {column for column in reader.used if column}
    for split in read_in_memory(source).values():
        columns |= reshaped_columns(split.rows, options.as_written)
    return columns
