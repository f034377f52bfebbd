"""From what a model said to a record of what it meant."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import rel_entr, softmax

from sio.answers import spans
from sio.answers.kinds import Grade, called_tool
from sio.backends import Reply
from sio.data.dataset import TaskData
from sio.prompts.question import Question
from sio.prompts.variant import Prompt, ShownQuestion, Variant
from sio.storage.records import Record, VariantRecord


class Case(NamedTuple):
    question: Question
    prompts: list[Prompt]
    cluster: str | None = None


def grade(data: TaskData, shown: ShownQuestion, text: str, finished: bool) -> Grade:
    """The answer is what the response means. One that was cut off has given none."""
    question = shown.source
    if not finished:
        return Grade(None, False, False)
    target = question.target and shown.to_shown(question.target)
    found = data.answer_kind_for(question).grade(text, target, data.task.thinking, question.accepted)
    answer = shown.to_given(found.answer)
    return found._replace(answer=answer, correct=answer is not None and answer == question.target)


def graded(data: TaskData, prompt: Prompt, replies: Sequence[Reply]) -> VariantRecord:
    shown = prompt.variant.question
    grades = [grade(data, shown, reply.text, reply.finished and not reply.refused) for reply in replies]
    seen = _variant(prompt, [own.answer for own in grades])
    seen.responses = [reply.text for reply in replies]
    seen.response_ids = [list(reply.ids) for reply in replies if reply.ids is not None] or None
    seen.cut_off = [not (reply.finished or reply.refused) for reply in replies]
    seen.refused = [reply.refused for reply in replies] if any(reply.refused for reply in replies) else None
    seen.checker_failures = sum(own.checker_failed for own in grades)
    if data.task.answer == "span" and shown.source.target is not None:
        seen.overlaps = [
            own.overlap or 0 for own, reply in zip(grades, replies, strict=True) if not reply.refused
        ]
        seen.contained = [_contains(data, shown.source, reply.text) for reply in replies if not reply.refused]
    if (glimpsed := replies[0].probabilities) and (mass := sum(glimpsed.values())):
        labels = data.answer_kind_for(shown.source).labels
        seen.probabilities = _by_meaning(shown, {label: glimpsed.get(label, 0) / mass for label in labels})
        seen.label_mass = mass
    if shown.source.positions:
        rule = data.answer_kind_for(shown.source)
        texts = zip(seen.responses, seen.answers, strict=True)
        seen.said = [answer and rule.grade(text, None, data.task.thinking).answer for text, answer in texts]
    seen.picked = _picked(prompt.variant, seen)
    return seen


def chosen(data: TaskData, case: Case, log_probs: np.ndarray) -> Record:
    """From each label's log-prob under each prompt."""
    labels, variants = data.answer_kind_for(case.question).labels, []
    for prompt, row in zip(case.prompts, log_probs, strict=True):
        shown, said = prompt.variant.question, labels[row.argmax()]
        seen = _variant(prompt, [shown.to_given(said)])
        seen.said = [said] if case.question.positions else None
        seen.probabilities = _by_meaning(shown, dict(zip(labels, softmax(row).tolist(), strict=True)))
        seen.label_mass, seen.picked = float(np.exp(row).sum()), _picked(prompt.variant, seen)
        variants.append(seen)
    return recorded(case, variants)


def recorded(case: Case, seen: Sequence[VariantRecord]) -> Record:
    """`seen` is the variants, and then any repeats of the first."""
    question, variants = case.question, list(seen[: len(case.prompts)])
    shares = [list(variant.probabilities.values()) for variant in variants if variant.probabilities]
    in_options = question.target in question.options and not question.items
    return Record(
        question=question.text,
        target=question.target,
        variants=variants,
        key=question.key,
        right_item=question.options.index(question.target) if in_options else question.right_item,
        cluster=case.cluster,
        self_inconsistency=jsd(np.array(shares)) if len(shares) == len(variants) > 1 else None,
        repeats=[repeat.answers for repeat in seen[len(variants) :] if repeat.ended],
    )


def jsd(shares: np.ndarray) -> float:
    return max(0.0, float(rel_entr(shares, shares.mean(0)).sum(-1).mean()))


def _contains(data: TaskData, question: Question, text: str) -> bool:
    """A response that was cut off counts too, since nothing that follows can take its words back."""
    words = data.answer_kind_for(question).grade(text, None, data.task.thinking).answer or ""
    return any(right and spans.contains(words, right) for right in (question.target, *question.accepted))


def _variant(prompt: Prompt, answers: list[str | None]) -> VariantRecord:
    variant = prompt.variant
    labelled = variant.frame.labels and not variant.question.source.positions
    return VariantRecord(
        prompt=prompt.text,
        answers=answers,
        order=list(variant.order),
        shown=[own.response for own in variant.demonstrations] if labelled else [],
        item_order=list(variant.question.item_order),
    )


def _by_meaning(shown: ShownQuestion, probabilities: Mapping[str, float]) -> dict[str, float]:
    meant = dict.fromkeys(probabilities, 0.0)
    for said, probability in probabilities.items():
        meant[shown.to_given(said) or said] += probability
    return meant


def _picked(variant: Variant, seen: VariantRecord) -> int | None:
    shown, question, answer = variant.question, variant.question.source, seen.top_answer
    if answer is None:
        return None
    if seen.said is not None:
        said = seen.said[seen.answers.index(answer)]
        return question.positions.index(said) if said in question.positions else None
    if question.tools or not question.items:
        name = (called_tool(answer) or answer) if question.tools else answer
        found = [index for index, own in enumerate(question.items or question.options) if own == name]
    elif variant.frame.labels or question.options:  # a label is no quotation
        return None
    elif answer == question.target and question.right_item is not None:
        found = [question.right_item]
    else:
        words, texts = spans.normalise(answer), map(spans.normalise, question.items)
        found = [index for index, item in enumerate(texts) if spans.contains(item, words)]
    return shown.item_order.index(found[0]) if len(found) == 1 else None
