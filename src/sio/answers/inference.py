"""Chooses the kind of answer from a model's first replies, when the user has stated none.

The data alone cannot say that a model ranks, scores, reasons before its verdict or answers in sentences. The
kind that the data suggests stays whenever it already reads the replies.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sio.answers import spans
from sio.answers.calls import NO_TOOL
from sio.answers.citations import read_citations
from sio.answers.json_values import canonical_json
from sio.answers.kinds import AnswerKind, LabelKind, RankingKind, ScoreKind, ToolKind, VerdictKind
from sio.answers.maths import final_answer, last_box
from sio.answers.rankings import find_ranking
from sio.answers.references import ShownItems
from sio.answers.scores import find_score, has_marked_score
from sio.answers.thoughts import after_thought
from sio.answers.verdicts import tie_label

TIE = "tie"

_ASKS_FOR_RANKING = re.compile(
    r"\b(?:re-?)?rank(?:s|ed|ing)?\b|\b(?:most|best) to (?:least|worst)|\b(?:sort|order)\b[^.\n]{0,40}\bby\b",
    re.IGNORECASE,
)
_ASKS_FOR_SCORE = re.compile(
    r"\b(?:rate|score|grade|rating)\b[^\n]{0,120}?(?:\bscale\b|\d ?(?:-|to|and) ?\d|out of \d)"
    r"|\bon a scale\b",
    re.IGNORECASE,
)
_ASKS_TO_COMPARE = re.compile(r"\b(?:better|best|winner|verdict|prefer\w*|judge|compare)\b", re.IGNORECASE)
_OFFERS_A_TIE = re.compile(
    r"""\[\[(?:A ?= ?B|tie)\]\]|["'`(\[*]tie["'`)\]*]"""
    r"""|(?:\bor|[,/|]) ?(?:a )?(?:tie|draw)\b(?! \w+ing| an?\b| the)"""
    r"|\b(?:for|is|it's|declare|of) a (?:tie|draw)\b|\b(?:tie|draw),? if\b",
    re.IGNORECASE,
)
_FORBIDS_A_TIE = re.compile(
    r"\b(?:no|not|never|avoid|don't|cannot)\b[^.,;\n]{0,30}\b(?:tie|draw)s?\b", re.IGNORECASE
)
_CHAIN = re.compile(r"(?:[\])]|\b[A-Z]|[a-z] ?\d{1,4}) ?> ?[\[(A-Za-z]|\A\d{1,4} ?> ?\d")
_ASKS_FOR_A_MARKED_VERDICT = re.compile(r"\[\[(?:\w\]\]|A>)")
_GIVES_A_RATING = re.compile(r"\bI(?: would|'d)? (?:rate|score)\b|\d ?(?:/|out of) ?(?:5|10|100)\W{0,4}\Z")
_ARITHMETIC = re.compile(r"=|\d ?[+*\u00d7] ?\d")
_REASONING_KEY = re.compile(
    r"score|rating|grade|reason|rationale|expla|feedback|justif|analysis|comment", re.IGNORECASE
)
_VERB = re.compile(
    r"\b(?:is|are|was|were|has|have|had|does|did|will|can|it|they|he|she)\b|\w's\b", re.IGNORECASE
)
_CODE = re.compile(r"```|\A(?:SELECT|INSERT|UPDATE|def|import|function)\b")

_MIN_SENTENCE_WORDS = 3
_MAX_SPAN_WORDS = 6
_MIN_SHARE_OF_SENTENCES = 0.25
"""Comparing spans by meaning costs little, but comparing sentences by wording finds flips everywhere."""


class InferredKind(NamedTuple):
    name: str
    labels: tuple[str, ...]
    reason: str
    """Why, as a clause to print after the name."""
    positions: tuple[str, ...] = ()
    """The labels by which a judge names its two items, if the task had none. The task must adopt them."""


@dataclass(frozen=True)
class _Evidence:
    instructions: str
    """The prompt without its items, whose words say nothing about the task."""
    replies: Sequence[tuple[str, ShownItems]]
    targets: Sequence[str]
    current: str
    labels: tuple[str, ...]

    def share(self, test: Callable[[str, ShownItems], object]) -> float:
        return sum(bool(test(text, shown)) for text, shown in self.replies) / max(len(self.replies), 1)

    def most(self, test: Callable[[str, ShownItems], object]) -> bool:
        return self.share(test) > 1 / 2

    def share_read_by(self, kind: AnswerKind) -> float:
        return self.share(lambda text, shown: kind.grade(text, None, shown=shown).answer)

    def targets_suit(self, kind: AnswerKind) -> bool:
        return all(kind.gold(target) for target in self.targets)


