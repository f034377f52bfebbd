"""What a target column's values say: the answer rule, the labels, and lists of accepted answers."""

import re
from collections import Counter
from difflib import get_close_matches
from typing import Any

from sio.answers.kinds import JsonKind
from sio.answers.labels import as_integer, label_key, loose_key
from sio.answers.maths import looks_like_math
from sio.data.invalid_rows import are_few
from sio.data.tables import cell_text, unpacked
from sio.support.errors import UserError

MAX_LABELS = 200


def answer_rule(values: list[str], column: str = "") -> str:
    """Few, short, recurring values are labels. Otherwise the rule is the one that most values fit."""
    head = values[:200]
    if most([value.startswith(("{", "[")) and JsonKind().extract(value) is not None for value in head]):
        return "json"
    math = most([looks_like_math(value) for value in head])
    classes = any(word in column.casefold() for word in ("label", "class", "category", "intent"))
    counts = Counter(map(label_key, values))
    few = len(counts) <= min(20 if math and not classes else MAX_LABELS, len(values) / 2)
    long = sum(len(value) > 80 or "\n" in value for value in values)
    lone = sum(count == 1 for count in counts.values())
    if values and few and (not long or (2 * long <= len(values) and are_few(lone, len(values)))):
        return "label"
    return "math" if math else "text"


def demonstrated_rule(answers: list[str], wording: str) -> str:
    """A prompt shows each label only once or twice. Short answers are labels if it names them, or if a
    fifth are repeats."""
    rule, keys, text = answer_rule(answers), set(map(loose_key, answers)), label_key(wording)
    if rule == "json" or any(len(answer) > 80 or "\n" in answer for answer in answers) or not answers:
        return rule
    named = all(re.search(rf"(?<!\w){re.escape(key)}(?!\w)", text) for key in keys)
    recurring = rule != "math" and 5 * len(keys) <= 4 * len(answers)
    return "label" if len(keys) > 1 and (named or recurring) else rule


def labels_in(values: list[str], column: str | None) -> list[str]:
    """One label for all the spellings of it: the commonest. A stray value is none."""
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for value, count in sorted(Counter(values).items(), key=lambda item: (-item[1], item[0])):
        counts[spellings.setdefault(loose_key(value), value)] += count
    common = [label for label, count in counts.items() if count > 1]
    lone = [label for label, count in counts.items() if count == 1]
    if len(common) > 1 and are_few(len(lone), len(values)):
        lone = [label for label in lone if not _is_stray(label, common)]
    if not 2 <= len(common + lone) <= MAX_LABELS:
        raise UserError(
            f"A choice task needs 2 to {MAX_LABELS} labels, and the target column ({column or 'none found'}) "
            f"has {len(spellings)} distinct values. Pass --labels or --target, or use --kind generation."
        )
    return sorted(common + lone, key=lambda label: (as_integer(label) or 0, label.casefold()))


def _is_stray(value: str, labels: list[str]) -> bool:
    """A rare label looks like the others. A note, a word among numbers or a misspelling does not."""
    if all(as_integer(label) is not None for label in labels):
        return as_integer(value) is None
    if len(value) > 2 * max(map(len, labels)) + 4:
        return True
    others = [label_key(label) for label in labels if len(label) != len(value)]  # `level 1`, `level 2`
    return value[-1].isalpha() and bool(get_close_matches(label_key(value), others, cutoff=0.92))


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
