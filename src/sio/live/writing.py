"""Writes a remedy's answer as a completion that the caller's own parser can read.

Where a reply gave that answer, it is that reply. A tie, a calibrated label, a fused ranking or a mean score
is written into the form of a reply, and read back to check it.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from sio.answers.json_values import canonical_json
from sio.answers.thoughts import after_thought
from sio.inference.voting import MERGED_FORMS, Ballot
from sio.live.answer_format import AnswerFormat, UnreadableReply
from sio.live.planning import JsonObject
from sio.live.reading import OrderedReply
from sio.live.renumbering import find_mentions, ranking_mentions, renumber_completion, replace_mentions
from sio.storage.records import Record

_DOUBLE_BRACKETS = re.compile(r"\[\[[^\[\]\n]{1,40}\]\]")
_VERDICT_LINE = re.compile(r"[^.!?\n:]{0,40}:[\s*\"'(\[]*\Z")
_NUMBER = re.compile(r"(?<![\w./])\d+(?:\.\d+)?")
_WORD = re.compile(r"[^\W\d_]+")
_MAX_ATTEMPTS = 8


def write_answer(
    answer_format: AnswerFormat, record: Record, replies: Sequence[OrderedReply], ballot: Ballot
) -> JsonObject:
    """Returns the completion that gives the ballot's answer in the caller's numbering."""
    is_merged = answer_format.name in MERGED_FORMS
    answer = (ballot.full_answer if is_merged else ballot.answer) or ""
    answers = [
        (variant.full_answers if is_merged and variant.full_answers else variant.answers)[0] or ""
        for variant in record.variants
    ]
    distances = [_distance(answer_format, answer, other) for other in answers]
    closest = distances.index(min(distances))  # the earliest, so the order given needs no renumbering
    completion = renumber_completion(answer_format, replies[closest].completion, replies[closest].order)
    if answers[closest] == answer:
        return completion

    choice = completion["choices"][0]
    content = choice["message"].get("content")
    text = (after_thought(content) or "") if isinstance(content, str) else ""
    for attempt in _rewritten(answer_format, text, answer):
        if _gives(answer_format, attempt, answer):
            message = {"role": "assistant", "content": attempt}  # the reasoning was for another answer
            return completion | {"choices": [choice | {"message": message, "logprobs": None}]}
    if is_merged:
        return completion
    raise UnreadableReply("the answer could not be written in the model's form")


def _distance(answer_format: AnswerFormat, answer: str, other: str) -> tuple[bool, float]:
    """A ranking with the same top item is closer than any without."""
    kind = answer_format.kind
    if answer_format.name == "score":
        return False, abs(float(answer) - float(other))
    if answer_format.name == "ranking":
        return kind.outcome(answer) != kind.outcome(other), kind.distance(answer, other)
    return answer != other, 0.0


def _gives(answer_format: AnswerFormat, text: str, answer: str) -> bool:
    written = answer_format.kind.grade(text, None, shown=answer_format.shown()).answer
    if answer_format.name == "ranking":  # a model that lists its top three gets the vote's top three
        return written is not None and answer.startswith(written)
    return written == answer


def _rewritten(answer_format: AnswerFormat, text: str, answer: str) -> Iterator[str]:
    if answer_format.name == "ranking":
        return _with_ranking(answer_format, text, answer)
    if answer_format.name == "score":
        return _with_score(answer_format, text, answer)
    return _with_label(answer_format, text, answer)


def _with_label(answer_format: AnswerFormat, text: str, label: str) -> Iterator[str]:
    """JSON and XML keep their other fields. Prose is dropped, since it argues for another label."""
    mentions = find_mentions(text, answer_format.labels)[::-1][:_MAX_ATTEMPTS]
    is_json = (canonical_json(text) or "").startswith("{")
    if is_json or text.startswith("<"):
        for mention in mentions:
            is_a_json_number = is_json and mention[0].isdecimal() and text[mention.end()] != '"'
            if label.isdecimal() or not is_a_json_number:
                yield replace_mentions(text, [mention], [label])
        return
    if _DOUBLE_BRACKETS.search(text):
        yield f"[[{label}]]"
    for mention in mentions:
        line_start = text.rfind("\n", 0, mention.start()) + 1
        before = text[line_start : mention.start()]
        after = text[mention.end() :].partition("\n")[0]
        lead = _VERDICT_LINE.search(before)
        if not _WORD.search(after) and (lead or not _WORD.search(before)):
            yield (lead[0].lstrip() if lead else before) + label + after
    yield label


def _with_ranking(answer_format: AnswerFormat, text: str, answer: str) -> Iterator[str]:
    markers = answer_format.markers
    kind = answer_format.kind
    as_written = kind.grade(text, None, shown=answer_format.shown()).ranking or ()
    fused = kind.grade(answer, None).ranking or ()
    if not markers:
        return
    mentions = ranking_mentions(text, markers, [markers[item] for item in as_written])
    # Words that differ from entry to entry are about their items, and would end up beside others.
    gaps = [text[first.end() : second.start()] for first, second in pairwise(mentions)]
    words_by_gap = {tuple(word for word in _WORD.findall(gap) if word != "and") for gap in gaps}
    if mentions and len(words_by_gap) <= 1 and all(len(words) <= 1 for words in words_by_gap):
        yield replace_mentions(text, mentions, [markers[item] for item in fused[: len(mentions)]])


def _with_score(answer_format: AnswerFormat, text: str, score: str) -> Iterator[str]:
    response_format = answer_format.request_list.body.get("response_format") or {}
    if response_format.get("type") == "json_schema":  # the schema may allow only some numbers
        return
    for number in list(_NUMBER.finditer(text))[::-1][:_MAX_ATTEMPTS]:
        yield replace_mentions(text, [number], [score])
