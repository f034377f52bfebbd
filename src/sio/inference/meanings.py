"""Makes answers that differ only in their wording count as one.

This is for sentences, and for the free-text arguments of tool calls. Each answer in a record is replaced by
the first wording of its meaning, so that metrics and votes need only compare texts.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from sio.answers.kinds import AnswerKind
from sio.data.task_data import TaskData
from sio.meaning import Comparer, GradedText, TextPair, group_by_meaning
from sio.prompts.lists import accepts_any_list, without_list
from sio.prompts.question import Question
from sio.storage.records import Record

_ANCHORS = 6
"""Up to so many wordings are all compared with each other. More are compared with the first few alone."""

_MAX_WORDINGS_TO_VOTE = 64
"""Grouping by a vote of all pairs takes cubic memory, so more wordings just join their first matching anchor.
"""

Pair = tuple[int, int]


@dataclass
class _Wordings:
    """The distinct answers to one question, and which of them have been found to mean the same."""

    question: str
    texts: list[str]
    unmatched: list[int]
    """Those that have not been anchors, and that match no anchor so far."""
    same: dict[Pair, bool] = field(default_factory=dict)
    compared: set[Pair] = field(default_factory=set)
    """The pairs that only the comparer could decide."""

    def next_pairs(self) -> list[Pair]:
        anchors = self.unmatched[:_ANCHORS]
        return [(anchor, other) for anchor in anchors for other in self.unmatched if anchor < other]

    def groups(self) -> list[int]:
        """Returns each wording's group, as the index of its first member."""
        count = len(self.texts)
        anchors: list[set[int]] = [set() for _ in range(count)]
        for (anchor, other), same in self.same.items():
            if same:
                anchors[other].add(anchor)
        if count > _MAX_WORDINGS_TO_VOTE:
            groups = list(range(count))
            for index in range(count):
                groups[index] = groups[min(anchors[index], default=index)]
            return groups
        # Two wordings that were not compared with each other are the same if they match the same anchor.
        pairs = combinations(range(count), 2)
        return group_by_meaning(
            count, {(i, j): self.same.get((i, j), bool(anchors[i] & anchors[j])) for i, j in pairs}
        )

    def drop_matched(self) -> None:
        anchors, others = self.unmatched[:_ANCHORS], self.unmatched[_ANCHORS:]
        self.unmatched = [
            other for other in others if not any(self.same[anchor, other] for anchor in anchors)
        ]


def compares_meanings(data: TaskData) -> bool:
    return data.task.answer in ("meaning", "tool")


def merge_equivalent_answers(
    data: TaskData, questions: Sequence[Question], records: Sequence[Record], comparer: Comparer
) -> None:
    """Replaces each answer in the records by the first wording of its meaning."""
    if not compares_meanings(data):
        return
    batch = [_wordings_of(question, record) for question, record in zip(questions, records, strict=True)]
    while any(len(wordings.unmatched) > 1 for wordings in batch):
        _compare_with_anchors(batch, data.answer_kind, comparer)

    for wordings, record in zip(batch, records, strict=True):
        groups = wordings.groups()
        _record_comparisons(record, wordings, groups)
        first = {text: wordings.texts[group] for text, group in zip(wordings.texts, groups, strict=True)}
        for variant in record.variants:
            variant.answers = [answer and first[answer] for answer in variant.answers]
        record.repeats = [[answer and first[answer] for answer in samples] for samples in record.repeats]
        correct = [text for text in wordings.texts if record.is_correct(text)]
        record.accepted = [first[text] for text in correct if first[text] != record.target]


def accept_equivalent_answers(
    data: TaskData, questions: Sequence[Question], records: Sequence[Record], comparer: Comparer
) -> None:
    """Adds to each record's accepted answers those that mean what its target does."""
    if not compares_meanings(data):
        return
    candidates = []
    for question, record in zip(questions, records, strict=True):
        if question.target is None:
            continue
        wordings = _wordings_of(question, record)
        for text in wordings.texts:
            if not record.is_correct(text):
                graded = GradedText(wordings.question, text, (question.target, *question.accepted))
                candidates.append((record, graded))

    texts = [graded for _, graded in candidates]
    if data.task.answer == "tool":
        calls = [(graded.question, graded.response, graded.accepted[0]) for graded in texts]
        verdicts = [same for same, _ in _are_same(calls, data.answer_kind, comparer)]
    else:
        verdicts = comparer.is_correct(texts) if texts else []
    for (record, graded), is_correct in zip(candidates, verdicts, strict=True):
        if is_correct:
            record.accepted.append(graded.response)


