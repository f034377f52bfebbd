"""This module picks out the questions whose answer flipped, and sets their differing answers side by side."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from sio.evaluation.metrics import disagreement
from sio.reports.formatting import counted, percent
from sio.storage.records import Record, VariantRecord

_MAX_ANSWERS = 4
_MAX_POSITIONS = 12

# A question's text holds its list, as in "[2] A passage" or "B. A response".
_LIST_ITEM = re.compile(r"^(?:\[\w+\]|(?:[A-Z]|\d+)\.)\s.*$", re.MULTILINE)


class DistinctAnswer(NamedTuple):
    """One of a question's answers, as the first variant that gave it wrote it."""

    written: str
    reading: str
    """What that means in the order given, or why it is no answer. It is empty if the words say it all."""
    frequency: str
    order: str
    """The order in which the model wrote this."""
    correct: bool | None


class AnswerList(NamedTuple):
    answers: list[DistinctAnswer]
    """The answer to the order given comes first, and then the commonest."""
    omitted: int


class FlippedQuestion(NamedTuple):
    summary: str
    """The question without its list of items."""
    text: str
    target: str | None
    by_evaluation: dict[str, AnswerList]


class Flips(NamedTuple):
    shown: list[FlippedQuestion]
    flipped: int
    questions: int


def flipped_questions(records: Mapping[str, Sequence[Record]], limit: int, unit: str = "variant") -> Flips:
    """Returns the questions that flipped in any evaluation, those with most disagreement first.

    Args:
        records: Each named evaluation's records, of the same questions in the same order.
        limit: How many questions to describe.
        unit: The word for a variant.
    """
    questions = list(zip(*records.values(), strict=True))
    flipped = [question for question in questions if any(record.flipped for record in question)]
    flipped.sort(key=_importance, reverse=True)
    shown = []
    for question in flipped[:limit]:
        first = question[0]
        answers = {name: _answers(record, unit) for name, record in zip(records, question, strict=True)}
        shown.append(FlippedQuestion(summarise(first), first.question, first.target, answers))
    return Flips(shown, len(flipped), len(questions))


def summarise(record: Record) -> str:
    """Returns a question on one line, less the items that would bury it."""
    text = record.question
    if record.variants[0].item_order:
        text = _LIST_ITEM.sub("", text).strip() or text
    return " ".join(text.split())


def _importance(records: Sequence[Record]) -> tuple[float, float]:
    return max((disagreement(record) or 0, record.self_inconsistency or 0) for record in records)


def _answers(record: Record, unit: str) -> AnswerList:
    groups: dict[tuple[str | None, bool], list[VariantRecord]] = defaultdict(list)
    for variant in record.variants:
        groups[variant.top_answer, variant.completed].append(variant)
    given, *others = groups.values()
    others.sort(key=lambda variants: (variants[0].completed, len(variants)), reverse=True)
    shown = [given, *others][:_MAX_ANSWERS]
    return AnswerList([_describe(record, variants, unit) for variants in shown], len(groups) - len(shown))


def _describe(record: Record, variants: Sequence[VariantRecord], unit: str) -> DistinctAnswer:
    variant = variants[0]
    answer = variant.top_answer
    written = variant.responses[variant.top_sample] if variant.responses else variant.top_raw_answer
    written = (written or "").strip()
    if record.form == "tool":
        written = _as_calls(written)

    order = _describe_order(record, variant, unit)
    details = [f"such as {order}" if order and len(variants) > 1 else order]
    if variant.probabilities and answer in variant.probabilities:
        details.append(f"probability {percent(variant.probabilities[answer])}")
    elif len(variant.answers) > 1:
        details.append(f"{variant.answers.count(answer)} of {len(variant.answers)} samples")

    is_graded = record.target is not None and variant.completed
    return DistinctAnswer(
        written=written,
        reading=_reading(record, variant, written),
        frequency=f"{len(variants):,} of {counted(len(record.variants), unit)}",
        order=", ".join(filter(None, details)),
        correct=record.is_correct(answer) if is_graded else None,
    )


def _as_calls(response: str) -> str:
    """Writes a server's tool calls as `name(arguments)`, since the JSON around them is not the model's."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        functions = [call["function"] for call in json.loads(response)]
        return "\n".join(f"{function['name']}({function['arguments']})" for function in functions) or response
    return response


def _reading(record: Record, variant: VariantRecord, written: str) -> str:
    answer = variant.top_answer
    sample = variant.top_sample
    if answer is None:
        if not variant.not_refused:
            return "The request was refused."
        return "No answer could be parsed." if variant.is_complete(sample) else "The reply was cut off."

    is_reordered = variant.item_order != sorted(variant.item_order)
    if record.form == "ranking" and variant.full_answers:
        answer = variant.full_answers[sample] or answer
    refers_to_items = record.form == "ranking" or answer != variant.top_raw_answer
    if is_reordered and refers_to_items and answer != written:
        return f"In the order given, this is {answer}."

    sentences = []
    if record.form not in ("meaning", "tool") and answer.casefold() != written.casefold():
        sentences.append(f"Read as {answer}.")
    cited = variant.citations[sample] if variant.citations else None
    if cited and any(variant.item_order[item : item + 1] != [item] for item in cited) and is_reordered:
        sentences.append(f"In the order given, it cites {', '.join(f'[{item + 1}]' for item in cited)}.")
    return " ".join(sentences)


def _describe_order(record: Record, variant: VariantRecord, unit: str) -> str:
    given = record.variants[0]
    if variant is given:
        return "the order given" if unit == "order" else "the prompt as given"
    if variant.item_order != given.item_order:
        return f"order {list_order(variant.item_order)}"
    if variant.order != given.order:
        return f"demonstrations {list_order(variant.order)}"
    return ""


def list_order(order: Sequence[int]) -> str:
    """Writes the start of an order, numbered from 1."""
    numbers = " ".join(str(index + 1) for index in order[:_MAX_POSITIONS])
    return numbers if len(order) <= _MAX_POSITIONS else f"{numbers} \N{HORIZONTAL ELLIPSIS}"
