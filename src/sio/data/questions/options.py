"""Targets that pick from a row's own list: its options, as in ARC, or its positions, as for a judge.

With options the answer is a text and not a letter, so it is the same response in whatever order they come.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from string import ascii_lowercase

from sio.answers.labels import as_integer, label_key
from sio.data.invalid_rows import are_few
from sio.data.questions.items import Items
from sio.data.tables import Table
from sio.support.errors import UserError

_DRESSED = re.compile(r"(?:model|response|answer|option|output|choice|assistant)?[ _(\[]*(\w+)[)\].]*", re.I)
_TIE = re.compile(r"(tie|tied|draw|equal|same|both|neither|none)\b.*", re.IGNORECASE)


def option_texts(items: Items) -> list[str]:
    texts = list(items.plain)
    while texts and not texts[-1]:
        texts.pop()
    return texts


def picked(
    table: Table, lists: Sequence[Items | None], cells: Sequence[str], positions: Sequence[str] = ()
) -> list[int | None]:
    """The item that each target names, if any. One reading must fit the column, and no other disagree."""
    readings: dict[str, Callable[[Items, str], int | None]] = {
        "labels": lambda own, cell: _position(positions, cell),
        "keys": lambda own, cell: _find(own.keys, cell),
        "the options' text": lambda own, cell: _find(option_texts(own), cell),
        "letters": lambda own, cell: _position(ascii_lowercase, cell),
        "positions from 0": lambda own, cell: as_integer(cell),
        "positions from 1": lambda own, cell: (as_integer(cell) or 0) - 1,
        "names": lambda own, cell: _named(own, cell, positions) if positions else None,
    }
    rows = {n: (own, cell) for n, (own, cell) in enumerate(zip(lists, cells, strict=True)) if own and cell}
    found = {
        name: {n: i for n, (own, cell) in rows.items() if (i := read(own, cell)) in range(len(own.values))}
        for name, read in readings.items()
    }
    most = max(map(len, found.values()))
    best = {name: own for name, own in found.items() if len(own) == most}
    meant = {tuple((n, rows[n][0].texts[i or 0]) for n, i in own.items()) for own in best.values()}
    if len(meant) > 1 and not best.keys() & {"labels", "keys"} and are_few(len(rows) - most, len(rows)):
        ways = " or ".join(name for name in best if name != "names")
        raise UserError(f"The targets of {table.name} could be {ways}. Write them as letters.")
    return list(map(next(iter(best.values())).get, range(len(cells))))


def shared_labels(lists: Sequence[Items | None], cells: Sequence[str], positions: Sequence[str]) -> list[str]:
    """The targets, such as `tie`, that name no item. A lone word, a letter or a number is a slip instead."""
    pairs = zip(lists, cells, strict=True)
    others = [cell for own, cell in pairs if own and cell and _named(own, cell, positions) is None]
    others = [c for c in others if as_integer(c) is None and _position(ascii_lowercase, c) is None]
    counts = Counter(map(label_key, others))
    # Targets that never name an item are in some spelling that is not understood.
    understood = len(others) < sum(map(bool, cells))
    shared = [c for c in others if _TIE.fullmatch(c) or (understood and counts[label_key(c)] > 1)]
    return sorted({label_key(cell): cell for cell in sorted(shared)}.values())


def _named(items: Items, cell: str, positions: Sequence[str]) -> int | None:
    found = (_position(positions, cell), _find(items.keys, cell), _find(option_texts(items), cell))
    return next((index for index in found if index is not None), None)


def _position(labels: Sequence[str], cell: str) -> int | None:
    """`A`, `(a)` or `model_a`."""
    if (index := _find(labels, cell)) is not None:
        return index
    return _find(labels, match[1]) if len(cell) < 40 and (match := _DRESSED.fullmatch(cell)) else None


def _find(names: Sequence[str], cell: str) -> int | None:
    if cell in list(names):
        return names.index(cell)
    key = label_key(cell)
    alike = [name for name in names if label_key(name) == key]
    return names.index(alike[0]) if len(set(alike)) == 1 else None