def _wordings_of(question: Question, record: Record) -> _Wordings:
    answers = [*(variant.answers for variant in record.variants), *record.repeats]
    texts = list(dict.fromkeys(answer for samples in answers for answer in samples if answer is not None))
    asked = without_list(question) if accepts_any_list(question) else question.text
    return _Wordings(asked, texts, list(range(len(texts))))


def _compare_with_anchors(batch: Sequence[_Wordings], kind: AnswerKind, comparer: Comparer) -> None:
    pairs = [(wordings, pair) for wordings in batch for pair in wordings.next_pairs()]
    answers = [(wordings.question, wordings.texts[i], wordings.texts[j]) for wordings, (i, j) in pairs]
    for (wordings, pair), (same, was_compared) in zip(pairs, _are_same(answers, kind, comparer), strict=True):
        wordings.same[pair] = same
        if was_compared:
            wordings.compared.add(pair)
    for wordings in batch:
        wordings.drop_matched()


def _are_same(
    answers: Sequence[tuple[str, str, str]], kind: AnswerKind, comparer: Comparer
) -> list[tuple[bool, bool]]:
    """Says whether each question's two answers are the same, and whether that took the comparer."""
    texts_by_pair = [kind.texts_to_compare(first, second) for _, first, second in answers]
    text_pairs = [
        TextPair(question, *texts)
        for (question, _, _), pairs in zip(answers, texts_by_pair, strict=True)
        for texts in pairs or ()
    ]
    verdicts = iter(comparer.same_meaning(text_pairs) if text_pairs else ())
    results = []
    for pairs in texts_by_pair:
        alike = [next(verdicts) for _ in pairs or ()]
        results.append((pairs is not None and all(alike), bool(pairs)))
    return results


def _record_comparisons(record: Record, wordings: _Wordings, groups: Sequence[int]) -> None:
    """Notes what an audit needs in order to allow for the comparer's errors."""
    if not wordings.compared:
        return

    def took_the_comparer(pair: Pair) -> bool:
        # A pair that was never looked at is decided through an anchor, and so by the comparer too.
        return pair in wordings.compared or pair not in wordings.same

    def regrouped_share(answers: Sequence[str | None]) -> float:
        # Only the pairs with a first anchor were sure to be looked at, so they stand for all the rest.
        looked_at = _mean_over_pairs(answers, wordings, lambda pair: pair[0] < _ANCHORS)
        if not looked_at:
            return 0.0
        agreeing = _mean_over_pairs(
            answers, wordings, lambda pair: pair[0] < _ANCHORS and wordings.same[pair]
        )
        reworded = _mean_over_pairs(answers, wordings, lambda pair: True)
        grouped = _mean_over_pairs(answers, wordings, lambda pair: groups[pair[0]] == groups[pair[1]])
        return grouped - reworded * agreeing / looked_at

    varied = [variant.top_answer for variant in record.variants]
    repeated = [record.variants[0].answers[0], *(samples[0] for samples in record.repeats)]
    record.compared_share = _mean_over_pairs(varied, wordings, took_the_comparer)
    record.repeats_compared_share = _mean_over_pairs(repeated, wordings, took_the_comparer)
    record.regrouped_share = regrouped_share(varied) - regrouped_share(repeated)


def _mean_over_pairs(
    answers: Sequence[str | None], wordings: _Wordings, value: Callable[[Pair], float]
) -> float:
    """Returns the mean over the pairs of answers, in which a pair with the same wording counts as zero."""
    index_of = {text: index for index, text in enumerate(wordings.texts)}
    counts = Counter(index_of[answer] for answer in answers if answer is not None)
    pairs = counts.total() * (counts.total() - 1) / 2
    total = sum(counts[i] * counts[j] * value((i, j)) for i, j in combinations(sorted(counts), 2))
    return total / pairs if pairs else 0.0