def infer_from_replies(
    prompt: str,
    replies: Sequence[tuple[str, ShownItems]],
    targets: Sequence[str],
    current: str,
    labels: Sequence[str],
    has_tools: bool,
) -> InferredKind:
    """Chooses the kind of answer.

    Args:
        prompt: The text of one prompt.
        replies: The first few replies, each with the order that the model was shown.
        targets: Some of the targets, if there are any.
        current: The name of the kind that the data alone suggested.
        labels: The task's labels, if it has any.
        has_tools: Whether the model is offered tools.

    >>> shown = ShownItems((0, 1, 2), ("a", "b", "c"))
    >>> infer_from_replies("Rank them.", [("[2] > [1] > [3]", shown)], [], "text", [], False).name
    'ranking'
    """
    final_texts = [(text, shown) for reply, shown in replies if (text := after_thought(reply))]
    items = {item for _, shown in replies for item in shown.items if len(item.split()) > 1}
    for item in sorted(items, key=len, reverse=True):
        prompt = prompt.replace(item, "")
    evidence = _Evidence(
        prompt, final_texts, [target for target in targets if target], current, tuple(labels)
    )

    unchanged = InferredKind(current, tuple(labels), "the data suggests it")
    if has_tools and current in ("text", "span", "json") and _calls_tools(evidence):
        return InferredKind("tool", (), "the model is offered tools")
    if current not in ("text", "span", "json", "math", "label", "verdict"):
        return unchanged
    for infer in (_ranking, _with_labels, _pairwise_verdict, _score, _json_or_math, _meaning):
        if inferred := infer(evidence):
            return inferred
    return unchanged


def _calls_tools(evidence: _Evidence) -> bool:
    """With targets of another kind, tools are only a means to the answer, unless the model calls them."""
    calls = evidence.share(lambda text, _: ToolKind().extract(text) not in (None, NO_TOOL))
    return calls > 0 or (not evidence.targets and evidence.current == "text")


def _ranking(evidence: _Evidence) -> InferredKind | None:
    is_asked_for = _ASKS_FOR_RANKING.search(evidence.instructions)

    def is_ranking(text: str, shown: ShownItems) -> bool:
        ranked = len(find_ranking(text, shown) or ())
        if ranked < 2 or all(item.isdecimal() for item in shown.items):  # the numbers may be the items
            return False
        if len(shown.order) == 2:  # `A>B` is a judge's verdict
            return "] > [" in text or bool(is_asked_for and not shown.positions and "[[" not in text)
        may_list_sources = "\n" in text or ": " in text
        is_whole = ranked == len(shown.order) and not may_list_sources
        return bool(is_asked_for or is_whole or _CHAIN.search(text) or _ASKS_FOR_RANKING.search(text))

    if not evidence.most(is_ranking):
        return None
    if evidence.current == "math" and evidence.most(lambda text, _: final_answer(text)):
        return None
    if evidence.current in ("json", "math", "label") and not evidence.targets_suit(RankingKind()):
        return None
    return InferredKind("ranking", (), "the replies rank the items")


def _with_labels(evidence: _Evidence) -> InferredKind | None:
    """Decides for a task that has labels or positions."""
    positions = next((tuple(shown.positions) for _, shown in evidence.replies), ())
    labels = evidence.labels or positions
    if not labels or (evidence.current not in ("label", "verdict") and not positions):
        return None
    is_pairwise = len(positions) == 2 or (not positions and labels == ("A", "B"))
    with_tie = _with_tie(labels, evidence) if is_pairwise else labels
    if evidence.current == "verdict":
        return InferredKind("verdict", with_tie, "the task asks for a verdict")

    for candidates in (labels, with_tie):
        if evidence.share_read_by(LabelKind(candidates)) == 1:
            return InferredKind("label", candidates, "the replies are labels")
    read_as_labels = evidence.share_read_by(LabelKind(labels))
    read_as_verdicts = evidence.share_read_by(VerdictKind(with_tie))
    if not positions and read_as_labels <= 1 / 2:
        if all(map(find_score, labels)) and _gives_scores(evidence):
            return InferredKind("score", (), "the replies give a score")
        if read_as_verdicts < 1 and _states_labels_in_sentences(evidence):
            return InferredKind("meaning", (), "the replies are sentences")
    if read_as_verdicts > read_as_labels and read_as_verdicts >= 1 / 2:
        return InferredKind("verdict", with_tie, "the replies reason before they give a label")
    if not evidence.replies and _ASKS_FOR_A_MARKED_VERDICT.search(evidence.instructions):
        return InferredKind("verdict", with_tie, "the prompt asks for a marked verdict")
    return InferredKind(evidence.current, evidence.labels, "the data has labels")


def _states_labels_in_sentences(evidence: _Evidence) -> bool:
    """Answers to questions about a list may recur so often that the data takes them for labels."""
    labels = [spans.canonical(label) for label in evidence.labels if len(label) > 1]

    def states_a_label(text: str, shown: ShownItems) -> bool:
        words = spans.canonical(text)
        is_named = any(spans.contains(words, label) for label in labels)
        return bool(shown.order) and is_named and "\n" not in text and _is_sentence(text, shown)

    return evidence.share(states_a_label) >= 1 / 2


