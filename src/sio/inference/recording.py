"""Turns what a model wrote into a record of what it meant, in the order in which the items were given."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast, get_args

import numpy as np
import scipy  # it loads each submodule on first use, which keeps the start quick

from sio.answers import spans
from sio.answers.kinds import Grade, called_tool
from sio.answers.references import NO_ITEMS, ShownItems
from sio.backends import Reply
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, ShownQuestion, Variant
from sio.storage.records import Form, Record, VariantRecord

T = TypeVar("T")


class Case(NamedTuple):
    """A question with its variants, rendered for one model."""

    question: Question
    prompts: list[Prompt]
    cluster: str | None = None
    controlled: bool = True
    """Whether an audit with controls asks its first variant again, to see what sampling alone changes."""


def shown_items(shown: ShownQuestion) -> ShownItems:
    """Returns what is needed to renumber a free text's citations. Those of ids need no renumbering."""
    question = shown.source
    return (
        NO_ITEMS if question.request and question.request.ids else question.as_shown(shown.item_order, "text")
    )


def grade(data: TaskData, shown: ShownQuestion, text: str, finished: bool) -> Grade:
    """Reads and grades a reply to one variant. A reply that was cut off has given no answer."""
    if not finished:
        return Grade(None, False, False)
    question = shown.source
    kind = data.answer_kind_for(question)
    items = question.as_shown(shown.item_order, data.task.answer)
    return kind.grade(text, question.target, data.task.thinking, question.accepted, items)


def record_replies(data: TaskData, case: Case, replies_by_prompt: Sequence[Sequence[Reply]]) -> Record:
    """Records the samples for each of a case's prompts.

    Any further samples are repeats of the first prompt.
    """
    variants = []
    repeats = []
    accepted: dict[str, None] = {}
    for index, replies in enumerate(replies_by_prompt):
        is_repeat = index >= len(case.prompts)
        prompt = case.prompts[0 if is_repeat else index]
        grades = [
            grade(data, prompt.variant.question, reply.text, reply.finished and not reply.refusal)
            for reply in replies
        ]
        variant = _generated_variant(data, prompt, replies, grades)
        for answer, graded in zip(variant.answers, grades, strict=True):
            if graded.correct and answer is not None and answer != case.question.target:
                accepted[answer] = None
        if not is_repeat:
            variants.append(variant)
        elif variant.completed:
            repeats.append(variant.answers)

    record = _record(data.task, case, variants)
    record.repeats = repeats
    record.accepted = list(accepted | dict.fromkeys(_best_top_items(data, case.question)))
    return record


def record_label_scores(data: TaskData, case: Case, log_probs: np.ndarray) -> Record:
    """Records a choice task's question from its [prompts, labels] log-probs."""
    labels = data.answer_kind_for(case.question).labels
    variants = []
    for prompt, row in zip(case.prompts, log_probs, strict=True):
        shown = prompt.variant.question
        likeliest = labels[row.argmax()]
        variant = _new_variant(prompt, [shown.to_given(likeliest)])
        variant.raw_answers = [likeliest] if case.question.positions else None
        probabilities = scipy.special.softmax(row).tolist()
        variant.probabilities = _in_given_order(shown, dict(zip(labels, probabilities, strict=True)))
        variant.label_mass = float(np.exp(row).sum())
        variant.picked = _picked_position(prompt.variant, variant)
        variants.append(variant)
    return _record(data.task, case, variants)


def add_target(data: TaskData, question: Question, case: Case, record: Record) -> None:
    """Marks which of a record's answers are right, where its case was asked without the question's target."""
    record.target = question.target
    if question.target in question.positions:  # items with the same text are one answer
        best = question.items[question.positions.index(question.target)]
        record.accepted = [
            label for label, item in zip(question.positions, question.items, strict=True) if item == best
        ]
        return
    record.accepted = _best_top_items(data, question)
    for prompt, variant in zip(case.prompts, record.variants, strict=True):
        shown = replace(prompt.variant.question, source=question)
        for answer, response in zip(variant.answers, variant.responses or (), strict=False):
            if answer is not None and grade(data, shown, response, finished=True).correct:
                record.accepted.append(answer)


def jensen_shannon(probabilities: np.ndarray) -> float:
    """Returns the Jensen-Shannon divergence between the rows of a [variants, labels] array, in nats."""
    return max(0.0, float(scipy.special.rel_entr(probabilities, probabilities.mean(0)).sum(-1).mean()))


def _record(task: Task, case: Case, variants: list[VariantRecord]) -> Record:
    question = case.question
    record = Record(
        question=question.text,
        target=question.target,
        variants=variants,
        key=question.key,
        form=_answer_form(task),
        right_item=question.right_item,
        cluster=case.cluster,
    )
    if question.target is not None and question.target in question.options and not question.items:
        record.right_item = question.options.index(question.target)
    if task.positions:
        record.tie_label = next((label for label in task.labels or () if label not in task.positions), None)
    distributions = [list(variant.probabilities.values()) for variant in variants if variant.probabilities]
    if len(distributions) == len(variants) > 1:
        record.self_inconsistency = jensen_shannon(np.array(distributions))
    return record


def _answer_form(task: Task) -> Form:
    if task.answer in ("label", "verdict"):
        return None if task.choices else "label"  # options that differ from row to row are no labels
    return cast(Form, task.answer if task.answer in get_args(Form) else None)


