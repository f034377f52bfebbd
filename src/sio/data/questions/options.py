"""Reads targets that pick from a row's own list: its options, as in ARC, or its positions, as for a judge."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from string import ascii_lowercase

from sio.answers.labels import as_integer, label_key
from sio.data.invalid_rows import are_few
from sio.data.questions.items import Items
from sio.data.tables import Table
from sio.support.errors import UserError

_DECORATED_LABEL = re.compile(
    r"(?:model|response|answer|option|output|choice|assistant)?[ _(\[]*(\w+)[)\].]*", re.IGNORECASE
)
_COMPARISON = re.compile(r"\[*([\w ]+?) ?(>>?|<<?|==?|~=?) ?([\w ]+)\]*")
_MAX_LABEL_LENGTH = 40
_TIE = re.compile(r"(tie|tied|draw|equal|same|both|neither|none)\b.*", re.IGNORECASE)
_ORDINALS = ("first", "second", "third", "fourth", "left", "right", "former", "latter")


def option_texts(items: Items) -> list[str]:
    """Returns each option on one line, without the blanks of a row that has fewer options than columns."""
    texts = list(items.one_line_texts)
    while texts and not texts[-1]:
        texts.pop()
    return texts


def picked_items(
    table: Table, lists: Sequence[Items | None], cells: Sequence[str], positions: Sequence[str] = ()
) -> list[int | None]:
    """Returns the index of the item that each target cell names, or None where it names none.

    The whole column is read one way: the way that fits most rows. It is an error if another way fits as
    many and names other items.
    """
    readings: dict[str, Callable[[Items, str], int | None]] = {
        "labels": lambda items, cell: _index_of_label(positions, cell),
        "keys": lambda items, cell: _index_of(items.keys, cell),
        "the options' text": lambda items, cell: _index_of(option_texts(items), cell),
        "letters": lambda items, cell: _index_of_label(ascii_lowercase, cell),
        "positions from 0": lambda items, cell: as_integer(cell),
        "positions from 1": lambda items, cell: (as_integer(cell) or 0) - 1,
        "names": lambda items, cell: _index_by_any_name(items, cell, positions) if positions else None,
    }
    rows = {}
    for row, (items, cell) in enumerate(zip(lists, cells, strict=True)):
        if items and cell:
            rows[row] = (items, cell)
    picks: dict[str, dict[int, int]] = {name: {} for name in readings}
    for name, read in readings.items():
        for row, (items, cell) in rows.items():
            index = read(items, cell)
            if index is not None and 0 <= index < len(items.values):
                picks[name][row] = index

    most_rows = max(map(len, picks.values()))
    best = [name for name in readings if len(picks[name]) == most_rows]
    outcomes = set()
    for name in best:
        outcomes.add(tuple((row, rows[row][0].texts[index]) for row, index in picks[name].items()))
    is_explicit = "labels" in best or "keys" in best
    if len(outcomes) > 1 and not is_explicit and are_few(len(rows) - most_rows, len(rows)):
        ways = " or ".join(name for name in best if name != "names")
        raise UserError(f"The targets of {table.name} could be {ways}. Write them as letters.")
    return [picks[best[0]].get(row) for row in range(len(cells))]


def non_position_labels(
    lists: Sequence[Items | None], cells: Sequence[str], positions: Sequence[str]
) -> list[str]:
    """Returns the targets, such as `tie`, that are labels although they name no item.

    A word that occurs once, a letter or a number is a mistake instead.
    """
    others = []
    for items, cell in zip(lists, cells, strict=True):
        if items and cell and _index_by_any_name(items, cell, positions) is None:
            is_letter_or_number = _index_of_label(ascii_lowercase, cell) is not None or _is_integer(cell)
            if not is_letter_or_number:
                others.append(cell)
    counts = Counter(map(label_key, others))
    # If no target names an item, they are all in some spelling that is not understood.
    some_name_an_item = len(others) < sum(map(bool, cells))
    labels = {}
    for cell in sorted(others):
        if _TIE.fullmatch(cell) or (some_name_an_item and counts[label_key(cell)] > 1):
            labels[label_key(cell)] = cell
    return sorted(labels.values())


def resolve_comparison(cell: str, positions: Sequence[str], labels: Sequence[str] = ()) -> str:
    """Reads `A>B` as `A`, `A<<B` as `B`, and `A=B` as the label for a tie. Any other cell stays as it is."""
    match = _COMPARISON.fullmatch(cell) if len(cell) < _MAX_LABEL_LENGTH else None
    if match is None or cell in labels:
        return cell
    left = _index_of_label(positions, match[1])
    right = _index_of_label(positions, match[3])
    if left is None or right is None or left == right:
        return cell
    if ">" in match[2]:
        return positions[left]
    if "<" in match[2]:
        return positions[right]
    return next(filter(_TIE.fullmatch, labels), "tie")


def seem_to_name_positions(
    targets: Sequence[str], columns: Sequence[str], item_count: int, count_integers: bool
) -> bool:
    """Whether these distinct targets are all like `A`, `model_b`, `A>B`, `first`, a column's name or a tie.

    With `count_integers`, bare numbers count too, if the largest could be the index of the last item.
    """
    letters = ascii_lowercase[: max(item_count, len(targets) + 1)]
    numbers = [str(number) for number in range(item_count + 1)]
    ordinals = _ORDINALS if len(columns) > 1 else ()  # of facts, `left` may be a plain answer
    integers = [number for number in map(as_integer, targets) if number is not None]
    are_indices = count_integers and max(integers, default=0) in (item_count - 1, item_count)

    def names_a_position(target: str) -> bool:
        if _is_integer(target):
            return are_indices
        for names in (letters, numbers, columns, ordinals):
            if _index_of_label(names, target) is not None or resolve_comparison(target, names) != target:
                return True
        return False

    not_ties = [target for target in targets if not _TIE.fullmatch(target)]
    return bool(not_ties) and all(map(names_a_position, not_ties))


def _index_by_any_name(items: Items, cell: str, positions: Sequence[str]) -> int | None:
    by_label = _index_of_label(positions, cell)
    by_key = _index_of(items.keys, cell)
    by_text = _index_of(option_texts(items), cell)
    return next((index for index in (by_label, by_key, by_text) if index is not None), None)


def _index_of_label(labels: Sequence[str], cell: str) -> int | None:
    """Finds the label `A` in a cell such as `A`, `(a)` or `model_a`."""
    index = _index_of(labels, cell)
    if index is None and len(cell) < _MAX_LABEL_LENGTH and (match := _DECORATED_LABEL.fullmatch(cell)):
        return _index_of(labels, match[1])
    return index


def _index_of(names: Sequence[str], cell: str) -> int | None:
    """Finds the cell among the names: exactly, or else in another case or spacing if only one name fits."""
    names = list(names)
    if cell in names:
        return names.index(cell)
    key = label_key(cell)
    matches = [name for name in names if label_key(name) == key]
    return names.index(matches[0]) if len(set(matches)) == 1 else None


def _is_integer(cell: str) -> bool:
    return as_integer(cell) is not None
