"""Infers from a target column's values which kind of answer they are, and what the labels are."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from sio.answers.kinds import JsonKind
from sio.answers.labels import as_integer, label_key, loose_key
from sio.answers.maths import looks_like_math
from sio.data.invalid_rows import are_few
from sio.data.tables import cell_text, parse_cell
from sio.support.errors import UserError

MAX_LABELS = 200
SAMPLE_SIZE = 200
"""How many of a column's first values are enough to tell its format."""

_MAX_NUMERIC_LABELS = 20
_MAX_LABEL_LENGTH = 80
_MAX_DISTINCT_SHARE = 0.8
"""Values recur as labels do if at most this share of them is distinct."""
_NEARLY_ALL = 0.9
_MISSPELLING_SIMILARITY = 0.92
_CLASS_WORDS = ("label", "class", "category", "intent")
_ANSWER_OBJECT_FIELDS = {"text", "answer", "aliases", "answer_start", "provenance", "meta"}


def infer_answer_kind(values: list[str], column: str = "") -> str:
    """Takes few, short, recurring values for labels. Otherwise returns the kind that nearly all fit."""
    if nearly_all([_is_json(value) for value in values[:SAMPLE_SIZE]]):
        return "json"
    is_math = _are_math(values)
    max_labels = _MAX_NUMERIC_LABELS if is_math and not _is_named_for_classes(column) else MAX_LABELS
    counts = Counter(map(label_key, values))
    if values and len(counts) <= min(max_labels, len(values) / 2):
        long_values = sum(map(_is_long, values))
        singletons = sum(count == 1 for count in counts.values())
        if not long_values or (2 * long_values <= len(values) and are_few(singletons, len(values))):
            return "label"
    return "math" if is_math else "text"


def check_label_limit(values: list[str], column: str) -> None:
    """Refuses values that would be labels if there were fewer of them, so that they never pass for text."""
    counts = Counter(map(label_key, values))
    if len(counts) <= MAX_LABELS or not nearly_all([not _is_long(value) for value in values]):
        return
    if _is_named_for_classes(column):
        are_labels = len(counts) <= _MAX_DISTINCT_SHARE * len(values)
    else:
        singletons = sum(count == 1 for count in counts.values())
        are_labels = 2 * singletons < len(counts) <= len(values) / 2 and not _are_math(values)
    if are_labels:
        raise UserError(
            f"The column {column} seems to hold {len(counts)} labels, and at most {MAX_LABELS} are inferred. "
            "To score them all, list them with --labels or in a task file. To have the model write its "
            "answer, pass --kind generation."
        )


def infer_kind_from_demonstrations(answers: list[str], instructions: str) -> str:
    """Short answers are labels if the instructions name them all, or if a fifth of them are repeats.

    A prompt shows each label only once or twice, which is too seldom for `infer_answer_kind`.
    """
    kind = infer_answer_kind(answers)
    if not answers or kind == "json" or any(map(_is_long, answers)):
        return kind
    keys = set(map(loose_key, answers))
    text = label_key(instructions)
    are_named = all(re.search(rf"(?<!\w){re.escape(key)}(?!\w)", text) for key in keys)
    recur = kind != "math" and len(keys) <= _MAX_DISTINCT_SHARE * len(answers)
    return "label" if len(keys) > 1 and (are_named or recur) else kind


def labels_in(values: list[str], column: str | None) -> list[str]:
    """Returns the sorted labels, each in its commonest spelling. A stray value is no label."""
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for value, count in sorted(Counter(values).items(), key=lambda item: (-item[1], item[0])):
        label = spellings.setdefault(loose_key(value), value)
        counts[label] += count
    recurring = [label for label, count in counts.items() if count > 1]
    singletons = [label for label, count in counts.items() if count == 1]
    if len(recurring) > 1 and are_few(len(singletons), len(values)):
        singletons = [label for label in singletons if not _is_stray(label, recurring)]
    labels = recurring + singletons
    if not 2 <= len(labels) <= MAX_LABELS:
        raise UserError(
            f"A choice task needs 2 to {MAX_LABELS} labels, and the target column ({column or 'none found'}) "
            f"has {len(spellings)} distinct values. Pass --labels or --target, or use --kind generation."
        )
    return sorted(labels, key=lambda label: (as_integer(label) or 0, label.casefold()))


def _is_stray(value: str, labels: list[str]) -> bool:
    """A rare label looks like the others. A note, a word among numbers or a misspelling does not."""
    if all(as_integer(label) is not None for label in labels):
        return as_integer(value) is None
    is_a_note = len(value) > 2 * max(map(len, labels)) + 4
    if is_a_note:
        return True
    # Labels of one length, such as `level 1` and `level 2`, are alike without being misspelled.
    others = [label_key(label) for label in labels if len(label) != len(value)]
    close_labels = get_close_matches(label_key(value), others, cutoff=_MISSPELLING_SIMILARITY)
    return value[-1].isalpha() and bool(close_labels)


def listed_answers(cell: Any) -> list[str] | None:
    """Returns the accepted answers that a cell lists, or None if it is no such list.

    They may be a list, lists within a list, SQuAD's `{"text": [...]}` or TriviaQA's `{"aliases": [...]}`.
    """
    value = parse_cell(cell)
    if isinstance(value, dict):
        value = value.get("text", value.get("aliases"))
    if not isinstance(value, list):
        return None
    answers: list[str] = []
    for entry in value:
        if isinstance(entry, dict) and entry.keys() <= _ANSWER_OBJECT_FIELDS:
            entry = [entry[field] for field in ("text", "answer", "aliases") if field in entry]
        inner = listed_answers(entry) if isinstance(entry, list) else [cell_text(entry)]
        if inner is None or isinstance(entry, dict):
            return None
        answers += filter(None, inner)
    return answers


def lists_alternatives(cell: str) -> bool:
    """Whether a cell plainly lists ways to give one answer. Several inner lists may be a table instead."""
    value = parse_cell(cell)
    inner_lists = sum(isinstance(entry, list) for entry in value) if isinstance(value, list) else 0
    return inner_lists <= 1 and listed_answers(value) is not None


def nearly_all(flags: Sequence[bool]) -> bool:
    return sum(flags) > _NEARLY_ALL * len(flags)


def _is_json(value: str) -> bool:
    return value.startswith(("{", "[")) and JsonKind().extract(value) is not None


def _are_math(values: list[str]) -> bool:
    return nearly_all([looks_like_math(value) for value in values[:SAMPLE_SIZE]])


def _is_long(value: str) -> bool:
    return len(value) > _MAX_LABEL_LENGTH or "\n" in value


def _is_named_for_classes(column: str) -> bool:
    return any(word in column.casefold() for word in _CLASS_WORDS)
