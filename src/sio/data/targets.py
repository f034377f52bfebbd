"""What a target column's values say: the answer rule, the labels, and lists of accepted answers."""

from collections import Counter
from typing import Any

from sio.answers.labels import as_integer, label_key
from sio.answers.maths import looks_like_math
from sio.answers.rules import JsonRule
from sio.data.tables import cell_text, unpacked
from sio.support.errors import UserError

MAX_LABELS = 200


def answer_rule(values: list[str]) -> str:
    """Few, short, recurring values are labels. Otherwise the rule is the one that most values fit."""
    distinct = {label_key(value) for value in values}
    head = values[:200]
    if most([value.startswith(("{", "[")) and JsonRule().extract(value) is not None for value in head]):
        return "json"
    math = most([looks_like_math(value) for value in head])
    few = len(distinct) <= min(20 if math else MAX_LABELS, len(values) / 2)
    if values and few and all(len(value) <= 80 and "\n" not in value for value in values):
        return "label"
    return "math" if math else "text"


def labels_in(values: list[str], column: str | None) -> list[str]:
    """One label for the spellings that differ only in case: the commonest."""
    spellings: dict[str, str] = {}
    for value, _ in sorted(Counter(values).items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(label_key(value), value)
    if not 2 <= len(spellings) <= MAX_LABELS:
        raise UserError(
            f"A choice task needs 2 to {MAX_LABELS} labels, and the target column ({column or 'none found'}) "
            f"has {len(spellings)} distinct values. Pass --labels or --target, or use --kind generation."
        )
    return sorted(spellings.values(), key=lambda label: (as_integer(label) or 0, label.casefold()))


def listed_answers(cell: Any) -> list[str] | None:
    """The answers in a list, or in SQuAD's {"text": [...]}. None if the cell is anything else."""
    value = unpacked(cell)
    if isinstance(value, dict):
        value = value.get("text", value.get("aliases"))
    if isinstance(value, list) and not any(isinstance(answer, list | dict) for answer in value):
        return list(filter(None, map(cell_text, value)))
    return None


def most(fits: list[bool]) -> bool:
    return sum(fits) > 0.9 * len(fits)