def _pairwise_verdict(evidence: _Evidence) -> InferredKind | None:
    """Recognises a judge of two items in a task that names neither labels nor positions."""
    is_pairwise = evidence.most(lambda _, shown: len(shown.order) == 2)
    if not is_pairwise or (evidence.current == "json" and evidence.targets):
        return None
    is_asked_for = _ASKS_TO_COMPARE.search(evidence.instructions)
    candidates = []
    if is_asked_for or evidence.most(lambda text, _: "[[" in text or _ASKS_TO_COMPARE.search(text)):
        candidates.append(("A", "B"))
    if is_asked_for and not _ASKS_FOR_SCORE.search(evidence.instructions) and not _gives_scores(evidence):
        candidates.append(("1", "2"))

    for positions in candidates:
        labels = _with_tie(positions, evidence)
        kind = VerdictKind(labels)
        if evidence.share_read_by(kind) > 1 / 2 and evidence.targets_suit(kind):
            return InferredKind("verdict", labels, "the replies choose between two items", positions)
    return None


def _with_tie(labels: tuple[str, ...], evidence: _Evidence) -> tuple[str, ...]:
    """Adds a tie label if the prompt offers a tie or a reply declares one."""
    if tie_label(labels) or len(labels) > 2:
        return labels
    kind = VerdictKind((*labels, TIE))
    is_declared = evidence.share(lambda text, _: kind.extract(text) == TIE) > 0
    is_offered = _OFFERS_A_TIE.search(_FORBIDS_A_TIE.sub("", evidence.instructions))
    return (*labels, TIE) if is_declared or is_offered else labels


def _score(evidence: _Evidence) -> InferredKind | None:
    if evidence.current == "json" and evidence.targets:
        return None
    if evidence.current == "math" and evidence.most(lambda text, _: final_answer(text)):
        return None
    if _gives_scores(evidence) and evidence.targets_suit(ScoreKind()):
        return InferredKind("score", (), "the replies give a score")
    return None


def _gives_scores(evidence: _Evidence) -> bool:
    is_asked_for = _ASKS_FOR_SCORE.search(evidence.instructions)

    def is_score(text: str, _: ShownItems) -> bool:
        value = json.loads(canonical_json(text) or "null")
        if isinstance(value, dict) and not all(map(_REASONING_KEY.search, value)):
            return False  # the score is one field of a larger answer
        if find_score(text) is None:
            return False
        return bool(has_marked_score(text) or is_asked_for or _GIVES_A_RATING.search(text))

    return evidence.most(is_score)


def _json_or_math(evidence: _Evidence) -> InferredKind | None:
    """Without targets, the data suggests plain text whatever the task is."""
    if evidence.targets or evidence.current != "text":
        return None

    def is_json(text: str, shown: ShownItems) -> bool:
        only_cites = text.startswith("[") and text[1:2].isdecimal() and read_citations(text, shown).items
        return (canonical_json(text) or "").startswith(("{", "[")) and not only_cites

    def is_worked_solution(text: str, _: ShownItems) -> bool:
        ends_in_a_number = (final_answer(text) or "").lstrip("-$")[:1].isdecimal()
        return last_box(text) is not None or (ends_in_a_number and _ARITHMETIC.search(text) is not None)

    if evidence.most(is_json):
        return InferredKind("json", (), "the replies are JSON")
    if evidence.most(is_worked_solution):
        return InferredKind("math", (), "the replies are worked solutions")
    return None


def _meaning(evidence: _Evidence) -> InferredKind | None:
    is_reading_task = evidence.current == "math" and evidence.most(_is_read_from_a_list)
    if evidence.current not in ("text", "span") and not is_reading_task:
        return None
    if evidence.share(_is_sentence) >= _MIN_SHARE_OF_SENTENCES:
        return InferredKind("meaning", (), "the replies are sentences")
    return InferredKind("span", (), "the replies are short phrases") if is_reading_task else None


def _is_read_from_a_list(text: str, shown: ShownItems) -> bool:
    """Targets such as years suggest math, though the model calculates nothing and boxes nothing."""
    return bool(shown.order) and final_answer(text) is None and not _ARITHMETIC.search(text)


def _is_sentence(text: str, shown: ShownItems) -> bool:
    claim = read_citations(text, shown).claim
    words = claim.split()
    if _CODE.search(claim):
        return False
    if len(words) > _MAX_SPAN_WORDS or claim.endswith("\N{IDEOGRAPHIC FULL STOP}"):
        return True
    lower_case_words = sum(word.islower() for word in words)
    is_punctuated = claim[:1].isupper() and claim.endswith((".", "!")) and lower_case_words >= 2
    return len(words) >= _MIN_SENTENCE_WORDS and (
        is_punctuated or bool(lower_case_words and _VERB.search(claim))
    )