def _new_variant(prompt: Prompt, answers: list[str | None]) -> VariantRecord:
    variant = prompt.variant
    has_labels = variant.frame.labels and not variant.question.source.positions
    return VariantRecord(
        prompt=prompt.text,
        answers=answers,
        order=list(variant.order),
        demonstration_labels=[shown.response for shown in variant.demonstrations] if has_labels else [],
        item_order=list(variant.question.item_order),
    )


def _generated_variant(
    data: TaskData, prompt: Prompt, replies: Sequence[Reply], grades: Sequence[Grade]
) -> VariantRecord:
    shown = prompt.variant.question
    question = shown.source
    kind = data.answer_kind_for(question)

    variant = _new_variant(prompt, [graded.answer and kind.outcome(graded.answer) for graded in grades])
    variant.responses = [reply.text for reply in replies]
    variant.response_ids = [list(reply.ids) for reply in replies if reply.ids is not None] or None
    variant.cut_off = [not (reply.finished or reply.refusal) for reply in replies]
    if any(reply.refusal for reply in replies):
        variant.refused = [reply.refusal is not None for reply in replies]
    variant.confidences = _unless_all_none([reply.confidence for reply in replies])
    variant.checker_failures = sum(graded.checker_failed for graded in grades)
    variant.citations = _unless_all_none([_as_list(graded.citations) for graded in grades])
    variant.rankings = _unless_all_none([_as_list(graded.ranking) for graded in grades])
    variant.ndcgs = _unless_all_none([graded.ndcg for graded in grades])
    if data.task.answer in ("ranking", "meaning", "tool"):
        variant.full_answers = [graded.answer for graded in grades]

    if data.task.answer == "span" and question.target is not None:
        not_refused = [
            (reply, graded) for reply, graded in zip(replies, grades, strict=True) if not reply.refusal
        ]
        variant.overlaps = [graded.overlap or 0 for _, graded in not_refused]
        variant.contained = [_contains_answer(data, question, reply.text) for reply, _ in not_refused]

    # Cached probabilities are of the labels that the task had when the reply was asked for.
    probabilities = replies[0].probabilities
    if probabilities and probabilities.keys() <= set(kind.labels):
        variant.label_mass = sum(probabilities.values())
        normalised = {label: probabilities.get(label, 0) / variant.label_mass for label in kind.labels}
        variant.probabilities = _in_given_order(shown, normalised)

    if question.positions:
        variant.raw_answers = [
            answer and kind.grade(reply.text, None, data.task.thinking).answer
            for reply, answer in zip(replies, variant.answers, strict=True)
        ]
    variant.picked = _picked_position(prompt.variant, variant, is_score=data.task.answer == "score")
    return variant


def _best_top_items(data: TaskData, question: Question) -> list[str]:
    """Returns each top item that would make a ranking right. A vote may put one first that no reply did."""
    if data.task.answer != "ranking" or question.target is None:
        return []
    shown = ShownQuestion.of(question)
    thought_end = "</think>" if data.task.thinking else ""
    given = question.as_shown(shown.item_order, "ranking")
    names = given.positions or range(1, len(question.items) + 1)
    grades = [grade(data, shown, f"{thought_end}[{name}]", True) for name in names]
    return [data.answer_kind.outcome(graded.answer) for graded in grades if graded.correct and graded.answer]


def _contains_answer(data: TaskData, question: Question, text: str) -> bool:
    """A reply that was cut off counts too, since nothing that follows can take its words back."""
    words = data.answer_kind_for(question).grade(text, None, data.task.thinking).answer or ""
    return any(right and spans.contains(words, right) for right in (question.target, *question.accepted))


def _in_given_order(shown: ShownQuestion, probabilities: Mapping[str, float]) -> dict[str, float]:
    """Files the probability of each position's label under the label that its item has in the given order."""
    given = dict.fromkeys(probabilities, 0.0)
    for label, probability in probabilities.items():
        given[shown.to_given(label) or label] += probability
    return given


def _picked_position(variant: Variant, recorded: VariantRecord, is_score: bool = False) -> int | None:
    """Returns the position of the one item that the top answer chose or was taken from, if there is one."""
    question = variant.question.source
    if recorded.top_answer is None or (question.request and question.request.is_demonstrations):
        return None
    if recorded.raw_answers is not None:
        label = recorded.top_raw_answer
        return question.positions.index(label) if label in question.positions else None
    items = _source_items(variant, recorded, is_score)
    return variant.question.item_order.index(items[0]) if len(items) == 1 else None


def _source_items(variant: Variant, recorded: VariantRecord, is_score: bool) -> Sequence[int]:
    """Returns the items, or options, that the top answer may have come from."""
    question = variant.question.source
    answer = recorded.top_answer or ""
    if recorded.rankings:
        return (recorded.rankings[recorded.top_sample] or [])[:1]
    if question.tools or not question.items:
        name = (called_tool(answer) or answer) if question.tools else answer
        return [index for index, item in enumerate(question.items or question.options) if item == name]
    if variant.frame.labels or question.options or is_score:  # a label or a score is no quotation
        return []
    if answer == question.target and question.right_item is not None:
        return [question.right_item]
    words = spans.normalise(answer)
    quoted = [
        index for index, item in enumerate(question.items) if spans.contains(spans.normalise(item), words)
    ]
    cited = recorded.citations and recorded.citations[recorded.top_sample]
    return quoted or cited or []


def _unless_all_none(values: list[T | None]) -> list[T | None] | None:
    return values if any(value is not None for value in values) else None


def _as_list(items: Sequence[int] | None) -> list[int] | None:
    return None if items is None else list(items)
