"""Multiple choice with options of its own in each row, as in ARC.

The answer is the option's text and not its letter, so it is the same response in whatever order they come.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from string import ascii_lowercase
from typing import NamedTuple

from sio.answers.labels import as_integer, label_key
from sio.data.tables import Row, Table, cell_text, fold
from sio.support.errors import UserError

INSTRUCTION = "Answer with one of the options."


class Options(NamedTuple):
    texts: list[str]
    keys: list[str]
    """What the data calls each: ARC's own labels, or the columns' names."""


def read_options(table: Table, columns: Sequence[str]) -> list[Options]:
    names = [table.column(name) for name in columns]
    return [_options(row, names) for row in table.rows]


def chosen_options(table: Table, options: Sequence[Options], cells: Sequence[str]) -> list[str]:
    """Each target as its option's text. One reading must fit the whole column, and no other disagree."""
    readings: dict[str, Callable[[Options, str], int | None]] = {
        "keys": lambda own, cell: _find(own.keys, cell),
        "the options' text": lambda own, cell: _find(own.texts, cell),
        "letters": lambda own, cell: _find(ascii_lowercase, cell),
        "positions from 0": lambda own, cell: as_integer(cell),
        "positions from 1": lambda own, cell: (as_integer(cell) or 0) - 1,
    }
    fitting: dict[str, list[str]] = {}
    furthest = 0
    for name, read in readings.items():
        texts: list[str] = []
        for own, cell in zip(options, cells, strict=True):
            index = read(own, cell)
            if cell and index not in range(len(own.texts)):
                furthest = max(furthest, len(texts))
                break
            texts.append(own.texts[index or 0] if cell else "")
        else:
            fitting[name] = texts
    if not fitting:
        raise UserError(
            f"{table.rows[furthest].place}: {cells[furthest][:60]!r} is none of the row's options."
        )
    if "keys" not in fitting and len(set(map(tuple, fitting.values()))) > 1:
        raise UserError(
            f"The targets of {table.name} could be {' or '.join(fitting)}. Write them as letters."
        )
    return next(iter(fitting.values()))


def _options(row: Row, columns: Sequence[str]) -> Options:
    value = row.cells.get(columns[0]) if len(columns) == 1 else {c: row.cells.get(c) for c in columns}
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):  # a list in a spreadsheet's cell
            value = json.loads(value)
    keys: Sequence[object] = []
    if isinstance(value, dict):
        fields = {fold(name): inner for name, inner in value.items()}
        if isinstance(fields.get("text"), list):
            keys, value = fields.get("label") or [], fields["text"]
        else:
            keys, value = list(value), list(value.values())
    texts = [" ".join(cell_text(text).split()) for text in value] if isinstance(value, list) else []
    while texts and not texts[-1]:  # a row with fewer options than there are columns
        texts.pop()
    if len(set(map(label_key, texts))) < 2 or "" in texts:
        raise UserError(
            f"{row.place}: {', '.join(columns)} must hold two or more options, none blank: a JSON list, "
            'an object such as {"text": [...], "label": [...]}, or a column for each.'
        )
    return Options(texts, list(map(cell_text, keys)))


def _find(names: Sequence[str], cell: str) -> int | None:
    if cell in list(names):
        return names.index(cell)
    return next((index for index, name in enumerate(names) if label_key(name) == label_key(cell)), None)
